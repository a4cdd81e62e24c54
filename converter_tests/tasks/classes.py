"""Class scores: top-1 where an input has one class, and average precision where it may have several.

Without labels, PyTorch's probability of each class stands for the chance that it is the true one.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import scipy

from ..compare import metrics
from ..compare.boxes import Rankings
from ..compare.class_scores import are_probabilities, as_logits, sharpening
from ..compare.intervals import GROUPS, unseen_share
from ..core.result import Recognition
from ..model.evaluation import Task
from .canvas import Canvas
from .metric import Answer, KeptClasses, Means, Measure, measure

_COST_OF_A_FLIP = 4.0  # a changed answer gives up at most about this many times the probability that noise moves
_PRESENT = 0.5  # the probability from which one of several classes counts as present
_NEAR_CHANCE = 1.2  # times what a guess scores
_LEAST_RIGHT = 0.1  # among many classes, labels in a wrong order still fit a few inputs


def metric_for(task: Task, first: Sequence[Answer], names: Sequence[str]) -> "OneClass | SeveralClasses":
    scores = np.stack([answer.expected[task.places[0]].ravel() for answer in first])
    if task.labels:
        has_several = not isinstance(task.labels.truth(0), set)
    else:
        has_several = scores.shape[1] == 1 or (metrics.are_shares(scores) and not are_probabilities(scores))
    are_logits = not metrics.are_shares(scores)
    if has_several:
        return SeveralClasses(task, are_logits, names)
    return OneClass(task, are_logits, names, sharpening(as_logits(scores, are_logits)))


class _Scores:
    def __init__(self, task: Task, are_logits: bool, names: Sequence[str]) -> None:
        self._place = task.places[0]
        self._has_labels = task.labels is not None
        self._are_logits = are_logits
        self._names = names
        self.kept = KeptClasses()

    def _name(self, index: int) -> str:
        return self._names[index] if index < len(self._names) else f"class {index}"


class OneClass(_Scores):
    def __init__(self, task: Task, are_logits: bool, names: Sequence[str], factor: float) -> None:
        super().__init__(task, are_logits, names)
        self._factor = factor
        self._expected = Means()
        self._right = Means()
        self._moved = 0.0
        self._agreeing = 0
        self._classes = 1

    def _likely(self, outputs: Sequence[np.ndarray]) -> np.ndarray:
        scores = outputs[self._place].ravel().astype(float)
        return np.asarray(scipy.special.softmax(scores)) if self._are_logits else scores

    def add(self, answer: Answer) -> float:
        likely, found = (
            scipy.special.softmax(self._factor * as_logits(outputs[self._place].ravel(), self._are_logits))
            for outputs in (answer.expected, answer.actual)
        )
        own = int(answer.expected[self._place].argmax())
        chosen = int(answer.actual[self._place].argmax())
        self._agreeing += own == chosen
        self._classes = len(likely)
        self._moved += float(np.abs(likely - found).sum() / 2)
        self._expected.add(likely[own], likely[chosen])
        self.kept.add(np.array([own]), np.array([own != chosen]), likely[own] - likely[chosen])
        drop = float(likely[own] - likely[chosen] + 1e-3 * (likely[own] - found[own]))
        if not self._has_labels:
            return drop
        self._right.add(own in answer.truth, chosen in answer.truth)
        return (own in answer.truth) - (chosen in answer.truth) + 1e-3 * drop

    def measures(self) -> list[Measure]:
        inputs = self._expected.inputs
        top = measure("top-1", inputs, self._expected, self._right if self._has_labels else None)
        # Few inputs may have no changed answer by luck. The scores still show how much one would cost.
        luck = unseen_share(inputs) * min(_COST_OF_A_FLIP * self._moved / inputs, 1)
        loss = replace(
            top.loss, chance=max(top.loss.chance, luck), chance_of_labels=max(top.loss.chance_of_labels, luck)
        )
        is_chance = self._has_labels and top.pytorch <= max(_NEAR_CHANCE / self._classes, _LEAST_RIGHT)
        return [replace(top, loss=loss, is_chance=is_chance)]

    def recognition(self) -> Recognition:
        inputs = self._right.inputs
        pytorch, converted = (round(share * inputs) for share in self._right())
        return Recognition(inputs, pytorch, converted, self._agreeing)

    def show(self, answer: Answer, outputs: Sequence[np.ndarray], canvas: Canvas) -> str:
        likely = self._likely(outputs)
        return ", ".join(f"{self._name(index)} {likely[index]:.0%}" for index in np.argsort(-likely, kind="stable")[:2])


class SeveralClasses(_Scores):
    def __init__(self, task: Task, are_logits: bool, names: Sequence[str]) -> None:
        super().__init__(task, are_logits, names)
        self._expected = _ExpectedPrecision()
        self._right = Rankings()

    def _likely(self, outputs: Sequence[np.ndarray]) -> np.ndarray:
        scores = outputs[self._place].ravel().astype(float)
        return np.asarray(scipy.special.expit(scores)) if self._are_logits else scores

    def add(self, answer: Answer) -> float:
        sides = self._likely(answer.expected), self._likely(answer.actual)
        given = np.flatnonzero(sides[0] >= _PRESENT)
        is_lost = sides[1][given] < _PRESENT
        self.kept.add(given, is_lost, 2 * (sides[0][given[is_lost]] - _PRESENT))
        self._expected.add(sides)
        if self._has_labels:
            present = answer.truth.astype(bool)
            for ranking, likely in zip(self._right.sides, sides, strict=True):
                ranking.add(np.zeros(len(likely)), likely, present[:, None], np.zeros(present.sum(), int))
        return float(np.abs(sides[0] - sides[1]).max())

    def measures(self) -> list[Measure]:
        on_labels = self._right if self._has_labels else None
        return [measure("average precision", self._expected.inputs, self._expected, on_labels)]

    def show(self, answer: Answer, outputs: Sequence[np.ndarray], canvas: Canvas) -> str:
        likely = self._likely(outputs)
        return ", ".join(f"{self._name(index)} {likely[index]:.0%}" for index in np.argsort(-likely, kind="stable")[:3])


class _ExpectedPrecision:
    """Each side's average precision, where a class is present with PyTorch's probability of it."""

    def __init__(self) -> None:
        self.inputs = 0
        self._sides: tuple[list[np.ndarray], list[np.ndarray]] = [], []  # rows of a score, a probability and a group

    def add(self, sides: Sequence[np.ndarray]) -> None:
        for rows, likely in zip(self._sides, sides, strict=True):
            # A ranking alone would not show that every score has sunk under an app's threshold.
            kept = likely >= _PRESENT / 2
            rows.append(np.column_stack([likely[kept], sides[0][kept], np.full(kept.sum(), self.inputs % GROUPS)]))
        self.inputs += 1

    def __call__(self, without: int | None = None) -> tuple[float, float]:
        """Both lack the division by the number of present classes, which their ratio does not need."""
        pytorch, converted = (self._summed(np.concatenate(rows), without) for rows in self._sides)
        return pytorch, converted

    @staticmethod
    def _summed(rows: np.ndarray, without: int | None) -> float:
        scores, chances, _ = rows[rows[:, 2] != without].T
        chances = chances[np.argsort(-scores, kind="stable")]
        return float(chances @ (chances.cumsum() / np.arange(1, len(chances) + 1)))
