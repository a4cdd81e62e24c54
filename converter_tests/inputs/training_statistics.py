"""Whether a trained model's pictures were prepared as in its training, and which usual preparation fits if not."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np
import torch

from ..core.finding import Finding, FindingKind, Severity
from ..core.model_settings import Channels, Criteria
from ..model.batch_norm import measure_shift
from ..model.flat import Flat, Tensors
from .feed import Feed
from .images import Preparation

_PICTURES = 32  # that are measured
# The limits are sizes of a `Shift`. Photographs like those of training give up to 0.3, the same at half their
# brightness 1.0, and [0, 1] in place of ImageNet's normalisation 1.5. One photograph by itself may give 1 more.
_NEAR = 0.3
_FAR = 1.1
_BETTER = 2.5  # between those, a shift is too large if another preparation makes it so many times smaller
_BETTER_ORDER = 1.5  # times smaller, for the other order of colours to be named
_USUAL = (
    Preparation(),
    Preparation((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),  # ImageNet's
    Preparation((0.5,), (0.5,)),  # -1 to 1
    Preparation((0.0,), (0.003922,)),  # 0 to 255
    Preparation((0.485, 0.458, 0.408), (0.003922,)),  # Caffe's: 0 to 255, less ImageNet's means
)


def _unlike_words(subject: str, shift: float, limit: float, offset: float, spread: float, flags: str, **_: Any) -> str:
    advice = f"They fit with {flags}, though the order of colours shows only faintly: check it in the training code"
    return (
        f"the images of {subject} are unlike those that the model was trained on: at its first batch norm they are off "
        f"by {offset:.2g} standard deviations and have {spread:.3g} times the spread, a shift of {shift:.3g} where "
        f"{limit:.2g} is allowed. {advice if flags else 'Prepare them as the training code does'}"
    )


UNLIKE_TRAINING = FindingKind("unlike-training", Severity.NOTE, _unlike_words)
OTHER_ORDER = FindingKind(
    "other-colour-order",
    Severity.NOTE,
    "the model's first batch norm fits the images of {subject} better with --channels {channels} (a shift of "
    "{fitted:.2g} against {shift:.2g}). Check in which order its training read colours; OpenCV reads BGR",
)


def compare_with_training(feed: Feed, calibration: Sequence[Tensors], criteria: Criteria) -> Iterator[Finding]:
    """The inputs and the calibration data are each judged by themselves, since either may be the wrong one."""
    reader = feed.reader
    sets = {"--input": feed.given if feed.files else [], "--calibration": calibration}
    for flag, calls in sets.items():
        has_images = reader.has_images(flag)
        # An array of one channel may be sound or any other signal, whose level rightly varies much more.
        if not calls or not (has_images or any(_is_picture(one) and one.shape[1] == 3 for one in calls[0])):
            continue
        places = np.unique(np.linspace(0, len(calls) - 1, _PICTURES).round().astype(int))
        used = Preparation.of(reader.recipe, reader.hints) if has_images and not reader.hints.process else None
        yield from _judge(flag, feed.flat, [calls[place] for place in places], used, criteria.max_input_shift)


def _judge(
    flag: str, flat: Flat, calls: Sequence[Tensors], used: Preparation | None, limit: float | None
) -> Iterator[Finding]:
    """`used` is None where no flag can change how the pictures are prepared."""
    shift = measure_shift(flat, calls)
    if shift is None:
        return
    pictures = [tensor for call in calls for tensor in call if _is_picture(tensor)]
    chance = 1 / math.sqrt(max(sum(map(len, pictures)), 1))
    if shift.size <= (chance if limit is None else limit):
        return
    sizes: dict[Preparation, float] = {}
    best = None
    if used and pictures:
        sizes[used] = shift.size
        for other in _alternatives(used, pictures[0], only_order=limit is None and shift.size <= _NEAR + chance):
            if other not in sizes:
                measured = measure_shift(flat, (_prepared_anew(call, used, other) for call in calls))
                sizes[other] = measured.size if measured else math.inf
        best = _best(sizes, used.channels, chance)
    if limit is None:
        limit = float(np.clip(_BETTER * min(sizes.values(), default=math.inf), _NEAR + chance, _FAR + chance))
    if shift.size > limit:
        flags = best.flags if best and best != used and sizes[best] <= _FAR + chance else ""
        yield UNLIKE_TRAINING(flag, shift=shift.size, limit=limit, **vars(shift), flags=flags)
    elif used and best == _reordered(used):
        yield OTHER_ORDER(flag, channels=best.channels.value, shift=shift.size, fitted=sizes[best])


def _best(sizes: Mapping[Preparation, float], channels: Channels, chance: float) -> Preparation:
    """Photographs hardly tell the two orders apart, so the one in use stays unless the other is clearly better."""
    best = min(sizes, key=sizes.__getitem__)
    kept = min((one for one in sizes if one.channels is channels), key=sizes.__getitem__)
    return best if _BETTER_ORDER * sizes[best] + chance / 2 < sizes[kept] else kept


def _is_picture(tensor: torch.Tensor) -> bool:
    return tensor.ndim == 4 and tensor.shape[1] in (1, 3)


def _reordered(preparation: Preparation) -> Preparation:
    return replace(preparation, channels=Channels.BGR if preparation.channels is Channels.RGB else Channels.RGB)


def _alternatives(used: Preparation, picture: torch.Tensor, only_order: bool) -> list[Preparation]:
    usual = [] if only_order or not picture.is_floating_point() else list(_USUAL)
    if picture.shape[1] == 1:
        return [Preparation((round(fmean(one.mean), 6),), (round(fmean(one.std), 6),), used.channels) for one in usual]
    return [*usual, *map(_reordered, [*usual, used])]


def _prepared_anew(call: Tensors, used: Preparation, other: Preparation) -> Tensors:
    return tuple(other.apply(used.undo(tensor)) if _is_picture(tensor) else tensor for tensor in call)
