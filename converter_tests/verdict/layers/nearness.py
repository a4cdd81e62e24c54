"""The ways in which a file may hold one of PyTorch's tensors, and how near its values are to PyTorch's."""

import functools
import itertools
import math
import operator
from dataclasses import dataclass

import numpy as np

from ...compare import metrics
from ...core.trace import Grid

Shape = tuple[int, ...]
_MOST_AXES = 6  # that are tried in every order


@dataclass(frozen=True)
class Arrangement:
    """A file's tensor is read in `shape`, and its axes are put in `order`. Its values then run as PyTorch's do."""

    shape: Shape
    order: Shape

    def apply(self, held: np.ndarray, shape: Shape) -> np.ndarray:
        return held.reshape(self.shape).transpose(self.order).reshape(shape)

    def pick(self, held: np.ndarray, places: np.ndarray) -> np.ndarray:
        """Return the values at these places of PyTorch's flattened tensor."""
        return pick(held.reshape(self.shape).transpose(self.order), places)


def pick(array: np.ndarray, places: np.ndarray) -> np.ndarray:
    return np.asarray(array.flat[places])


@functools.cache
def arrangements(held: Shape, wanted: Shape) -> tuple[Arrangement, ...]:
    """Return each way to read a file's tensor of shape `held` as one of shape `wanted`. The plainest come first."""
    held, wanted = (tuple(size for size in shape if size != 1) or (1,) for shape in (held, wanted))
    if math.prod(held) != math.prod(wanted):
        return ()
    found = []
    for order in _orders(len(held)):
        if _regroups(tuple(held[axis] for axis in order), wanted):
            found.append(Arrangement(held, order))
    for order in _orders(len(wanted)):
        shape = tuple(wanted[order.index(axis)] for axis in range(len(wanted)))
        if _regroups(shape, held):
            found.append(Arrangement(shape, order))
    found.sort(key=lambda one: tuple(one.shape[axis] for axis in one.order) != wanted)
    return tuple(dict.fromkeys([*found, Arrangement(held, tuple(range(len(held))))]))


def _orders(rank: int) -> list[Shape]:
    return list(itertools.permutations(range(rank))) if rank <= _MOST_AXES else []


def _regroups(one: Shape, other: Shape) -> bool:
    """Whether one of the shapes only merges neighbouring axes of the other."""
    first, second = (set(itertools.accumulate(shape, operator.mul)) for shape in (one, other))
    return first <= second or second <= first


# How near one layer's result in a file is to PyTorch's.

_OF_THE_MEAN = 1e-4  # of a tensor's power counts as signal even if it does not vary, since rounding goes with it
_MASKED = 10.0  # under the highest value of its row, a value counts for nothing in a softmax
_SLICE = 16  # values. Smaller slices are too noisy to be judged by themselves
_SLICE_MARGIN = 12.0  # dB, by which the worst slice may lie under the whole


def signal_power(values: np.ndarray) -> float:
    """Return the power of what varies. A handful of values cannot show what that is, so there it is the whole."""
    mean_square = float(np.square(values, dtype=float).mean())
    if values.size < _SLICE // 4:
        return mean_square
    return max(mean_square - (1 - _OF_THE_MEAN) * float(values.mean(dtype=float)) ** 2, 0.0)


def without_masks(values: np.ndarray) -> np.ndarray:
    """Return the values with zeros in place of infinities and of masks such as -1e9."""
    values = values if values.dtype == np.float32 else values.astype(float)
    return np.where(metrics.countable(np.abs(values)), values, 0)


def is_broken(values: np.ndarray) -> np.ndarray:
    """Return where there is a NaN or an overflow. Minus infinity may be a mask."""
    return np.asarray(~(values < np.inf))


def snr(expected: np.ndarray, actual: np.ndarray, grid: Grid | None = None) -> float:
    expected, error = _errors(expected, actual, grid)
    return metrics.decibels(signal_power(expected), float(np.square(error, dtype=float).mean()))


def arithmetic_snr(expected: np.ndarray, actual: np.ndarray, grid: Grid | None) -> float:
    """Return the SNR without what rounding to the grid explains. One channel or row that is far off lowers it too."""
    expected, error = _errors(expected, actual, grid)
    power = signal_power(expected)
    squares = np.square(error, dtype=float)
    found = metrics.decibels(power, float(squares.mean()))
    for axis, length in enumerate(expected.shape):
        if length > _SLICE and expected.size >= _SLICE * length:
            others = tuple(other for other in range(expected.ndim) if other != axis)
            signals = np.maximum(np.square(expected).mean(axis=others), max(power, 1e-30))
            found = min(
                found, metrics.decibels(1.0, float((squares.mean(axis=others) / signals).max())) + _SLICE_MARGIN
            )
    return found


def _errors(expected: np.ndarray, actual: np.ndarray, grid: Grid | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Return PyTorch's values, with zeros for masks, and the size of each one's error."""
    expected = expected.astype(np.float32, copy=False)
    actual = np.nan_to_num(actual.astype(np.float32), nan=1e18).clip(-1e18, 1e18)
    usable = metrics.countable(np.abs(expected))
    leaks: np.ndarray | float = 0.0
    if expected.ndim and not usable.all():  # a file may have any other mask that does the same work
        highest = expected.max(axis=-1, keepdims=True, where=usable, initial=-np.inf)
        ceiling = np.maximum(highest - _MASKED, grid.low if grid else -1e18)
        leaks = np.where((expected < 0) & np.isfinite(highest), np.maximum(actual - ceiling, 0), 0)
    expected = np.where(usable, expected.clip(grid.low, grid.high) if grid else expected, 0)
    error = np.where(usable, np.abs(actual - expected), leaks)
    return expected, np.maximum(error - grid.step, 0) if grid else error
