"""Leaves a sequence's padding out of a budget.

Nobody reads an output there, and training never made it stable: a sound int8 text encoder is nearly random there.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ..compare import metrics
from ..core.sample import Sample
from ..inputs.generate import is_named_mask, padded_positions
from ..model.flat import to_numpy
from ..model.subject import Subject

OutputsByInput = list[list[np.ndarray]]  # the outputs for each input


@dataclass
class Compared:
    """Both sides' outputs for some inputs, made to agree at padded positions."""

    words: list[str] = field(default_factory=list)
    expected: OutputsByInput = field(default_factory=list)
    actual: OutputsByInput = field(default_factory=list)
    padded: set[str] = field(default_factory=set)  # the outputs that had such positions

    def __add__(self, other: "Compared") -> "Compared":
        return Compared(
            self.words + other.words,
            self.expected + other.expected,
            self.actual + other.actual,
            self.padded | other.padded,
        )


class Padding:
    def __init__(self, subject: Subject) -> None:
        self._subject = subject

    def left_out(self, samples: Sequence[Sample], actual: Sequence[Sequence[np.ndarray]]) -> Compared:
        """`actual` starts with the file's outputs for these samples."""
        compared = Compared()
        for sample, outputs in zip(samples, actual, strict=False):
            compared.words.append(sample.label)
            compared.expected.append(wanted := list(sample.expected))
            compared.actual.append(found := list(outputs))
            padded = padded_positions(self._subject.input_names, list(map(to_numpy, sample.inputs)))
            if padded is None or len(wanted) != len(found):
                continue
            for place, axis in self._position_axes.items():
                one, other = wanted[place], found[place]
                is_alike = one.shape == other.shape and metrics.kind(one) == metrics.kind(other)
                if is_alike and (one.shape[0], one.shape[axis]) == padded.shape:
                    where = np.expand_dims(padded, [each for each in range(1, one.ndim) if each != axis])
                    if one.ndim >= 3 and metrics.kind(one) == "float":  # NaN counts as neither signal nor noise
                        wanted[place] = np.where(where, np.nan, one)
                    found[place] = np.where(where, wanted[place], other)
                    compared.padded.add(self._subject.names[place])
        return compared

    @functools.cached_property
    def _position_axes(self) -> dict[int, int]:
        """For each output that has one, the axis that follows the sequence's length.

        A size does not show that, since a pooled vector may be as long as the text. So PyTorch gets a shorter text.
        """
        first = self._subject.samples[0]
        named = zip(self._subject.input_names, first.inputs, strict=True)
        masks = {tensor.shape for name, tensor in named if is_named_mask(name) and tensor.ndim == 2}
        shorter = tuple(tensor[:, :-1] if tensor.shape[:2] in masks else tensor for tensor in first.inputs)
        # Where the length cannot change, only the shapes tell. A cache has its heads before its positions.
        by_shape = {place: one.ndim - 2 for place, one in enumerate(first.expected) if one.ndim in (3, 4)}
        if sum(tensor.shape[:2] in masks for tensor in first.inputs) < 2:  # the mask also covers earlier tokens
            return by_shape
        try:
            outputs = self._subject.model.get().evaluate(shorter)
        except Exception:
            return by_shape
        axes: dict[int, int] = {}
        for place, (long, short) in enumerate(zip(first.expected, outputs, strict=True)):
            for axis in range(1, min(long.ndim, short.ndim)):
                if long.shape[axis] != short.shape[axis]:
                    axes.setdefault(place, axis)
        return axes
