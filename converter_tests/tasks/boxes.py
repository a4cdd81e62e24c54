"""Detections: COCO's mAP50-95, against the labels or against the boxes of which PyTorch is sure."""

from collections.abc import Sequence

import numpy as np
import torch
from torchvision.ops import batched_nms

from ..compare.boxes import CONFIDENT, HIT, Boxes, Ranking, match
from ..compare.intervals import interval, ratio
from ..model.evaluation import Task
from .metric import WITH_LABELS, Answer, KeptClasses, LossLimits, Measure
from .pictures import Canvas

# For an exact detector, agreement is about the true loss. For a rough one it is harsher: a box that moves by a
# twentieth of its size misses the strictest overlap with PyTorch's, though it may have moved closer to the label.
_AGREEMENT = LossLimits(fails=7)
_LEAST_SCORE = 0.01
_SAME_OBJECT = 0.5  # IoU, for the suppression
_CANDIDATES = 1000
_MOST = 100  # on an image, as in COCO
_CHANCE = 0.02  # mAP


class Detections:
    def __init__(self, task: Task) -> None:
        assert task.box_form is not None
        self._form = task.box_form
        self._has_labels = task.labels is not None
        self._sides = Ranking(), Ranking()
        self.kept = KeptClasses()

    def _found(self, answer: Answer, outputs: Sequence[np.ndarray], least: float) -> Boxes:
        boxes = self._form.read(outputs, answer.size, least)
        boxes = boxes.only(np.argsort(-boxes.scores, kind="stable")[:_CANDIDATES])
        if not self._form.is_final:
            corners, scores, classes = map(torch.from_numpy, (boxes.corners, boxes.scores.astype(float), boxes.classes))
            boxes = boxes.only(batched_nms(corners, scores, classes, _SAME_OBJECT).numpy())
        return boxes.only(np.arange(len(boxes.scores))[:_MOST])

    def add(self, answer: Answer) -> float:
        # Without labels, a ranking alone would not show that every score has sunk under an app's threshold.
        least = _LEAST_SCORE if self._has_labels else CONFIDENT / 2
        own, found = (self._found(answer, outputs, least) for outputs in (answer.expected, answer.actual))
        sure = own.only(own.scores >= CONFIDENT)
        is_lost = match(sure, found.only(found.scores >= CONFIDENT / 2))[:, 0] != HIT
        self.kept.add(sure.classes, is_lost, sure.scores[is_lost] - CONFIDENT)
        true = answer.truth if self._has_labels else sure
        worth = []
        for ranking, boxes in zip(self._sides, (own, found), strict=True):
            hits = (ranking.add_boxes(boxes, true) == HIT).mean(axis=1)
            worth.append(hits.sum() - ((hits == 0) & (boxes.scores >= CONFIDENT)).sum())
        return float(worth[0] - worth[1])

    def measures(self) -> list[Measure]:
        pytorch, converted = self._sides
        loss = interval(pytorch.inputs, lambda without: 1 - ratio(converted.mean(without), pytorch.mean(without)))
        if not self._has_labels:
            return [Measure("mAP50-95 against PyTorch's boxes", pytorch.mean(), converted.mean(), loss, _AGREEMENT)]
        is_chance = pytorch.mean() < _CHANCE
        return [Measure("mAP50-95", pytorch.mean(), converted.mean(), loss, WITH_LABELS, is_chance=is_chance)]

    def show(self, answer: Answer, outputs: Sequence[np.ndarray], canvas: Canvas) -> str:
        boxes = self._found(answer, outputs, CONFIDENT)
        canvas.boxes(boxes)
        if self._has_labels:
            canvas.boxes(answer.truth, are_labels=True)
        return f"{len(boxes.scores)} box{'es' * (len(boxes.scores) != 1)}"
