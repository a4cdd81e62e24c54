"""A class for each pixel: mean IoU, against the labels or against PyTorch's mask."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import special

from ..compare import masks, metrics
from ..compare.class_scores import sharpening
from ..compare.intervals import Tally, interval, ratio
from ..model.evaluation import Task
from .metric import WITH_LABELS, Answer, KeptClasses, LossLimits, Measure
from .pictures import Canvas

_AGREEMENT = LossLimits(fails=3)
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
        self._tally = Tally()
        self.kept = KeptClasses()
        pixels = np.hstack([_some_pixels(answer.expected[self._place]) for answer in first])
        self._factor = sharpening(masks.logits_of(pixels, self._are_logits)) if metrics.is_float(pixels) else 1.0

    def _mask(self, outputs: Sequence[np.ndarray]) -> np.ndarray:
        return masks.classes_of(outputs[self._place], self._are_logits).clip(0, self._classes - 1)

    def add(self, answer: Answer) -> float:
        own = self._mask(answer.expected)
        found = self._mask(answer.actual)
        sureness = self._sureness(answer, own, found)
        self.kept.add(own.ravel(), np.ravel(own != found), sureness)
        if self._has_labels:
            true = masks.nearest(answer.truth, own.shape).clip(max=self._classes - 1)
            counted = true != masks.IGNORED
            sides = [self._overlap(true[counted], one[counted], 1.0) for one in (own, found)]
        else:
            sides = [self._overlap(own, own, 1.0), self._overlap(own, found, sureness)]
        self._tally.add(sides)
        pytorch, converted = self._mean_iou(np.array(sides))
        return float(np.nan_to_num(pytorch - converted))

    def _sureness(self, answer: Answer, own: np.ndarray, found: np.ndarray) -> np.ndarray | float:
        """Return, for each pixel that differs, by how much PyTorch prefers its own class."""
        scores = answer.expected[self._place]
        if not metrics.is_float(scores):
            return 1.0
        differs = own != found
        logits = masks.logits_of(masks.planes(scores)[:, differs], self._are_logits)
        likely = special.softmax(self._factor * logits, axis=1)
        each = np.arange(len(likely))
        return np.asarray(likely[each, own[differs]] - likely[each, found[differs]])

    def _overlap(self, true: np.ndarray, found: np.ndarray, weights: np.ndarray | float) -> np.ndarray:
        """Return each class's intersection and union. Each pixel that differs counts for its weight."""
        differs = true != found
        weights = np.broadcast_to(weights, int(differs.sum()))
        missed, added = (np.bincount(one[differs], weights, self._classes) for one in (true, found))
        area = np.bincount(true.ravel(), minlength=self._classes)
        return np.stack([area - missed, area + added, area])

    def _mean_iou(self, sides: np.ndarray) -> tuple[float, float]:
        area = sides[0, 2]
        present = area > (0 if self._has_labels else _STRAY * area.sum())
        if not self._has_labels and present.sum() < 2:  # a small object is no mistake if it is all that there is
            present = area > 0
        if present.sum() < 2:
            return math.nan, math.nan
        pytorch, converted = (sides[:, 0, present] / sides[:, 1, present]).mean(axis=1)
        return pytorch, converted

    def measures(self) -> list[Measure]:
        tally = self._tally
        loss = interval(tally.inputs, lambda without: 1 - ratio(*self._mean_iou(tally.total(without))[::-1]))
        pytorch, converted = self._mean_iou(tally.total())
        if not self._has_labels:
            return [Measure("weighted mean IoU with PyTorch's masks", pytorch, converted, loss, _AGREEMENT)]
        shared, union, area = np.delete(tally.total()[0], tally.total()[0, 2].argmax(), axis=1)
        is_chance = not (shared > _CHANCE * union)[area > 0].any()
        return [Measure("mean IoU", pytorch, converted, loss, WITH_LABELS, is_chance=is_chance)]

    def show(self, answer: Answer, outputs: Sequence[np.ndarray], canvas: Canvas) -> str:
        mask = self._mask(outputs)
        canvas.mask(mask)
        return f"{(mask > 0).mean():.1%} outside class 0"
