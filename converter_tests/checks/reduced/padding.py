"""Leaves a sequence's padding out of a budget.

Nobody reads an output there, and training never made it stable: a sound int8 text encoder is nearly random there.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...compare import metrics
from ...core.sample import Sample
from ...inputs.generate import is_named_mask
from ...model.flat import to_numpy
from ...model.subject import Subject

Batch = list[list[np.ndarray]]  # the outputs for each input


@dataclass(frozen=True)
class Unpadded:
    """Both sides' outputs for each input, made to agree at padded positions."""

    expected: Batch
    actual: Batch
    outputs: list[str]  # those that this applied to


def without_padding(subject: Subject, samples: Sequence[Sample], actual: Sequence[Sequence[np.ndarray]]) -> Unpadded:
    """`actual` starts with the file's outputs for these samples."""
    all_wanted = [list(sample.expected) for sample in samples]
    all_found = [list(outputs) for outputs in actual[: len(samples)]]
    changed: dict[str, None] = {}
    for sample, wanted, found in zip(samples, all_wanted, all_found, strict=True):
        padded = padded_positions(subject.input_names, list(map(to_numpy, sample.inputs)))
        if padded is None or len(wanted) != len(found):
            continue
        for index, (one, other) in enumerate(zip(wanted, found, strict=True)):
            # A cache has its heads between the batch and the positions.
            along = (one.shape[0], one.shape[2]) if one.ndim == 4 else one.shape[:2]
            if one.shape == other.shape and along == padded.shape and one.ndim <= 4:
                where = padded[:, None, :, None] if one.ndim == 4 else padded.reshape(along + (1,) * (one.ndim - 2))
                if one.ndim >= 3 and metrics.kind(one) == "float":  # NaN counts as neither signal nor noise
                    wanted[index] = np.where(where, np.nan, one)
                if metrics.kind(one) == metrics.kind(other):
                    found[index] = np.where(where, wanted[index], other)
                    changed[subject.names[index]] = None
    return Unpadded(all_wanted, all_found, list(changed))


def padded_positions(names: Sequence[str], arrays: Sequence[np.ndarray]) -> np.ndarray | None:
    """From the first mask of a batch of sequences that has any padding, at either end."""
    for name, mask in zip(names, arrays, strict=True):
        if is_named_mask(name) and mask.ndim == 2 and mask.size and np.isin(mask, (0, 1)).all():
            padded = mask == ("pad" in name.lower())  # `attention_mask` marks what counts, and `padding_mask` the rest
            if padded.any() and not padded.all(axis=1).any() and np.diff(padded, axis=1).sum(axis=1).max() <= 1:
                return np.asarray(padded)
    return None
