"""Outputs whose rows come in no fixed order, such as a detector's boxes, scores and labels."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from . import metrics

MAX_ROWS = 10_000
_KEY_WIDTH = 128  # wider rows, such as masks, follow the order that the narrow ones settle


def _row_axis(array: np.ndarray, batched: bool) -> np.ndarray:
    return array[0] if batched else array


def align(names: Sequence[str], expected: Sequence[np.ndarray], actual: Sequence[np.ndarray]) -> list[np.ndarray]:
    """`actual` with its rows in the order of `expected`.

    Outputs of one dict or tuple with the same number of rows move together, so a box cannot take another's score.
    Rows run along the first axis, or along the second behind a batch of one.
    """
    aligned = list(actual)
    if len(expected) != len(actual):
        return aligned
    groups: dict[tuple[str, int, bool], list[int]] = defaultdict(list)
    siblings: dict[str, list[int]] = defaultdict(list)
    for index, name in enumerate(names):
        if expected[index].ndim and expected[index].shape == actual[index].shape:
            siblings[name.rpartition(".")[0]].append(index)
    for parent, indices in siblings.items():
        # A lone row (1, 4) has no batch: its siblings are (1,), or there is no third axis anywhere.
        batched = any(expected[i].ndim > 2 for i in indices) and all(len(expected[i]) == 1 for i in indices)
        for index in indices:
            if expected[index].ndim > batched:
                groups[parent, len(_row_axis(expected[index], batched)), batched].append(index)
    for (_, count, batched), indices in groups.items():
        if 1 < count <= MAX_ROWS:
            pairs = [(_row_axis(expected[i], batched), _row_axis(actual[i], batched)) for i in indices]
            order = _match(pairs, count)
            for index in indices:
                aligned[index] = np.take(actual[index], order, axis=int(batched))
    return aligned


def _match(pairs: Sequence[tuple[np.ndarray, np.ndarray]], count: int) -> np.ndarray:
    """For each expected row an actual one, used once; the closest pairs are settled first."""
    narrow = [pair for pair in pairs if pair[0].size <= count * _KEY_WIDTH] or pairs
    distance = np.zeros((count, count), np.float32)
    for expected, actual in narrow:
        scale = metrics.scale_of(expected) if metrics.kind(expected) == "float" else np.ones(())
        ours, theirs = ((metrics.wide(array) / scale).reshape(count, -1) for array in (expected, actual))
        for row in range(count):
            apart = metrics.errors(np.broadcast_to(ours[row], theirs.shape), theirs).max(axis=1, initial=0.0)
            distance[row] = np.maximum(distance[row], np.minimum(apart, 1e30))
    order = np.zeros(count, int)
    for row in np.argsort(distance.min(axis=1), kind="stable"):
        order[row] = np.argmin(distance[row])
        distance[:, order[row]] = np.inf
    return order
