"""An image file for each input, which shows what the model should make of it. It may be larger than the input."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from ...core.environment import stamp
from ...core.errors import UsageError
from ...core.files import INPUT_SUFFIXES, shown
from ...core.model_settings import Channels
from ...model.evaluation import Labels
from ...sources.media import image_size, read_pixels
from ..images import Preparation
from .request import LabelRequest, Placement, Read, cropped

SUFFIXES = tuple(suffix for suffix in INPUT_SUFFIXES if suffix not in (".npy", ".npz"))
_SCALE_MARK = re.compile(r"_?(LR)?x\d$|_LR$", re.IGNORECASE)  # as in DIV2K's 0801x2.png
_PROPORTIONS = 0.05  # by which a label's may differ from its input's, since sizes are rounded
_TRIED = 4  # inputs, from which the output's units are told
_UNITS = (((0.0,), (1.0,)), ((0.0,), (1 / 255,)), ((0.5,), (0.5,)))  # as a mean and a std: to 1, to 255, from -1


def read(request: LabelRequest) -> Read:
    plain = [file.with_stem(_SCALE_MARK.sub("", file.stem) or file.stem) for file in request.files]
    try:
        paired, findings = request.pair_files(SUFFIXES)
    except UsageError:
        if plain == list(request.files):
            raise
        paired, findings = replace(request, files=plain).pair_files(SUFFIXES)
    labels = [label for label in paired if label]
    placements = list(map(request.placement, request.files))
    for label, placement in zip(labels, placements, strict=True):
        across, down = np.divide(image_size(label), placement.source)
        if abs(across / down - 1) > _PROPORTIONS:
            sizes = "{}x{}, but its input is {}x{}".format(*image_size(label), *placement.source)
            raise UsageError(f"{shown(label)} is {sizes}, which has other proportions")

    def pixels(number: int) -> torch.Tensor:
        return _fitted(labels[number], placements[number], request.output.shape)

    units = _units(request, pixels)
    truth = Labels(lambda number: units.apply(pixels(number)).numpy().reshape(request.output.shape), stamp(labels))
    return truth, [*findings, *cropped(placements)]


def _fitted(file: Path, placement: Placement, shape: tuple[int, ...]) -> torch.Tensor:
    """Return it in [0, 1] at the output's size, scaled and cut as its input was. Padding is NaN."""
    height, width = shape[-2:]
    pixels = read_pixels(file, is_grey=np.prod(shape[:-2]) == 1)
    start, end = np.multiply([placement.start, placement.end], np.divide((width, height), placement.size))
    inside = np.clip([start, end], 0, (width, height)).round().astype(int)
    box = ((inside - start) / (end - start)).clip(0, 1) * pixels.shape[1::-1]
    (left, top), (right, bottom) = inside.tolist()
    fitted = np.full((1, pixels.shape[2], height, width), np.nan, np.float32)
    for channel, plane in enumerate(pixels.transpose(2, 0, 1) / np.float32(np.iinfo(pixels.dtype).max)):
        image = Image.fromarray(plane).resize(
            (right - left, bottom - top), Image.Resampling.BILINEAR, tuple(box.ravel())
        )
        fitted[0, channel, top:bottom, left:right] = np.asarray(image)
    return torch.from_numpy(fitted)


def _units(request: LabelRequest, pixels: Callable[[int], torch.Tensor]) -> Preparation:
    """Return the range and the order of colours that PyTorch's outputs have."""
    place = request.task.places[0]
    numbers = range(min(_TRIED, len(request.files)) if request.predict else 1)
    outputs = np.stack([request.predict(number)[place] if request.predict else request.output for number in numbers])
    wanted = torch.cat(list(map(pixels, numbers)))
    usual = [Preparation(mean, std, channels) for channels in Channels for mean, std in _UNITS]
    own = request.preparation
    like_inputs = [own] if max(len(own.mean), len(own.std)) <= wanted.shape[1] else []

    def error(units: Preparation) -> float:
        return float(np.nanmean(np.square(units.apply(wanted).numpy() - outputs.reshape(wanted.shape))))

    return min([*like_inputs, *usual], key=error)
