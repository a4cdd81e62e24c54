"""Outputs whose rows come in no fixed order, such as a detector's boxes, scores and labels.

Which axis holds the rows is decided from the model's declaration and PyTorch's outputs, never from the file's. Where
that leaves doubt, the outputs stay in order, since matching along the wrong axis would pass swapped fields or images.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..core.errors import UsageError
from . import metrics
from .tolerance import ATOL, RTOL, Rule

MAX_ROWS = 10_000
_KEY_WIDTH = 128  # wider rows, such as masks, follow the order that the narrow ones settle
_BOX_FIELDS = range(4, 8)  # a box, with or without its score, class and image
_UNLIKE = 10  # fields whose sizes differ by this factor, as pixels and scores do, cannot be rows

Declared = Sequence[tuple[str, int]]


@dataclass(frozen=True)
class _RowGroup:
    """Outputs whose rows move together, so that a box cannot take another's score."""

    axes: Mapping[int, int]  # the axis of the rows, by output
    batched: bool  # each item of the first axis has an order of its own


def align(
    names: Sequence[str], expected: Sequence[np.ndarray], actual: Sequence[np.ndarray], rule: Rule
) -> list[np.ndarray]:
    """`actual` with its rows in the order of `expected`, where the rule lets rows come in any order."""
    aligned = list(actual)
    if not rule.unordered or len(expected) != len(actual):
        return aligned
    for group in _row_groups(names, expected, rule.row_axes)[0]:
        if any(expected[index].shape != actual[index].shape for index in group.axes):
            continue
        expected_rows, actual_rows = (
            [_by_row(side[i], axis, group.batched) for i, axis in group.axes.items()] for side in (expected, actual)
        )
        if not 1 < expected_rows[0].shape[1] <= MAX_ROWS:
            continue
        actual_rows = [array.copy() for array in actual_rows]
        for item in range(len(expected_rows[0])):
            order = _match([array[item] for array in expected_rows], [array[item] for array in actual_rows], rule)
            for array in actual_rows:
                array[item] = array[item][order]
        for array, (index, axis) in zip(actual_rows, group.axes.items(), strict=True):
            aligned[index] = np.moveaxis(array, 1, axis) if group.batched else np.moveaxis(array[0], 0, axis)
    return aligned


def in_doubt(names: Sequence[str], expected: Sequence[np.ndarray], rule: Rule) -> list[str]:
    """The outputs that stay in order because their rows could lie along more than one axis."""
    return [names[index] for index in _row_groups(names, expected, rule.row_axes)[1]] if rule.unordered else []


def _by_row(array: np.ndarray, axis: int, batched: bool) -> np.ndarray:
    """With the batch first and the rows second."""
    return np.moveaxis(array, axis, 1) if batched else np.moveaxis(array, axis, 0)[None]


def _row_groups(
    names: Sequence[str], arrays: Sequence[np.ndarray], declared: Declared
) -> tuple[list[_RowGroup], list[int]]:
    """The groups, and the outputs in doubt. Only the members of one dict or tuple can share a group."""
    families: dict[tuple[str, int], dict[int, np.ndarray]] = defaultdict(dict)
    stated = {i: _declared_axis(name, arrays[i], dict(declared)) for i, name in enumerate(names)}
    for index, name in enumerate(names):
        if arrays[index].ndim and (stated[index] is not None or not declared):
            families[name.rpartition(".")[0], 0 if declared else len(arrays[index])][index] = arrays[index]
    groups: list[_RowGroup] = []
    doubtful: list[int] = []
    for family in families.values():
        axes = {index: stated[index] or 0 for index in family} if declared else _infer(family)
        if axes is None:
            doubtful += family
            continue
        for count in {family[index].shape[axis] for index, axis in axes.items()}:
            members = {index: axis for index, axis in axes.items() if family[index].shape[axis] == count}
            one_batch = all(members.values()) and len({len(family[index]) for index in members}) == 1
            groups.append(_RowGroup(members, one_batch and any(array.ndim > 2 for array in family.values())))
    return groups, doubtful


def _declared_axis(name: str, array: np.ndarray, declared: Mapping[str, int]) -> int | None:
    axis = declared.get(name, declared.get(""))
    if axis is not None and -array.ndim <= axis < array.ndim:
        return axis % array.ndim
    if name in declared:
        raise UsageError(f"row_axis gives axis {axis} for {name}, which has shape {array.shape}")
    return None


def _infer(family: Mapping[int, np.ndarray]) -> dict[int, int] | None:
    """The axis of the rows of outputs that are equally long. Those left out, such as counts, have no rows."""
    flat = [array for array in family.values() if array.ndim == 1]
    wide = {index: array for index, array in family.items() if array.ndim > 1}
    if all(array.ndim <= 2 for array in family.values()):
        if flat or len({array.shape for array in wide.values()}) > 1:
            return dict.fromkeys(family, 0)
        axis = _lone_axis(next(iter(wide.values())), 0)
        return None if axis is None else dict.fromkeys(family, axis)
    shapes = {array.shape for array in wide.values()}
    # Beside a batch, a flat output is a count for each image. A flat float is a score for each row.
    if any(map(metrics.is_float, flat)) or (flat and len({shape[1] for shape in shapes}) > 1):
        return dict.fromkeys(family, 0)
    if len(shapes) > 1:
        shared = [axis for axis in (1, -1) if len({shape[axis] for shape in shapes}) == 1]
        if len(shared) == 2:  # as many rows as fields, so the tables decide, and the columns beside them follow
            lone = {_lone_axis(array, 1) if array.ndim == 3 else None for array in wide.values() if array.ndim > 2}
            shared = [1] if lone == {1} else [-1] if lone == {2} else []
        if len(shared) == 1:
            return {index: shared[0] % array.ndim for index, array in wide.items()}
    elif flat and len(flat[0]) > 1:
        return None
    axes = {index: _lone_axis(array, 1) if array.ndim == 3 else None for index, array in wide.items()}
    known = {index: axis for index, axis in axes.items() if axis is not None}
    counts = {wide[index].shape[axis] for index, axis in known.items()}
    # An output in doubt that may belong to the same rows would not move with them.
    if not known or any(counts & set(wide[index].shape) for index in axes.keys() - known.keys()):
        return None
    return known


def _lone_axis(array: np.ndarray, first: int) -> int | None:
    """Which of the axes `first` and `first + 1` holds rows rather than fields."""
    rows, fields = array.shape[first:]
    unlike = [_slices_are_unlike(array, axis) for axis in (first, first + 1)]
    if unlike[0] != unlike[1]:
        return first + 1 if unlike[0] and fields > rows else None if unlike[0] else first
    return first if rows >= fields or rows == 1 or fields in _BOX_FIELDS else None


def _slices_are_unlike(array: np.ndarray, axis: int) -> bool:
    if not array.size:
        return False
    size = np.abs(np.nan_to_num(metrics.wide(array), nan=0, posinf=0, neginf=0))
    peaks = np.moveaxis(size, axis, 0).reshape(array.shape[axis], -1).max(axis=1)
    peaks = np.sort(peaks[peaks > 1e-30])  # rows of zeros are padding
    return bool((peaks[1:] >= _UNLIKE * peaks[:-1]).any())


def _match(expected: Sequence[np.ndarray], actual: Sequence[np.ndarray], rule: Rule) -> np.ndarray:
    """For each expected row an actual one, used once, such that the whole is closest."""
    from scipy.optimize import linear_sum_assignment
    from scipy.spatial.distance import cdist

    count = len(expected[0])
    pairs = list(zip(expected, actual, strict=True))
    columns: tuple[list[np.ndarray], list[np.ndarray]] = ([], [])
    for pair in [pair for pair in pairs if pair[0].size <= count * _KEY_WIDTH] or pairs:
        unit = np.asarray(ATOL)
        if metrics.is_float(pair[0]):
            unit = np.maximum(max(RTOL, rule.rtol or 0) * metrics.scale_of(pair[0]), rule.atol or 0)
        for side, array in zip(columns, pair, strict=True):
            values = np.ascontiguousarray(metrics.wide(array) / unit).view(np.float64).reshape(count, -1)
            side.append(np.nan_to_num(values, nan=2e30, posinf=1e30, neginf=-1e30))
    expected_keys, actual_keys = (np.hstack(side) for side in columns)  # in tolerances, roughly
    if not expected_keys.size or np.abs(expected_keys - actual_keys).max() <= 0.1:
        return np.arange(count)
    # Convex within the tolerance, so that near twins both find a partner. Concave far beyond it, so that one wrong
    # row does not drag the right ones out of their places.
    cost = cdist(expected_keys, actual_keys, "chebyshev")
    np.log1p(np.square(np.minimum(cost, 1e30, out=cost) / 10, out=cost), out=cost)
    return np.asarray(linear_sum_assignment(cost)[1])
