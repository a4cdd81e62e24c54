"""The forms in which detectors give their boxes, and how each is told from its values."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np
import scipy

from ..core.sample import Outputs
from . import metrics
from .boxes import Boxes

CONFIDENT = 0.3  # a score from which an app would show the box
_LARGEST_SHARE = 2.0  # coordinates up to this are shares of the image, and not pixels


class Scores(Enum):
    PROBABILITIES = auto()
    SIGMOID = auto()  # logits, each class by itself
    SOFTMAX = auto()


@dataclass(frozen=True)
class BoxForm:
    boxes: int  # the place of the output that has them
    scores: int | None = None  # None where they follow each box's four numbers
    ids: int | None = None  # the place of an output of class numbers
    rows_last: bool = False  # as in YOLOv8's 84 x 8400
    has_id_field: bool = False  # the sixth number is the class
    has_objectness: bool = False  # the fifth number multiplies the others, as in YOLOv5
    squash: Scores = Scores.PROBABILITIES
    background: int | None = None  # the class that stands for no object
    is_centred: bool = False  # centre, width and height, and not two corners
    is_normalised: bool = False
    classes: int | None = None  # how many it scores, with the background
    points: int | None = None  # the place of an output with each box's keypoints
    point_shape: tuple[int, int] | None = None  # how many keypoints a box has, and how many numbers each has

    @property
    def places(self) -> tuple[int, ...]:
        return tuple(place for place in (self.boxes, self.scores, self.ids, self.points) if place is not None)

    @property
    def is_final(self) -> bool:
        """Whether the model has chosen its boxes already, so that they need no suppression."""
        return self.has_id_field or self.ids is not None

    def table(self, outputs: Outputs) -> np.ndarray:
        table = outputs[self.boxes].reshape(outputs[self.boxes].shape[-2:])
        return table.T if self.rows_last else table

    def _keypoints(self, outputs: Outputs, shape: tuple[int, int]) -> np.ndarray:
        numbers = self.table(outputs)[:, -math.prod(shape) :] if self.points is None else outputs[self.points]
        return numbers.reshape(-1, *shape)[..., :2]

    def fields(self, outputs: Outputs) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's four numbers, and what else it has. It raises ValueError if the shapes do not fit."""
        table = self.table(outputs)
        if self.scores is None:
            end = -math.prod(self.point_shape) if self.point_shape and self.points is None else None
            return table[:, :4], table[:, 4:end]
        scores = outputs[self.scores]
        if scores.size == len(table):
            return table, scores.reshape(-1, 1)
        scores = scores.reshape(scores.shape[-2:])
        scores = scores.T if self.rows_last else scores
        if scores.ndim != 2 or len(scores) != len(table):
            raise ValueError("the scores have other rows than the boxes")
        return table, scores

    def read(self, outputs: Outputs, size: tuple[int, int], least: float) -> Boxes:
        """Return the boxes that score `least` or more, in the pixels of an input of this width and height."""
        numbers, scores = self.fields(outputs)
        ids = None if self.ids is None else outputs[self.ids].reshape(len(numbers))
        if self.has_id_field:
            ids = scores[:, 1]
            scores = scores[:, :1]
        if self.squash is not Scores.PROBABILITIES:
            is_sigmoid = self.squash is Scores.SIGMOID
            scores = scipy.special.expit(scores) if is_sigmoid else scipy.special.softmax(scores, axis=1)
        if self.has_objectness:
            scores = scores[:, :1] * scores[:, 1:]
        if self.background is not None:
            scores = scores * (np.arange(scores.shape[1]) != self.background)
        best = scores.max(axis=1)
        kept = best >= least
        corners = numbers[kept].astype(float)
        if self.is_centred:
            corners = np.hstack([corners[:, :2] - corners[:, 2:] / 2, corners[:, :2] + corners[:, 2:] / 2])
        boxes = Boxes.of(corners, scores[kept].argmax(axis=1) if ids is None else ids[kept].round(), best[kept])
        if self.point_shape:
            boxes = replace(boxes, points=self._keypoints(outputs, self.point_shape)[kept].astype(float))
        return boxes.scaled(np.array(size)) if self.is_normalised else boxes


def find_form(answers: Sequence[Outputs], places: Sequence[int], is_told: bool) -> BoxForm | None:
    """Return the form in which some of these outputs hold boxes. `answers` has all the outputs for each image.

    Unless the user has told us that they do, the values must leave no doubt.
    """
    for layout in _layouts(answers, places):
        try:
            numbers, scores = map(np.concatenate, zip(*map(layout.fields, answers), strict=True))
        except ValueError:
            continue
        form = _with_scores(layout, scores, is_told) if scores.size else None
        if form is None:
            continue
        confident = np.concatenate([form.read(answer, (1, 1), CONFIDENT).corners for answer in answers])
        is_sparse = len(confident) <= len(numbers) / 2 and len(numbers) >= 4 * len(answers)
        is_plain_to_see = len(confident) and (is_sparse or form.is_final)
        are_corners = bool((confident[:, 2:] >= confident[:, :2]).all())
        are_boxes = are_corners or bool((confident[:, 2:] > 0).all())  # offsets from anchors are neither
        has_rows = len(numbers) > len(answers) or form.is_final  # any row of numbers could pass for one box
        if are_boxes and has_rows and (is_told or is_plain_to_see):
            is_normalised = bool(np.abs(confident).max(initial=0) <= _LARGEST_SHARE)
            form = replace(form, is_centred=not are_corners, is_normalised=is_normalised)
            return _with_points_beside(form, answers[0], places)
    return None


def _with_points_beside(form: BoxForm, outputs: Outputs, places: Sequence[int]) -> BoxForm:
    for place in sorted(set(places) - set(form.places)):
        shape = outputs[place].shape
        if len(shape) > 2 and shape[-1] in (2, 3) and math.prod(shape[:-2]) == len(form.table(outputs)):
            return replace(form, points=place, point_shape=(shape[-2], shape[-1]))
    return form


def _points_within(table: np.ndarray) -> tuple[int, int] | None:
    """Return the shape of the keypoints that end each row, as in YOLO's poses: pixels, and maybe a visibility."""
    are_shares = np.array([metrics.are_shares(column) for column in table.T[4:]])
    starts = np.flatnonzero(~are_shares[:-1] & ~are_shares[1:])  # where an x and a y follow each other
    if not are_shares[0] or not len(starts):
        return None
    tail = are_shares[starts[0] :].tolist()
    for point in ([False, False, True], [False, False]):
        if tail == point * (len(tail) // len(point)):
            return len(tail) // len(point), len(point)
    return None


def _layouts(answers: Sequence[Outputs], places: Sequence[int]) -> Iterator[BoxForm]:
    first = answers[0]
    whole = [place for place in places if all(_is_whole(answer[place]) for answer in answers)]
    tables = [place for place in places if metrics.is_float(first[place]) and first[place].ndim in (2, 3)]
    for place, rows_last in itertools.product(tables, (False, True)):
        rows, fields = first[place].shape[-2:][:: -1 if rows_last else 1]
        if fields == 4:
            ids = next((one for one in whole if one != place and first[one].size == rows and first[one].ndim), None)
            others = [one for one in places if one != place and one not in whole and first[one].ndim]
            yield from (BoxForm(place, one, ids if first[one].size == rows else None, rows_last) for one in others)
        elif fields > 4 and (rows >= fields or fields == 6):  # a detector has more places than classes
            form = BoxForm(place, rows_last=rows_last)
            yield replace(form, point_shape=_points_within(form.table(first)) if rows else None)


def _is_whole(array: np.ndarray) -> bool:
    return not metrics.is_float(array) or bool((array == array.round()).all())


def _with_scores(form: BoxForm, scores: np.ndarray, is_told: bool) -> BoxForm | None:
    """Return the form with how its scores are to be read, given those of all rows."""
    is_packed = form.scores is None
    count = scores.shape[1]
    if is_packed and count == 2 and _is_whole(scores[:, 1]):
        return replace(form, has_id_field=True) if metrics.are_shares(scores[:, 0]) else None
    if not metrics.are_shares(scores):
        if is_packed and not is_told:
            return None
        is_sigmoid = count == 1 or np.median(scores.max(axis=1)) < -1  # in most rows, no class is likely
        form = replace(form, squash=Scores.SIGMOID if is_sigmoid else Scores.SOFTMAX)
        scores = scipy.special.expit(scores) if is_sigmoid else scipy.special.softmax(scores, axis=1)
    if count > 1 and np.allclose(scores.sum(axis=1), 1, atol=1e-2):
        commonest = int(np.bincount(scores.argmax(axis=1)).argmax())
        return replace(form, background=commonest, classes=count) if commonest in (0, count - 1) else None
    # Training leaves the class scores of empty places alone where an objectness covers for them.
    if is_packed and count > 1 and np.median(scores[:, 1:].sum(axis=1)) > CONFIDENT > np.median(scores[:, 0]):
        return replace(form, has_objectness=True, classes=count - 1)
    return replace(form, classes=None if form.is_final else count)
