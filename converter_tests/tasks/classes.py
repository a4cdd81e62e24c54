"""Class scores: top-1 where an input has one class, and average precision where it may have several."""

from collections.abc import Sequence

import numpy as np
from scipy import special

from ..compare import metrics
from ..compare.boxes import Ranking
from ..compare.class_scores import are_probabilities, as_logits, sharpening
from ..compare.intervals import Tally, interval, ratio
from ..core.result import Recognition
from ..model.evaluation import Task
from .metric import WITH_LABELS, Answer, KeptClasses, LossLimits, Measure, kept_share
from .pictures import Canvas

_AGREEMENT = LossLimits(fails=2)  # weighted, it is about the true loss; an overconfident model makes it harsher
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
        self._tally = Tally()
        self._agreeing = 0
        self._classes = 1

    def _likely(self, outputs: Sequence[np.ndarray]) -> np.ndarray:
        scores = outputs[self._place].ravel().astype(float)
        return np.asarray(special.softmax(scores)) if self._are_logits else scores

    def add(self, answer: Answer) -> float:
        likely = special.softmax(self._factor * as_logits(answer.expected[self._place].ravel(), self._are_logits))
        own = int(answer.expected[self._place].argmax())
        chosen = int(answer.actual[self._place].argmax())
        self._agreeing += own == chosen
        self._classes = len(likely)
        # If PyTorch's probabilities are right, each is the chance that the class is the true one.
        worth = (own in answer.truth, chosen in answer.truth) if self._has_labels else (likely[own], likely[chosen])
        self._tally.add(worth)
        self.kept.add(np.array([own]), np.array([own != chosen]), likely[own] - likely[chosen])
        drop = self._likely(answer.expected)[own] - self._likely(answer.actual)[own]
        return float(worth[0]) - float(worth[1]) + 1e-3 * float(drop)

    def measures(self) -> list[Measure]:
        agreement = kept_share("weighted top-1 agreement", self._tally, _AGREEMENT)
        if not self._has_labels:
            return [agreement]
        pytorch, converted = self._tally.total() / self._tally.inputs
        is_chance = pytorch <= max(_NEAR_CHANCE / self._classes, _LEAST_RIGHT)
        return [Measure("top-1", pytorch, converted, agreement.loss, WITH_LABELS, is_chance=is_chance)]

    def recognition(self) -> Recognition:
        pytorch, converted = map(round, self._tally.total().tolist())
        return Recognition(self._tally.inputs, pytorch, converted, self._agreeing)

    def show(self, answer: Answer, outputs: Sequence[np.ndarray], canvas: Canvas) -> str:
        likely = self._likely(outputs)
        return ", ".join(f"{self._name(index)} {likely[index]:.0%}" for index in np.argsort(-likely, kind="stable")[:2])


class SeveralClasses(_Scores):
    def __init__(self, task: Task, are_logits: bool, names: Sequence[str]) -> None:
        super().__init__(task, are_logits, names)
        self._sides = Ranking(), Ranking()

    def _likely(self, outputs: Sequence[np.ndarray]) -> np.ndarray:
        scores = outputs[self._place].ravel().astype(float)
        return np.asarray(special.expit(scores)) if self._are_logits else scores

    def add(self, answer: Answer) -> float:
        sides = self._likely(answer.expected), self._likely(answer.actual)
        present = answer.truth.astype(bool) if self._has_labels else sides[0] >= _PRESENT
        given = np.flatnonzero(sides[0] >= _PRESENT)
        is_lost = sides[1][given] < _PRESENT
        self.kept.add(given, is_lost, 2 * (sides[0][given[is_lost]] - _PRESENT))
        for ranking, likely in zip(self._sides, sides, strict=True):
            # A ranking alone would not show that every score has sunk under an app's threshold.
            kept = np.flatnonzero(likely >= (0 if self._has_labels else _PRESENT / 2))
            ranking.add(np.zeros(len(kept)), likely[kept], present[kept, None], np.zeros(present.sum(), int))
        return float(np.abs(sides[0] - sides[1]).max())

    def measures(self) -> list[Measure]:
        pytorch, converted = self._sides
        loss = interval(pytorch.inputs, lambda without: 1 - ratio(converted.mean(without), pytorch.mean(without)))
        lines = WITH_LABELS if self._has_labels else _AGREEMENT
        return [Measure("average precision", pytorch.mean(), converted.mean(), loss, lines)]

    def show(self, answer: Answer, outputs: Sequence[np.ndarray], canvas: Canvas) -> str:
        likely = self._likely(outputs)
        return ", ".join(f"{self._name(index)} {likely[index]:.0%}" for index in np.argsort(-likely, kind="stable")[:3])
