"""What every task's judge gets and gives."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from ...compare.intervals import Interval, Tally, interval, ratio
from ...compare.kept_classes import KeptClasses
from ...core.task import DEFAULT_MAX_LOSS
from ...inputs.images import Size
from .pictures import Canvas


@dataclass(frozen=True)
class Answer:
    """What both sides made of one input."""

    words: str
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
            yield replace(self, words=f"{self.words}, row {row + 1}", inputs=inputs, expected=expected, actual=actual)


@dataclass(frozen=True)
class Lines:
    """Where a verdict changes, in multiples of `--max-loss`. Between the two, nothing vouches for the file."""

    fails: float | None  # a loss that is surely larger than this is a mismatch
    passes: float = 1.0  # the measured loss may be this large, and never larger than `--max-loss` itself

    def in_shares(self, max_loss: float) -> tuple[float, float | None]:
        """The allowance for a harsh measure does not grow with a generous `--max-loss`."""
        if self.fails is None:
            return self.passes * max_loss, None
        return self.passes * max_loss, min(self.fails * max_loss, max_loss + (self.fails - 1) * DEFAULT_MAX_LOSS)


WITH_LABELS = Lines(fails=1)


@dataclass(frozen=True)
class Measure:
    metric: str
    pytorch: float
    converted: float
    loss: Interval  # NaN if these inputs give nothing to measure
    lines: Lines
    lower_is_better: bool = False
    is_chance: bool = False  # PyTorch itself does no better on the labels than a guess would


class Judge(Protocol):
    """Measures one task. It is made from the `Task` and PyTorch's first answers, and keeps little of each input."""

    kept: KeptClasses  # it stays empty for a task without classes

    def add(self, answer: Answer) -> float:
        """Take one more input, and return how much worse the file did on it. Only the order of those matters."""

    def measures(self) -> list[Measure]:
        """The first is the one that users know."""

    def show(self, answer: Answer, outputs: Sequence[np.ndarray], canvas: Canvas) -> str:
        """Draw one side's outputs, and return them in words."""


def kept_share(metric: str, tally: Tally, lines: Lines) -> Measure:
    """Return an agreement with PyTorch. The tally holds what there was to keep, and what the file kept of it."""
    loss = interval(tally.inputs, lambda without: 1 - ratio(*tally.total(without)[::-1]))
    return Measure(metric, 1.0, 1 - loss.value, loss, lines)
