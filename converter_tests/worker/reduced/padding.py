"""Leaves a sequence's padding out of a budget.

Nobody reads an output there, and training never made it stable: a sound int8 text encoder is nearly random there.
"""

from collections.abc import Sequence

import numpy as np

from ...compare import metrics
from ..inputs.generate import is_named_mask
from ..subject import Subject

Batch = list[list[np.ndarray]]  # the outputs for each input


def without_padding(subject: Subject, actual: Batch) -> tuple[Batch, Batch, list[str]]:
    """PyTorch's outputs and the file's, made to agree at padded positions, and the outputs that this applied to."""
    expected, actual = [list(one) for one in subject.expected[: subject.ordinary]], [list(one) for one in actual]
    changed: dict[str, None] = {}
    for sample, (wanted, found) in enumerate(zip(expected, actual, strict=True)):
        padded = _padded(subject.input_names, subject.arrays(sample))
        if padded is None or len(wanted) != len(found):
            continue
        for index, (one, other) in enumerate(zip(wanted, found, strict=True)):
            if one.shape == other.shape and one.shape[:2] == padded.shape and one.ndim <= 3:
                where = padded.reshape(padded.shape + (1,) * (one.ndim - 2))
                if one.ndim == 3 and metrics.kind(one) == "float":  # NaN counts as neither signal nor noise
                    wanted[index] = one = np.where(where, np.nan, one)
                if metrics.kind(one) == metrics.kind(other):
                    found[index] = np.where(where, one, other)
                    changed[subject.names[index]] = None
    return expected, actual, list(changed)


def _padded(names: Sequence[str], arrays: Sequence[np.ndarray]) -> np.ndarray | None:
    """From the first mask of a batch of sequences that has any padding, at either end."""
    for name, mask in zip(names, arrays, strict=True):
        if is_named_mask(name) and mask.ndim == 2 and mask.size and np.isin(mask, (0, 1)).all():
            padded = mask == ("pad" in name.lower())  # `attention_mask` marks what counts, and `padding_mask` the rest
            if padded.any() and not padded.all(axis=1).any() and np.diff(padded, axis=1).sum(axis=1).max() <= 1:
                return np.asarray(padded)
    return None
