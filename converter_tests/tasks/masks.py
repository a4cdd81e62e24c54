"""A class for each pixel: mean IoU. Without labels, PyTorch's probabilities on a view stand in for them."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import scipy

from ..compare import masks, metrics
from ..compare.class_scores import sharpening
from ..compare.intervals import Tally
from ..model.evaluation import Task
from .canvas import Canvas
from .metric import Answer, KeptClasses, Measure, Sides, at_most, measure
from .views import smaller_view

_SCORED = 2**14  # pixels of each input, about, that are scored against the stand-in
_STRAY = 1e-3  # of all pixels. PyTorch's own use of a class that is rarer is mostly its mistakes
_CLASS_NUMBERS = 1024  # that an output of integers may hold
_SAMPLED = 250  # pixels of each of the first inputs, which tell how sure the model is
_CHANCE = 0.05  # IoU, of the classes other than the commonest


def _some_pixels(output: np.ndarray) -> np.ndarray:
    columns = masks.planes(output).reshape(-1, math.prod(output.shape[-2:]))
    return columns[:, :: columns.shape[1] // _SAMPLED + 1]


class Masks:
    def __init__(self, task: Task, first: Sequence[Answer]) -> None:
        self._place = task.places[0]
        self._has_labels = task.labels is not None
        self._are_logits = not all(metrics.are_shares(answer.expected[self._place]) for answer in first)
        self._classes = masks.class_count(first[0].expected[self._place]) or _CLASS_NUMBERS
        self._on_stand_ins, self._on_labels = Tally(), Tally()
        self._has_views = True
        self.kept = KeptClasses()
        pixels = np.hstack([_some_pixels(answer.expected[self._place]) for answer in first])
        self._factor = sharpening(masks.logits_of(pixels, self._are_logits)) if metrics.is_float(pixels) else 1.0

    def _mask(self, outputs: Sequence[np.ndarray]) -> np.ndarray:
        return masks.classes_of(outputs[self._place], self._are_logits).clip(0, self._classes - 1)

    def add(self, answer: Answer) -> float:
        own = self._mask(answer.expected)
        found = self._mask(answer.actual)
        self.kept.add(own.ravel(), np.ravel(own != found), self._sureness(answer, own, found))
        rows, columns = self._grid(own.shape, self._on_stand_ins.inputs)
        likely = self._stand_in(answer, rows, columns)
        sides = np.array([self._expected_overlap(likely, mask[np.ix_(rows, columns)].ravel()) for mask in (own, found)])
        self._on_stand_ins.add(sides)
        if self._has_labels:
            true = masks.nearest(answer.truth, own.shape).clip(max=self._classes - 1)
            counted = true != masks.IGNORED
            sides = np.array([self._overlap(true[counted], mask[counted]) for mask in (own, found)])
            self._on_labels.add(sides)
        pytorch, converted = _mean_ious(sides, least=0)
        return float(np.nan_to_num(pytorch - converted))

    @staticmethod
    def _grid(shape: tuple[int, ...], number: int) -> tuple[np.ndarray, np.ndarray]:
        """Return evenly spread rows and columns, which start elsewhere for each input."""
        step = math.ceil(math.sqrt(math.prod(shape) / _SCORED))
        return np.arange(number % step, shape[0], step), np.arange(number // step % step, shape[1], step)

    def _stand_in(self, answer: Answer, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return the probability of each class, in a row for each of those pixels."""
        scores = answer.expected[self._place]
        view = smaller_view(answer)
        if view and view.outputs[self._place].shape == scores.shape:
            scores = view.outputs[self._place]
            columns, rows = (
                ((one + 0.5) * scale).astype(int) for one, scale in zip((columns, rows), view.scale, strict=True)
            )
        else:
            self._has_views = False
        pixels = masks.planes(scores)[:, rows[:, None], columns].reshape(-1, len(rows) * len(columns))
        if not metrics.is_float(scores):
            classes = pixels[0].astype(int).clip(0, self._classes - 1)
            return np.asarray(classes[:, None] == np.arange(classes.max() + 1))
        return np.asarray(scipy.special.softmax(self._factor * masks.logits_of(pixels, self._are_logits), axis=1))

    def _sureness(self, answer: Answer, own: np.ndarray, found: np.ndarray) -> np.ndarray | float:
        """Return, for each pixel that differs, by how much PyTorch prefers its own class."""
        scores = answer.expected[self._place]
        if not metrics.is_float(scores):
            return 1.0
        differs = own != found
        logits = masks.logits_of(masks.planes(scores)[:, differs], self._are_logits)
        likely = scipy.special.softmax(self._factor * logits, axis=1)
        each = np.arange(len(likely))
        return np.asarray(likely[each, own[differs]] - likely[each, found[differs]])

    def _overlap(self, true: np.ndarray, found: np.ndarray) -> np.ndarray:
        """Return each class's intersection, union and true area."""
        shared, area, given = (np.bincount(one, minlength=self._classes) for one in (true[true == found], true, found))
        return np.stack([shared, area + given - shared, area])

    def _expected_overlap(self, likely: np.ndarray, found: np.ndarray) -> np.ndarray:
        """The same, where each pixel's true class is known only by its probabilities."""
        is_known = found < likely.shape[1]
        shared = np.bincount(found[is_known], likely[is_known, found[is_known]], self._classes)
        area = np.pad(likely.sum(axis=0), (0, self._classes - likely.shape[1]))
        return np.stack([shared, area + np.bincount(found, minlength=self._classes) - shared, area])

    def measures(self) -> list[Measure]:
        on_labels = _sides(self._on_labels, least=0) if self._has_labels else None
        found = measure("mean IoU", self._on_stand_ins.inputs, _sides(self._on_stand_ins, _STRAY), on_labels)
        if not self._has_labels:
            return [found if self._has_views else at_most(found)]
        own = self._on_labels.total()[0]
        shared, union, area = np.delete(own, own[2].argmax(), axis=1)
        return [replace(found, is_chance=not (shared > _CHANCE * union)[area > 0].any())]

    def show(self, answer: Answer, outputs: Sequence[np.ndarray], canvas: Canvas) -> str:
        mask = self._mask(outputs)
        canvas.mask(mask)
        return f"{(mask > 0).mean():.1%} outside class 0"


def _sides(overlaps: Tally, least: float) -> Sides:
    return lambda without: _mean_ious(overlaps.total(without), least)


def _mean_ious(sides: np.ndarray, least: float) -> tuple[float, float]:
    """A class counts if PyTorch is right with it on over this share of all pixels. With 0, any true pixel will do."""
    shared, _, area = sides[0]
    present = shared > least * area.sum() if least else area > 0
    if least and present.sum() < 2:  # a small object is no mistake if it is all that there is
        present = shared > 0
    if present.sum() < 2:
        return math.nan, math.nan
    pytorch, converted = (sides[:, 0, present] / sides[:, 1, present]).mean(axis=1)
    return pytorch, converted
