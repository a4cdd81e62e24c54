"""A detector's boxes: their average precision as COCO defines it, gathered one input at a time."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from . import keypoints
from .intervals import GROUPS

OVERLAPS = np.linspace(0.5, 0.95, 10)
_RECALLS = np.linspace(0, 1, 101)
HIT, MISS, IGNORED = 1, 0, -1


@dataclass(frozen=True)
class Boxes:
    corners: np.ndarray  # a row of left, top, right and bottom for each
    classes: np.ndarray
    scores: np.ndarray
    crowds: np.ndarray  # true for a label that covers many objects. A detection inside it is neither right nor wrong
    points: np.ndarray | None = None  # for poses: x and y of each box's keypoints, with NaN for one without a label
    areas: np.ndarray | None = None  # of the objects themselves, where the labels of poses give them

    @classmethod
    def of(cls, corners: np.ndarray, classes: np.ndarray, scores: np.ndarray | None = None) -> "Boxes":
        scores = np.ones(len(classes)) if scores is None else scores
        return cls(corners.reshape(-1, 4).astype(float), classes.astype(int), scores, np.zeros(len(classes), bool))

    def only(self, which: np.ndarray) -> "Boxes":
        return replace(self, **{name: array[which] for name, array in vars(self).items() if array is not None})

    def scaled(self, factors: np.ndarray) -> "Boxes":
        """`factors` are those of x and y."""
        points = None if self.points is None else self.points * factors
        return replace(self, corners=self.corners * np.tile(factors, 2), points=points)

    @property
    def object_areas(self) -> np.ndarray:
        return keypoints.areas_in(self.corners) if self.areas is None else self.areas

    def as_poses(self) -> "Boxes":
        """Return labels for `pose_overlaps`. An object without a labelled keypoint counts as a crowd."""
        assert self.points is not None
        return replace(self, crowds=self.crowds | np.isnan(self.points).all(axis=(1, 2)))


Overlaps = Callable[[Boxes, Boxes], np.ndarray]  # of each detection with each label of its class


def box_overlaps(found: Boxes, true: Boxes) -> np.ndarray:
    """IoU."""
    one = found.corners[:, None]
    other = true.corners[None]
    shared = (np.minimum(one, other)[..., 2:] - np.maximum(one, other)[..., :2]).clip(0).prod(-1)
    own = (one[..., 2:] - one[..., :2]).prod(-1)
    union = np.where(true.crowds, own, own + (other[..., 2:] - other[..., :2]).prod(-1) - shared)
    return np.asarray(shared / np.maximum(union, 1e-30) * (found.classes[:, None] == true.classes))


def pose_overlaps(found: Boxes, true: Boxes) -> np.ndarray:
    """OKS. A label without keypoints takes any pose near its box, as in COCO."""
    assert found.points is not None
    assert true.points is not None
    starts, ends = true.corners[:, None, :2], true.corners[:, None, 2:]
    nearest = np.clip(found.points[:, None], 2 * starts - ends, 2 * ends - starts)
    wanted = np.where(np.isnan(true.points).all(axis=(1, 2), keepdims=True), nearest, true.points)
    similarity = keypoints.oks(found.points[:, None], wanted, true.object_areas)
    return np.asarray(similarity * (found.classes[:, None] == true.classes))


def match(found: Boxes, true: Boxes, overlaps_of: Overlaps = box_overlaps) -> np.ndarray:
    """Return HIT, MISS or IGNORED for each detection at each of the `OVERLAPS`. The best score chooses first."""
    outcomes = np.full((len(found.scores), len(OVERLAPS)), MISS, np.int8)
    if not (len(found.scores) and len(true.scores)):
        return outcomes
    overlaps = overlaps_of(found, true)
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

    def add_boxes(
        self, found: Boxes, true: Boxes, overlaps_of: Overlaps = box_overlaps, by_class: bool = True
    ) -> np.ndarray:
        """Without `by_class`, all classes share one ranking. A box must still have its label's class."""
        outcomes = match(found, true, overlaps_of)
        self.add(found.classes * by_class, found.scores, outcomes, true.classes[~true.crowds] * by_class)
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


class Rankings:
    """PyTorch's and the file's, against the same labels."""

    def __init__(self) -> None:
        self.sides = Ranking(), Ranking()

    @property
    def inputs(self) -> int:
        return self.sides[0].inputs

    def __call__(self, without: int | None = None) -> tuple[float, float]:
        return self.sides[0].mean(without), self.sides[1].mean(without)


def _average_precision(outcomes: np.ndarray, wanted: int) -> float:
    total = 0.0
    for column in outcomes.T:
        ranks = np.flatnonzero(column[column != IGNORED]) + 1  # of the hits
        hits = np.arange(1, len(ranks) + 1)
        best_from_here = np.maximum.accumulate((hits / ranks)[::-1])[::-1]
        total += np.append(best_from_here, 0.0)[np.searchsorted(hits / wanted, _RECALLS)].mean()
    return total / outcomes.shape[1]
