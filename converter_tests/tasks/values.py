"""Plain values, such as depth or a price: how much their mean error grows."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..compare import metrics, parts
from ..compare.intervals import Tally, interval, ratio
from ..core.task import Chosen
from ..model.evaluation import Task
from .canvas import Canvas
from .metric import Answer, KeptClasses, Measure

# What an error costs depends on the model's own, which only labels show. As a share of what the output varies by:
_ROUGH, _USUAL, _EXACT = 0.4, 0.08, 0.016
_DECADES = (30.0, 1e5)  # positive values with such a ratio are judged by their relative error. Past it, they are tails
_GUESS = 0.8  # the mean error of the best constant, in standard deviations


class _Values:
    def __init__(self, task: Task, first: Sequence[Answer]) -> None:
        self._place = task.places[0]
        self._tally = Tally()
        self.kept = KeptClasses()
        self._usual = [metrics.unmasked(metrics.wide(answer.expected[self._place])) for answer in first]

    def show(self, answer: Answer, outputs: Sequence[np.ndarray], canvas: Canvas) -> str:
        output = outputs[self._place]
        if output.ndim > 2 and math.prod(output.shape[:-2]) in (1, 3) and min(output.shape[-2:]) > 7:
            canvas.paint(output.reshape(-1, *output.shape[-2:]), answer.expected[self._place])
        return " ".join(f"{one:.4g}" for one in output.ravel()) if output.size <= 8 else ""


class Errors(_Values):
    """Without labels. The file's error is taken as a share of what the output varies by, in its worst part."""

    def __init__(self, task: Task, first: Sequence[Answer]) -> None:
        super().__init__(task, first)
        self._is_unknown = task.chosen is Chosen.UNKNOWN
        values = np.concatenate([one.ravel()[:: one.size // 10_000 + 1] for one in self._usual])
        low, high = np.quantile(values.real, [0.01, 0.99]) if values.size else (0, 0)
        self._is_relative = bool(low > 0 and high > 1 and _DECADES[0] < high / low < _DECADES[1])
        self._parts = [] if self._is_relative else [part for part, _ in parts.narrow_parts(self._usual)]
        deviations = list(map(np.abs, metrics.centred(self._usual)))
        spreads = np.sum([self._sums(one) for one in deviations], axis=0)
        sizes = np.sum([self._sums(np.abs(one)) for one in self._usual], axis=0)
        # What does not depend on the input is set against its own size.
        spreads = np.where(spreads[0] > 1e-6 * sizes[0], spreads[0], sizes[0]) / spreads[1].clip(1)
        self._spreads = np.ones(1) if self._is_relative else spreads

    def _sums(self, errors: np.ndarray) -> np.ndarray:
        """Return the sum and the count, of the whole and of each part."""
        pieces = [errors, *(part.of([errors])[0] for part in self._parts)]
        return np.array([[piece.sum() for piece in pieces], [piece.size for piece in pieces]], float)

    def _share(self, sums: np.ndarray) -> float:
        return float((sums[0] / sums[1].clip(1) / self._spreads.clip(1e-30)).max())

    def add(self, answer: Answer) -> float:
        expected = metrics.wide(answer.expected[self._place])
        errors = metrics.errors_past_masks(expected, answer.actual[self._place])
        if self._is_relative:
            errors = errors / np.abs(expected).clip(1e-30)
        sums = self._sums(np.where(np.isfinite(expected), errors, 0))
        self._tally.add(sums)
        return self._share(sums)

    def measures(self) -> list[Measure]:
        tally = self._tally
        share = self._share(tally.total())
        loss = interval(tally.inputs, lambda without: _growth(self._share(tally.total(without)), _USUAL))
        # Later steps may undo any error of an output that is no end in itself.
        least = 0.0 if self._is_unknown else _growth(share, _ROUGH)
        loss = replace(loss, below=loss.value - least, above=_growth(share, _EXACT) - loss.value)
        metric = "mean relative error from PyTorch" if self._is_relative else "mean error from PyTorch"
        return [Measure(metric, 0.0, ratio(*tally.total()[:, 0]), loss, lower_is_better=True)]


def _growth(added: float, own: float) -> float:
    return math.hypot(1, added / own) - 1


class Growth(_Values):
    """With labels. One that is NaN does not count."""

    def add(self, answer: Answer) -> float:
        own, found = (np.abs(metrics.wide(one[self._place]) - answer.truth) for one in (answer.expected, answer.actual))
        counted = np.isfinite(own)
        true = answer.truth[np.isfinite(answer.truth)].astype(float)
        self._tally.add([own[counted].sum(), found[counted].sum(), counted.sum(), true.size, true.sum(), true @ true])
        return float((found - own)[counted].sum() / max(counted.sum(), 1))

    def measures(self) -> list[Measure]:
        tally = self._tally
        growth = interval(tally.inputs, lambda without: ratio(*tally.total(without)[1::-1]) - 1)
        own, found, count, size, total, squares = tally.total()
        deviation = math.sqrt(max(ratio(squares, size) - ratio(total, size) ** 2, 0))
        is_chance = tally.inputs > 1 and ratio(own, count) >= _GUESS * deviation
        sides = ratio(own, count), ratio(found, count)
        return [Measure("mean error", *sides, growth, labelled=True, lower_is_better=True, is_chance=is_chance)]
