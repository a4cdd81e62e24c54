"""What every task's metric gets and gives."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import scipy

from ..compare.intervals import Interval, Loss, Tally, estimated, narrowed, ratio
from ..core.task import RELATIVE
from ..inputs.images import Size
from .canvas import Canvas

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
        return float(scipy.special.bdtrc(self.lost - 1, self.given, flips))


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


# What every task's metric gets and gives.

_HARMLESS = 0.9  # of the changes to a real detector's boxes, so many cost nothing

OtherView = Callable[[Sequence[np.ndarray]], Sequence[np.ndarray] | None]  # from other inputs to PyTorch's outputs
Sides = Callable[[int | None], tuple[float, float]]  # PyTorch's metric and the file's, without one group of inputs


@dataclass(frozen=True)
class Answer:
    """What both sides made of one input."""

    label: str
    inputs: Sequence[np.ndarray]
    expected: Sequence[np.ndarray]
    actual: Sequence[np.ndarray]
    truth: Any = None  # its label, for the task that has labels
    rerun: OtherView | None = None  # absent for a model with state. It returns None where PyTorch refuses the inputs

    @property
    def image(self) -> np.ndarray | None:
        images = (one for one in self.inputs if one.ndim == 4 and one.shape[1] in (1, 3, 4) and min(one.shape[2:]) > 7)
        return next(images, None)

    @property
    def size(self) -> Size:
        return (1, 1) if self.image is None else (self.image.shape[3], self.image.shape[2])

    def with_input(self, old: np.ndarray, new: np.ndarray) -> Sequence[np.ndarray] | None:
        """Return PyTorch's outputs with one input replaced, if it can give them."""
        inputs = [new.astype(old.dtype) if one is old else one for one in self.inputs]
        return self.rerun(inputs) if self.rerun else None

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
class Measure:
    metric: str
    pytorch: float
    converted: float
    loss: Interval  # a share of PyTorch's true metric. NaN if these inputs give nothing to measure
    labelled: bool = False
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


def loss_of(sides: Sides, lower_is_better: bool = False) -> Loss:
    def loss(without: int | None) -> float:
        pytorch, converted = sides(without)
        return ratio(converted - pytorch if lower_is_better else pytorch - converted, abs(pytorch))

    return loss


def measure(
    metric: str, inputs: int, on_stand_ins: Sides, on_labels: Sides | None, lower_is_better: bool = False
) -> Measure:
    """Return a metric's loss. Both sides are scored against a stand-in for labels, and against labels if there are any.

    The stand-in must hold the model's own uncertainty, so that a change from one wrong answer to another costs nothing.
    """
    estimate = loss_of(on_stand_ins, lower_is_better)
    if on_labels is None:
        pytorch, converted = on_stand_ins(None)
        loss = estimated(inputs, estimate)
        return Measure(RELATIVE + metric, 1.0, ratio(converted, pytorch), loss, lower_is_better=lower_is_better)
    loss = narrowed(inputs, loss_of(on_labels, lower_is_better), estimate)
    return Measure(metric, *on_labels(None), loss, labelled=True, lower_is_better=lower_is_better)


def at_most(found: Measure) -> Measure:
    """For a stand-in that is PyTorch's own answer. Every change then counts, so the true loss may be far lower."""
    return found if found.labelled else replace(found, loss=replace(found.loss, below=_HARMLESS * found.loss.value))


class Means:
    """The mean score of each side, from a pair of scores for each input."""

    def __init__(self) -> None:
        self._tally = Tally()

    @property
    def inputs(self) -> int:
        return self._tally.inputs

    def add(self, pytorch: float, converted: float, count: float = 1) -> None:
        """Where an input has several answers, the scores are their sums."""
        self._tally.add([pytorch, converted, count])

    def __call__(self, without: int | None = None) -> tuple[float, float]:
        pytorch, converted, count = self._tally.total(without)
        return ratio(pytorch, count), ratio(converted, count)
