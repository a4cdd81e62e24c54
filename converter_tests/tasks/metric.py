"""What every task's metric gets and gives."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from scipy import special

from ..compare.intervals import Interval, Tally, interval, ratio
from ..core.task import DEFAULT_MAX_LOSS
from ..inputs.images import Size
from .pictures import Canvas

# Which of PyTorch's classes a file has lost. A mean over all the inputs hides a rare one, such as a defect.

_KEPT = 0.25  # of a class's pixels, boxes or tokens in one input
_FLIPS = 0.1  # a sound file loses at most this share of PyTorch's clear answers, and up to half of its ties
_CHANCE = 0.01  # of blaming any class of such a file


@dataclass
class ClassCount:
    given: int = 0  # inputs in which PyTorch gives the class
    lost: int = 0  # those of them in which the file does not
    leads: float = 0.0  # the sum of PyTorch's leads there

    @property
    def chance(self) -> float:
        """That a sound file loses it so often."""
        flips = max(0.5 - self.leads / self.lost, _FLIPS)
        return float(special.bdtrc(self.lost - 1, self.given, flips))


class KeptClasses:
    def __init__(self) -> None:
        self._counts: dict[int, ClassCount] = defaultdict(ClassCount)

    def add(self, classes: np.ndarray, is_lost: np.ndarray, leads: np.ndarray | float) -> None:
        """Take one input: PyTorch's class for each of its answers, and whether the file has another there.

        `leads` holds, for each lost answer, the probability by which PyTorch prefers its own. A class counts once for
        each input, since the answers within one go wrong together.
        """
        lost = classes[is_lost]
        leads = np.broadcast_to(leads, lost.shape)
        for kind, given in zip(*np.unique(classes, return_counts=True), strict=True):
            count = self._counts[int(kind)]
            count.given += 1
            if (lost == kind).sum() > (1 - _KEPT) * given:
                count.lost += 1
                count.leads += float(leads[lost == kind].mean())

    def lost(self) -> dict[int, ClassCount]:
        """Return the classes that the file mostly lacks, and more often than chance explains."""
        return {
            kind: count
            for kind, count in sorted(self._counts.items())
            if 2 * count.lost > count.given and count.chance * len(self._counts) < _CHANCE
        }


# What every task's judge gets and gives.


@dataclass(frozen=True)
class Answer:
    """What both sides made of one input."""

    label: str
    inputs: Sequence[np.ndarray]
    expected: Sequence[np.ndarray]
    actual: Sequence[np.ndarray]
    truth: Any = None  # its label, for the task that has labels

    @property
    def image(self) -> np.ndarray | None:
        images = (one for one in self.inputs if one.ndim == 4 and one.shape[1] in (1, 3, 4) and min(one.shape[2:]) > 7)
        return next(images, None)

    @property
    def size(self) -> Size:
        return (1, 1) if self.image is None else (self.image.shape[3], self.image.shape[2])

    def rows(self, count: int) -> Iterator["Answer"]:
        """Yield each example of a batch as an answer of its own."""
        if count == 1:
            yield self
            return
        for row in range(count):
            inputs, expected, actual = (
                [one[row : row + 1] if one.shape[:1] == (count,) else one for one in arrays]
                for arrays in (self.inputs, self.expected, self.actual)
            )
            yield replace(self, label=f"{self.label}, row {row + 1}", inputs=inputs, expected=expected, actual=actual)


@dataclass(frozen=True)
class LossLimits:
    """Where a verdict changes, in multiples of `--max-loss`. Between the two, nothing vouches for the file."""

    fails: float | None  # a loss that is surely larger than this is a mismatch
    passes: float = 1.0  # the measured loss may be this large, and never larger than `--max-loss` itself

    def in_shares(self, max_loss: float) -> tuple[float, float | None]:
        """The allowance for a harsh measure does not grow with a generous `--max-loss`."""
        if self.fails is None:
            return self.passes * max_loss, None
        return self.passes * max_loss, min(self.fails * max_loss, max_loss + (self.fails - 1) * DEFAULT_MAX_LOSS)


WITH_LABELS = LossLimits(fails=1)


@dataclass(frozen=True)
class Measure:
    metric: str
    pytorch: float
    converted: float
    loss: Interval  # NaN if these inputs give nothing to measure
    lines: LossLimits
    lower_is_better: bool = False
    is_chance: bool = False  # PyTorch itself does no better on the labels than a guess would


class Metric(Protocol):
    """Measures one task. It is made from the `Task` and PyTorch's first answers, and keeps little of each input."""

    kept: KeptClasses  # it stays empty for a task without classes

    def add(self, answer: Answer) -> float:
        """Take one more input, and return how much worse the file did on it. Only the order of those matters."""

    def measures(self) -> list[Measure]:
        """The first is the one that users know."""

    def show(self, answer: Answer, outputs: Sequence[np.ndarray], canvas: Canvas) -> str:
        """Draw one side's outputs, and return them in words."""


def kept_share(metric: str, tally: Tally, lines: LossLimits) -> Measure:
    """Return an agreement with PyTorch. The tally holds what there was to keep, and what the file kept of it."""
    loss = interval(tally.inputs, lambda without: 1 - ratio(*tally.total(without)[::-1]))
    return Measure(metric, 1.0, 1 - loss.value, loss, lines)
