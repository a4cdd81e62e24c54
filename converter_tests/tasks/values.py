"""Plain values, such as keypoints, depth or sound: how much the mean error grows, or without labels how large it is."""

import math
from collections.abc import Sequence

import numpy as np

from ..compare import metrics, parts
from ..compare.intervals import Interval, Tally, interval, ratio
from ..core.task import Chosen
from ..model.evaluation import Task
from .metric import WITH_LABELS, Answer, KeptClasses, LossLimits, Measure
from .pictures import Canvas

# What an error costs depends on the model's own, which only labels show. The most exact models err by about 1% of what
# their output varies by, and lose under 10% to half as much noise. The roughest err by 50%, and lose over 1% to 8%.
_ERROR = LossLimits(passes=0.25, fails=4)
_UNKNOWN = LossLimits(passes=0.25, fails=None)  # later steps may undo any error of an output that is no end in itself
_DECADES = (30.0, 1e5)  # positive values with such a ratio are judged by their relative error. Past it, they are tails
_LARGEST_SHARE = 1.5  # coordinates up to this are shares of the image, and not pixels
_GUESS = 0.8  # the mean error of the best constant, in standard deviations


def are_points(output: np.ndarray) -> bool:
    return output.ndim == 3 and output.shape[-1] in (2, 3)


class _Values:
    def __init__(self, task: Task, first: Sequence[Answer]) -> None:
        self._place = task.places[0]
        self._tally = Tally()
        self.kept = KeptClasses()
        self._usual = [metrics.unmasked(metrics.wide(answer.expected[self._place])) for answer in first]
        self._is_normalised = all(
            np.abs(one[..., :2]).max(initial=0) <= _LARGEST_SHARE for one in self._usual if one.ndim
        )

    def _points(self, answer: Answer, outputs: Sequence[np.ndarray], count: int) -> np.ndarray:
        return np.asarray(outputs[self._place].reshape(count, -1)[:, :2] * (answer.size if self._is_normalised else 1))

    def show(self, answer: Answer, outputs: Sequence[np.ndarray], canvas: Canvas) -> str:
        output = outputs[self._place]
        if are_points(output):
            canvas.points(self._points(answer, outputs, output.shape[1]))
        elif output.ndim > 2 and math.prod(output.shape[:-2]) in (1, 3) and min(output.shape[-2:]) > 7:
            canvas.paint(output.reshape(-1, *output.shape[-2:]), answer.expected[self._place])
        return " ".join(f"{one:.4g}" for one in output.ravel()) if output.size <= 8 else ""


class Errors(_Values):
    """Without labels. The loss is the error as a share of what the output varies by, in its worst part."""

    def __init__(self, task: Task, first: Sequence[Answer]) -> None:
        super().__init__(task, first)
        self._lines = _UNKNOWN if task.chosen is Chosen.UNKNOWN else _ERROR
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

    def _loss(self, sums: np.ndarray) -> float:
        return float((sums[0] / sums[1].clip(1) / self._spreads.clip(1e-30)).max())

    def add(self, answer: Answer) -> float:
        expected = metrics.wide(answer.expected[self._place])
        errors = metrics.errors_past_masks(expected, answer.actual[self._place])
        if self._is_relative:
            errors = errors / np.abs(expected).clip(1e-30)
        sums = self._sums(np.where(np.isfinite(expected), errors, 0))
        self._tally.add(sums)
        return self._loss(sums)

    def measures(self) -> list[Measure]:
        tally = self._tally
        loss = interval(tally.inputs, lambda without: self._loss(tally.total(without)))
        metric = "mean relative error from PyTorch" if self._is_relative else "mean error from PyTorch"
        loss = Interval(loss.value, max(loss.low, 0), loss.high)
        return [Measure(metric, 0.0, ratio(*tally.total()[:, 0]), loss, self._lines, lower_is_better=True)]


class Growth(_Values):
    """With labels. One that is NaN does not count."""

    def __init__(self, task: Task, first: Sequence[Answer]) -> None:
        super().__init__(task, first)
        self._are_points = task.labels is not None and task.labels.are_points

    def _errors(self, answer: Answer, outputs: Sequence[np.ndarray]) -> np.ndarray:
        if self._are_points:
            return np.asarray(np.linalg.norm(self._points(answer, outputs, len(answer.truth)) - answer.truth, axis=1))
        return np.asarray(np.abs(metrics.wide(outputs[self._place]) - answer.truth))

    def add(self, answer: Answer) -> float:
        if answer.truth is None:
            self._tally.add(np.zeros(6))
            return 0.0
        own, found = (self._errors(answer, outputs) for outputs in (answer.expected, answer.actual))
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
        metric = "mean distance in pixels" if self._are_points else "mean error"
        return [Measure(metric, ratio(own, count), ratio(found, count), growth, WITH_LABELS, True, is_chance)]

    def show(self, answer: Answer, outputs: Sequence[np.ndarray], canvas: Canvas) -> str:
        if answer.truth is None or not self._are_points:
            return super().show(answer, outputs, canvas)
        canvas.points(answer.truth, are_labels=True)
        canvas.points(self._points(answer, outputs, len(answer.truth)))
        return f"{np.nanmean(self._errors(answer, outputs)):.2f} pixels from the labels"
