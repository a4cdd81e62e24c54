"""The ways in which a file may hold a tensor of PyTorch's: with its axes in another order, merged or split."""

import functools
import itertools
import math
import operator
from dataclasses import dataclass

import numpy as np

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
