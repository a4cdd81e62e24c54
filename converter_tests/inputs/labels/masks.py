"""A PNG file for each image, whose pixels are class numbers."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from ...compare.masks import IGNORED, class_count
from ...core.environment import stamp
from ...core.errors import UsageError
from ...core.files import shown, walk
from ...model.exam import Labels
from ...sources.media import image_size, open_image
from .request import Read, Request, cropped

_VOID = 255  # as Pascal VOC and Cityscapes mark the pixels that do not count


def read(request: Request) -> Read:
    names, findings = request.pair(file for file in walk(str(request.path)) if file.lower().endswith(".png"))
    masks = [Path(str(name)) for name in names]
    frames = [request.frame(file, image_size(mask)) for file, mask in zip(request.files, masks, strict=True)]
    for file, mask, frame in zip(request.files, masks, frames, strict=True):
        if mask == file:
            raise UsageError(
                f"{shown(mask)} is an input, and no mask. For a folder to each class, give --labels folder"
            )
        if image_size(mask) != frame.source:
            sizes = "{}x{}, but its image is {}x{}".format(*image_size(mask), *frame.source)
            raise UsageError(f"{shown(mask)} is {sizes}")
    classes = class_count(request.output)

    def truth(number: int) -> np.ndarray:
        image = Image.fromarray(_class_numbers(masks[number], classes))
        frame = replace(frames[number], source=image.size)
        return np.asarray(frame.fit(image, Image.Resampling.NEAREST, bars=IGNORED))

    truth(0)  # the commonest faults are every mask's, and should not wait for the conversion
    return Labels(truth, stamp(masks)), [*findings, *cropped(frames)]


def _class_numbers(path: Path, classes: int | None) -> np.ndarray:
    with open_image(path) as image:
        has_palette = image.mode == "P"
        pixels = np.asarray(image).astype(np.int32)
    if pixels.ndim == 3:
        colours = pixels[..., : 1 if pixels.shape[2] == 2 else 3]  # without transparency
        if np.ptp(colours, axis=2).any():
            raise UsageError(f"{shown(path)} has colours, and not class numbers. Save it in grey or with a palette")
        pixels = colours[..., 0]
    if classes == 2 and not has_palette and not (pixels == 1).any():  # black and white
        pixels = np.where(pixels == _VOID, 1, pixels)
    if classes is None or classes <= _VOID:
        pixels = np.where(pixels == _VOID, IGNORED, pixels)
    if classes and pixels.max() >= classes:
        row, column = np.unravel_index(pixels.argmax(), pixels.shape)
        place = f"{shown(path)}, row {row + 1}, column {column + 1}"
        raise UsageError(f"{place}: {pixels.max()} is not one of the model's {classes} classes")
    return pixels.astype(np.int32)
