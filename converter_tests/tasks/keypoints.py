"""One object's keypoints: their mean OKS. Without labels, PyTorch's points on a view stand in for them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..compare import keypoints, metrics
from ..compare.boxes import Boxes
from ..model.evaluation import Task
from .canvas import Canvas
from .metric import Answer, KeptClasses, Means, Measure, at_most, measure
from .views import smaller_view

_LARGEST_SHARE = 1.5  # coordinates up to this are shares of the image, and not pixels
_MOST = 1000  # points. More are a mesh or a cloud
_SMALLEST = 0.01  # of the image: the area of an object whose few points span less
_FOLLOWS = 0.5  # OKS. A model that scores less against its own view does not move its points with the image
_CHANCE = 0.1  # OKS


def are_points(output: np.ndarray) -> bool:
    """Whether it has a row for each of one object's points: x, y, and maybe a score or a depth."""
    if output.ndim < 3 or not metrics.is_float(output):
        return False
    return output.shape[-1] in (2, 3) and output.size == output.shape[-2] * output.shape[-1] <= 3 * _MOST


def may_be_points(output: np.ndarray) -> bool:
    is_row = output.size == max(output.shape, default=0) or output.shape[-1:] in ((2,), (3,))
    return metrics.is_float(output) and is_row and output.size <= 3 * _MOST and 0 in (output.size % 2, output.size % 3)


class Keypoints:
    def __init__(self, task: Task, first: Sequence[Answer]) -> None:
        self._place = task.places[0]
        self._has_labels = task.labels is not None
        output = first[0].expected[self._place]
        self._numbers = output.shape[-1] if output.shape[-1] in (2, 3) else 2 + output.size % 2  # of each point
        if task.labels and task.labels.points:
            self._numbers = output.size // task.labels.points
        places = np.array([self._read(answer.expected) for answer in first])
        self._is_normalised = bool(np.nanmax(np.abs(places)) <= _LARGEST_SHARE)
        self._on_view, self._on_own, self._on_labels = Means(), Means(), Means()
        self.kept = KeptClasses()

    def _read(self, outputs: Sequence[np.ndarray]) -> np.ndarray:
        return outputs[self._place].reshape(-1, self._numbers)[:, :2].astype(float)

    def _points(self, answer: Answer, outputs: Sequence[np.ndarray]) -> np.ndarray:
        return np.asarray(self._read(outputs) * (answer.size if self._is_normalised else 1))

    def _label(self, answer: Answer, own: np.ndarray) -> tuple[np.ndarray | None, float]:
        """Return the labelled points of the object that PyTorch has found, if there are any, and its area."""
        poses: Boxes | None = answer.truth
        if poses is None or poses.points is None or np.isnan(poses.points).all():
            spanned = float(np.ptp(np.nan_to_num(own), axis=0).prod())
            return None, max(spanned, _SMALLEST * float(np.prod(answer.size)))
        is_labelled = ~np.isnan(poses.points).all(axis=(1, 2))
        best = int(np.argmax(keypoints.oks(own, poses.points, poses.object_areas) + is_labelled))
        return poses.points[best], float(poses.object_areas[best])

    def add(self, answer: Answer) -> float:
        sides = np.array([self._points(answer, outputs) for outputs in (answer.expected, answer.actual)])
        own = sides[0]
        true, area = self._label(answer, own)
        view = smaller_view(answer)
        viewed = self._points(answer, view.outputs) / view.scale if view else np.full_like(own, np.nan)
        self._on_view.add(*keypoints.oks(sides, viewed, area))
        scores = keypoints.oks(sides, own, area)
        self._on_own.add(*scores)
        if true is None:
            self._on_labels.add(0, 0, count=0)
        else:
            scores = keypoints.oks(sides, true, area)
            self._on_labels.add(*scores)
        return float(scores[0] - scores[1])

    def measures(self) -> list[Measure]:
        follows = self._on_view()[0] >= _FOLLOWS
        on_labels = self._on_labels if self._has_labels else None
        found = measure("mean OKS", self._on_own.inputs, self._on_view if follows else self._on_own, on_labels)
        found = replace(found, is_chance=found.labelled and found.pytorch < _CHANCE)
        return [found if follows else at_most(found)]

    def show(self, answer: Answer, outputs: Sequence[np.ndarray], canvas: Canvas) -> str:
        points = self._points(answer, outputs)
        own = self._points(answer, answer.expected)
        true, _ = self._label(answer, own)
        if true is not None:
            canvas.points(true, are_labels=True)
        canvas.points(points)
        distance = np.nanmean(np.linalg.norm(points - (own if true is None else true), axis=1))
        return f"{distance:.2f} pixels from {'those of PyTorch' if true is None else 'the labels'}"
