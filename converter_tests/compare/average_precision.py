"""Average precision as COCO defines it, gathered one input at a time in a few bytes for each detection."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np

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
