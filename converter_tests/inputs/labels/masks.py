"""A PNG file for each image, whose pixels are class numbers."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import ImageOps

from ...compare.masks import IGNORED, class_count, classes_of, nearest
from ...core.environment import stamp
from ...core.errors import UsageError
from ...core.files import shown, walk
from ...core.sample import Outputs
from ...model.evaluation import Labels
from ...sources.media import image_size, open_image
from .readings import choose
from .request import LabelRequest, Read, cropped

VOID = 255  # as Pascal VOC and Cityscapes mark the pixels that do not count


def read(request: LabelRequest) -> Read:
    paired, findings = request.pair_files(".png")
    masks = [mask for mask in paired if mask]
    placements = [request.placement(file, image_size(mask)) for file, mask in zip(request.files, masks, strict=True)]
    for file, mask, placement in zip(request.files, masks, placements, strict=True):
        if mask == file:
            raise UsageError(
                f"{shown(mask)} is an input, and no mask. For a folder to each class, give --labels folder"
            )
        if image_size(mask) != placement.source:
            sizes = "{}x{}, but its image is {}x{}".format(*image_size(mask), *placement.source)
            raise UsageError(f"{shown(mask)} is {sizes}")
    classes = class_count(request.output)
    folders = {mask.parent for mask in masks}
    beside = (file for file in map(Path, walk(str(request.path))) if file.parent in folders)
    white = meaning_of_255((_pixels(file)[..., 0] for file in beside if file.suffix.lower() == ".png"), classes)

    def fit(number: int, outputs: Outputs, first: int) -> list[bool]:
        found = classes_of(outputs[request.task.places[0]], are_logits=True)
        true = nearest(placements[number].mask(_class_numbers(masks[number], None, white)), found.shape)
        return [(true == found + first).sum() >= (true == found + 1 - first).sum()]

    readings = {"with 1 as the first class": 1} if request.reduces_labels else {}
    readings["with 0 as the first class"] = 0  # the user may have reduced them already
    first, on_first = choose(request, readings, fit, "Set do_reduce_labels in the processor as these masks need")

    def truth(number: int) -> np.ndarray:
        return placements[number].mask(_class_numbers(masks[number], classes, IGNORED if first else white, first))

    truth(0)  # the commonest faults are every mask's, and should not wait for the conversion
    return Labels(truth, f"{stamp(masks)} {white} {first}"), [*findings, *on_first, *cropped(placements)]


def meaning_of_255(masks: Iterable[np.ndarray], classes: int | None) -> int:
    """It is class 1 if the whole set is black and white. One mask alone cannot tell: it may just show no object."""
    if classes not in (2, None):
        return VOID if classes > VOID else IGNORED
    highest = (mask[mask != VOID].max(initial=0) for mask in masks if mask.dtype != bool)
    return IGNORED if any(0 < one < (classes or VOID) for one in highest) else 1


def _pixels(path: Path) -> np.ndarray:
    """Return rows, columns and channels, without transparency. A palette's colours are only for the eye."""
    with open_image(path) as image:
        pixels = np.atleast_3d(np.asarray(ImageOps.exif_transpose(image)))
        is_void_coloured = image.mode == "P" and len(set((image.getpalette() or [])[3 * VOID :])) > 1
    if is_void_coloured:  # as in Pascal VOC, so it is not the white of a black and white mask
        pixels = np.where(pixels == VOID, IGNORED, pixels.astype(np.int32))
    return pixels[..., : 3 if pixels.shape[2] > 2 else 1]


def _class_numbers(path: Path, classes: int | None, white: int, first: int = 0) -> np.ndarray:
    colours = _pixels(path).astype(np.int32)
    if np.ptp(colours, axis=2).any():
        raise UsageError(f"{shown(path)} has colours, and not class numbers. Save it in grey or with a palette")
    pixels = np.where(colours[..., 0] == VOID, white, (colours[..., 0] - first).clip(IGNORED))
    if classes and pixels.max() >= classes:
        row, column = np.unravel_index(pixels.argmax(), pixels.shape)
        place = f"{shown(path)}, row {row + 1}, column {column + 1}"
        raise UsageError(f"{place}: {pixels.max() + first} is not one of the model's {classes} classes")
    return pixels
