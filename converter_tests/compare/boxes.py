"""A detector's boxes: the forms in which they come, and their average precision."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np
from scipy import special

from . import metrics
from .intervals import GROUPS

# Average precision as COCO defines it, gathered one input at a time in a few bytes for each detection.

OVERLAPS = np.linspace(0.5, 0.95, 10)
_RECALLS = np.linspace(0, 1, 101)
HIT, MISS, IGNORED = 1, 0, -1


@dataclass(frozen=True)
class Boxes:
    corners: np.ndarray  # a row of left, top, right and bottom for each
    classes: np.ndarray
    scores: np.ndarray
    crowds: np.ndarray  # true for a label that covers many objects. A detection inside it is neither right nor wrong

    @classmethod
    def of(cls, corners: np.ndarray, classes: np.ndarray, scores: np.ndarray | None = None) -> "Boxes":
        scores = np.ones(len(classes)) if scores is None else scores
        return cls(corners.reshape(-1, 4).astype(float), classes.astype(int), scores, np.zeros(len(classes), bool))

    def only(self, which: np.ndarray) -> "Boxes":
        return Boxes(self.corners[which], self.classes[which], self.scores[which], self.crowds[which])


def _overlaps(found: Boxes, true: Boxes) -> np.ndarray:
    """Return the IoU of each detection with each label of its class."""
    one = found.corners[:, None]
    other = true.corners[None]
    shared = (np.minimum(one, other)[..., 2:] - np.maximum(one, other)[..., :2]).clip(0).prod(-1)
    own = (one[..., 2:] - one[..., :2]).prod(-1)
    union = np.where(true.crowds, own, own + (other[..., 2:] - other[..., :2]).prod(-1) - shared)
    return np.asarray(shared / np.maximum(union, 1e-30) * (found.classes[:, None] == true.classes))


def match(found: Boxes, true: Boxes) -> np.ndarray:
    """Return HIT, MISS or IGNORED for each detection at each of the `OVERLAPS`. The best score chooses first."""
    outcomes = np.full((len(found.scores), len(OVERLAPS)), MISS, np.int8)
    if not (len(found.scores) and len(true.scores)):
        return outcomes
    overlaps = _overlaps(found, true)
    free = np.tile(~true.crowds, (len(OVERLAPS), 1))
    levels = np.arange(len(OVERLAPS))
    order = np.argsort(-found.scores, kind="stable")
    for row in order[overlaps[order].max(axis=1) >= OVERLAPS[0]]:
        near = overlaps[row] >= OVERLAPS[:, None]
        best = np.argmax((near & free) * overlaps[row], axis=1)
        is_hit = (near & free)[levels, best]
        free[levels[is_hit], best[is_hit]] = False
        outcomes[row] = np.where(is_hit, HIT, np.where((near & true.crowds).any(axis=1), IGNORED, MISS))
    return outcomes


class Ranking:
    """One side's detections on all the inputs."""

    def __init__(self) -> None:
        self.inputs = 0
        self._rows: list[tuple[np.ndarray, ...]] = []
        self._wanted = [Counter[int]() for _ in range(GROUPS)]  # how many labels each class has
        self._by_class: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def add(self, classes: np.ndarray, scores: np.ndarray, outcomes: np.ndarray, wanted: np.ndarray) -> None:
        """`outcomes` has a row for each detection, and `wanted` holds the class of each label."""
        group = self.inputs % GROUPS
        groups = np.full(len(scores), group, np.int8)
        self._rows.append((classes.astype(np.int32), scores.astype(np.float32), outcomes.astype(np.int8), groups))
        self._wanted[group].update(wanted.tolist())
        self._by_class.clear()
        self.inputs += 1

    def add_boxes(self, found: Boxes, true: Boxes) -> np.ndarray:
        outcomes = match(found, true)
        self.add(found.classes, found.scores, outcomes, true.classes[~true.crowds])
        return outcomes

    def mean(self, without: int | None = None) -> float:
        """Return the mean over the classes that have labels, or NaN if none has."""
        if not self._by_class:
            self._sort()
        wanted = sum((counts for group, counts in enumerate(self._wanted) if group != without), Counter[int]())
        precisions = []
        for kind, count in wanted.items():
            outcomes, groups = self._by_class[kind]
            precisions.append(_average_precision(outcomes[groups != without], count))
        return float(np.mean(precisions)) if precisions else math.nan

    def _sort(self) -> None:
        classes, scores, outcomes, groups = map(np.concatenate, zip(*self._rows, strict=True))
        for kind in set().union(*self._wanted):
            rows = np.flatnonzero(classes == kind)
            rows = rows[np.argsort(-scores[rows], kind="stable")]
            self._by_class[kind] = outcomes[rows], groups[rows]


def _average_precision(outcomes: np.ndarray, wanted: int) -> float:
    total = 0.0
    for column in outcomes.T:
        ranks = np.flatnonzero(column[column != IGNORED]) + 1  # of the hits
        hits = np.arange(1, len(ranks) + 1)
        best_from_here = np.maximum.accumulate((hits / ranks)[::-1])[::-1]
        total += np.append(best_from_here, 0.0)[np.searchsorted(hits / wanted, _RECALLS)].mean()
    return total / outcomes.shape[1]


# The forms in which detectors give their boxes, and how each is told from its values.

CONFIDENT = 0.3  # a score from which an app would show the box
_LARGEST_SHARE = 2.0  # coordinates up to this are shares of the image, and not pixels
Outputs = Sequence[np.ndarray]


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

    @property
    def places(self) -> tuple[int, ...]:
        return tuple(place for place in (self.boxes, self.scores, self.ids) if place is not None)

    @property
    def is_final(self) -> bool:
        """Whether the model has chosen its boxes already, so that they need no suppression."""
        return self.has_id_field or self.ids is not None

    def fields(self, outputs: Outputs) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's four numbers, and what else it has. It raises ValueError if the shapes do not fit."""
        table = outputs[self.boxes].reshape(outputs[self.boxes].shape[-2:])
        table = table.T if self.rows_last else table
        if self.scores is None:
            return table[:, :4], table[:, 4:]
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
            scores = special.expit(scores) if self.squash is Scores.SIGMOID else special.softmax(scores, axis=1)
        if self.has_objectness:
            scores = scores[:, :1] * scores[:, 1:]
        if self.background is not None:
            scores = scores * (np.arange(scores.shape[1]) != self.background)
        best = scores.max(axis=1)
        kept = best >= least
        corners = numbers[kept].astype(float) * (np.tile(size, 2) if self.is_normalised else 1)
        if self.is_centred:
            corners = np.hstack([corners[:, :2] - corners[:, 2:] / 2, corners[:, :2] + corners[:, 2:] / 2])
        return Boxes.of(corners, scores[kept].argmax(axis=1) if ids is None else ids[kept].round(), best[kept])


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
            return replace(form, is_centred=not are_corners, is_normalised=is_normalised)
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
            yield BoxForm(place, rows_last=rows_last)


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
        scores = special.expit(scores) if is_sigmoid else special.softmax(scores, axis=1)
    if count > 1 and np.allclose(scores.sum(axis=1), 1, atol=1e-2):
        commonest = int(np.bincount(scores.argmax(axis=1)).argmax())
        return replace(form, background=commonest, classes=count) if commonest in (0, count - 1) else None
    # Training leaves the class scores of empty places alone where an objectness covers for them.
    if is_packed and count > 1 and np.median(scores[:, 1:].sum(axis=1)) > CONFIDENT > np.median(scores[:, 0]):
        return replace(form, has_objectness=True, classes=count - 1)
    return replace(form, classes=None if form.is_final else count)
