"""Detections: COCO's mAP50-95, of boxes and of any poses. Without labels, PyTorch's surer boxes on a view stand in."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from ..compare.box_forms import CONFIDENT
from ..compare.boxes import HIT, Boxes, Overlaps, Rankings, box_overlaps, match, pose_overlaps
from ..model.evaluation import Task
from .canvas import Canvas
from .metric import Answer, KeptClasses, Measure, at_most, loss_of, measure
from .views import smaller_view

_LEAST_SCORE = 0.01
_SAME_OBJECT = 0.5  # IoU, for the suppression
_CANDIDATES = 1000
_MOST = 100  # on an image, as in COCO
_CHANCE = 0.02  # mAP
# Of the model's best scores, since each detector has a scale of its own. Weaker boxes are mostly wrong, and the very
# surest are too few, and too robust to show what noise costs.
_SURE = 0.4
_FOLLOWS = 0.15  # mAP. A model that scores less against its own view does not move its boxes with the image


class _Precision:
    """One kind of average precision, against each kind of label."""

    def __init__(self, name: str, overlaps_of: Overlaps) -> None:
        self._name = name
        self._overlaps_of = overlaps_of
        self._on_view, self._on_own = Rankings(), Rankings()
        self._on_labels, self._on_pooled_labels = Rankings(), Rankings()

    def add_stand_ins(self, sides: Sequence[Boxes], viewed: Boxes, own: Boxes) -> float:
        # A ranking alone would not show that every score has sunk under an app's threshold.
        sides = [boxes.only(boxes.scores >= CONFIDENT / 2) for boxes in sides]
        self._add(self._on_view, sides, viewed, by_class=False)
        return self._add(self._on_own, sides, own, by_class=False)

    def add_labels(self, sides: Sequence[Boxes], true: Boxes) -> float:
        self._add(self._on_pooled_labels, sides, true, by_class=False)
        return self._add(self._on_labels, sides, true, by_class=True)

    def _add(self, rankings: Rankings, sides: Sequence[Boxes], true: Boxes, by_class: bool) -> float:
        """Return how much worse the file did. Among few inputs, a mean `by_class` sways with each rare class."""
        own, found = (
            _worth(ranking.add_boxes(boxes, true, self._overlaps_of, by_class), boxes)
            for ranking, boxes in zip(rankings.sides, sides, strict=True)
        )
        return own - found

    def measure(self) -> Measure:
        inputs = self._on_own.inputs
        follows = self._on_view()[0] >= _FOLLOWS
        if not self._on_labels.inputs:
            found = measure(self._name, inputs, self._on_view if follows else self._on_own, None)
            return found if follows else at_most(found)
        # The mean by class varies so much that the estimate which steadies it decides, so that is the graver of two.
        steady = (self._on_pooled_labels, self._on_view) if follows else (self._on_pooled_labels,)
        found = measure(self._name, inputs, max(steady, key=lambda sides: loss_of(sides)(None)), self._on_labels)
        return replace(found, is_chance=found.pytorch < _CHANCE)


class Detections:
    def __init__(self, task: Task, first: Sequence[Answer]) -> None:
        assert task.box_form is not None
        self._form = task.box_form
        self._has_labels = task.labels is not None
        self._boxes = _Precision("mAP50-95", box_overlaps)
        self._poses = _Precision("OKS mAP50-95", pose_overlaps) if self._form.point_shape else None
        best = [self._form.read(answer.expected, answer.size, CONFIDENT).scores.max(initial=0) for answer in first]
        self._sure = max(_SURE * float(np.quantile(best, 0.9)), CONFIDENT)
        self.kept = KeptClasses()

    def _found(self, answer: Answer, outputs: Sequence[np.ndarray], least: float) -> Boxes:
        boxes = self._form.read(outputs, answer.size, least)
        boxes = boxes.only(np.argsort(-boxes.scores, kind="stable")[:_CANDIDATES])
        if not self._form.is_final:
            corners, scores, classes = map(torch.from_numpy, (boxes.corners, boxes.scores.astype(float), boxes.classes))
            from torchvision.ops import batched_nms  # it is slow to import

            boxes = boxes.only(batched_nms(corners, scores, classes, _SAME_OBJECT).numpy())
        return boxes.only(np.arange(len(boxes.scores))[:_MOST])

    def add(self, answer: Answer) -> float:
        least = _LEAST_SCORE if self._has_labels else CONFIDENT / 2
        sides = own, found = [self._found(answer, outputs, least) for outputs in (answer.expected, answer.actual)]
        shown = own.only(own.scores >= CONFIDENT)
        is_lost = match(shown, found.only(found.scores >= CONFIDENT / 2))[:, 0] != HIT
        self.kept.add(shown.classes, is_lost, shown.scores[is_lost] - CONFIDENT)

        view = smaller_view(answer)
        viewed = (
            self._found(answer, view.outputs, self._sure).scaled(1 / view.scale) if view else own.only(np.arange(0))
        )
        sure = own.only(own.scores >= self._sure)
        worse = self._boxes.add_stand_ins(sides, viewed, sure)
        if self._poses:
            self._poses.add_stand_ins(sides, viewed, sure)
        if self._has_labels:
            worse = self._boxes.add_labels(sides, answer.truth)
        if self._has_labels and self._poses and answer.truth.points is not None:
            self._poses.add_labels(sides, answer.truth.as_poses())
        return worse

    def measures(self) -> list[Measure]:
        return [one.measure() for one in (self._poses, self._boxes) if one]

    def show(self, answer: Answer, outputs: Sequence[np.ndarray], canvas: Canvas) -> str:
        boxes = self._found(answer, outputs, CONFIDENT)
        canvas.boxes(boxes)
        for points in () if boxes.points is None else boxes.points:
            canvas.points(points)
        if self._has_labels:
            canvas.boxes(answer.truth, are_labels=True)
        return f"{len(boxes.scores)} box{'es' * (len(boxes.scores) != 1)}"


def _worth(outcomes: np.ndarray, boxes: Boxes) -> float:
    """Return one side's right boxes, less the wrong ones that an app would show."""
    hits = (outcomes == HIT).mean(axis=1)
    return float(hits.sum() - ((hits == 0) & (boxes.scores >= CONFIDENT)).sum())
