"""Tensors of a fixed size that stand for tensors whose length along one axis depends on the data.

Such a tensor keeps all the rows that it could have, and a mask of the live ones. A filter only changes the mask, so it
costs nothing and loses nothing. The other rows may hold anything, NaN included.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

_IS_EVERY_PLACE = "is_every_place"
_LOWEST = torch.finfo(torch.float32).min


class Unsupported(Exception):
    """An operator has no form of a fixed size here. The text says why."""


def every_place(length: int) -> Tensor:
    """Return 0, 1, 2 and so on, in a form that `take` knows and need not compute with."""
    places = torch.arange(length)
    setattr(places, _IS_EVERY_PLACE, True)
    return places


def is_every_place(tensor: Tensor) -> bool:
    return hasattr(tensor, _IS_EVERY_PLACE)


def take(values: Tensor, axis: int, places: Tensor) -> Tensor:
    """Like `index_select`, for places that are known to be in range."""
    if is_every_place(places):
        return values if len(places) == values.shape[axis] else values.narrow(axis, 0, len(places))
    if is_every_place(values):
        return places
    if not values.is_floating_point():
        return values.index_select(axis, places)
    # Converters surround `index_select` with ten operators that check its range.
    moved = values.movedim(axis, 0) if axis else values
    if moved.ndim == 2:
        taken = F.embedding(places, moved)
    else:
        taken = F.embedding(places, moved.reshape(len(moved), -1)).reshape(len(places), *moved.shape[1:])
    return taken.movedim(0, axis) if axis else taken


def number(value: float) -> Tensor:
    return torch.full((1,), value, dtype=torch.float32)


class Rows:
    """Which of the rows along an axis are live. Tensors with the same `Rows` can be combined as they are.

    Counts are floats of shape (1,), which every runtime can add, and which are exact up to 16 million.
    """

    def __init__(self, capacity: int, live: Tensor | None = None, count: Tensor | None = None) -> None:
        """Give the mask, or else the count, if the live rows are the first ones."""
        if capacity > 2**24:
            raise Unsupported(f"it could have {capacity} rows, and the limit is {2**24}")
        self.capacity = capacity
        self.are_first = live is None
        self._live = live
        self._count = count
        self._orders: dict[int, Tensor] = {}
        self._firsts: dict[int, Rows] = {}

    @property
    def live(self) -> Tensor:
        if self._live is None:
            self._live = torch.arange(self.capacity, dtype=torch.float32) < self.count
        return self._live

    @property
    def count(self) -> Tensor:
        if self._count is None:
            self._count = self.live.float().sum(0, keepdim=True)
        return self._count

    @functools.cached_property
    def positions(self) -> Tensor:
        """The index that each live row has in PyTorch."""
        if self.are_first:
            return every_place(self.capacity)
        return (self.live.float().cumsum(0) - 1).clamp(min=0).long()

    def order(self, length: int) -> Tensor:
        """Return the places of the first live rows."""
        if self.are_first:
            return every_place(length)
        if length not in self._orders:
            keys = self.live.float() * self.capacity - torch.arange(self.capacity, dtype=torch.float32)
            self._orders[length] = keys.topk(length).indices
        return self._orders[length]

    def first(self, length: int) -> Rows:
        """Return the rows that the first live ones have, once they are moved to the front."""
        if self.are_first and length >= self.capacity:
            return self
        if length not in self._firsts:
            self._firsts[length] = Rows(length, count=self.count.clamp(max=length))
        return self._firsts[length]


@dataclass(frozen=True)
class VaryingSize:
    """A Python number that depends on the data, such as a length."""

    value: Tensor  # of shape (1,)
    most: int | None = None
    rows: Rows | None = None  # those that it counts


@dataclass(frozen=True)
class Padded:
    values: Tensor
    axis: int
    rows: Rows
    # For indices of other rows: those rows, and the places where they lie. It saves translating there and back.
    into: tuple[Rows, Tensor] | None = None

    @staticmethod
    def whole(values: Tensor | Padded, axis: int) -> Padded:
        """Return a tensor as one with rows along that axis, which are all live if it is a plain one."""
        if isinstance(values, Tensor):
            return Padded(values, axis % values.ndim, Rows(values.shape[axis], count=number(values.shape[axis])))
        if values.axis != axis % values.values.ndim:
            raise Unsupported("the sizes of two axes depend on the data")
        return values

    @staticmethod
    def indices(places: Tensor, axis: int, rows: Rows, into: Rows) -> Padded:
        """Return the indices that PyTorch has for the rows of `into` at these places."""
        return Padded(positions_at(places, into), axis, rows, (into, places))

    @property
    def live(self) -> Tensor:
        """The mask, in a shape that broadcasts against the values."""
        shape = [-1 if axis == self.axis else 1 for axis in range(self.values.ndim)]
        return self.rows.live if len(shape) == 1 else self.rows.live.reshape(shape)

    def filled(self, value: float) -> Tensor:
        """Return the values, with this one in the rows that are not live."""
        if self.values.dtype is torch.bool:
            return self.values | ~self.live if value else self.values & self.live
        return torch.where(self.live, self.values, torch.full((1,) * self.values.ndim, value, dtype=self.values.dtype))

    def moved(self, move: Callable[[Tensor], Tensor], rows: Rows) -> Padded:
        into = self.into and (self.into[0], move(self.into[1]))
        return replace(self, values=move(self.values), rows=rows, into=into)

    def first(self, length: int | None = None) -> Padded:
        """Return the live rows, or the first so many, at the front."""
        length = self.rows.capacity if length is None else min(length, self.rows.capacity)
        return self.moved(lambda values: take(values, self.axis, self.rows.order(length)), self.rows.first(length))

    def in_rows(self, rows: Rows) -> Tensor:
        """Return the values as they lie in other rows, of which as many are live."""
        if rows is self.rows:
            return self.values
        values = lengthened(self.first(rows.capacity).values, self.axis, rows.capacity)
        return take(values, self.axis, rows.positions)

    def best(self, length: int, largest: bool = True) -> Tensor:
        """Return the places of the largest or smallest values along the axis, in order, with the live ones first."""
        keys = self.values if self.values.is_floating_point() else self.values.float()
        keys = (keys if largest else -keys).clamp(min=_LOWEST / 2)
        return replace(self, values=keys).filled(_LOWEST).topk(length, self.axis).indices


MaybePadded = Tensor | Padded


def values_of(tensor: MaybePadded) -> Tensor:
    return tensor.values if isinstance(tensor, Padded) else tensor


def positions_at(places: Tensor, rows: Rows) -> Tensor:
    return places if rows.are_first else _looked_up(rows.positions, places)


def places_of(indices: Tensor | Padded, rows: Rows) -> Tensor:
    """Return where the rows with these indices lie. Every place is in range, also for an index that is not live."""
    if isinstance(indices, Padded) and indices.into:
        into, places = indices.into
        if into is rows or (into.are_first and rows.are_first and into.capacity <= rows.capacity):
            return places
    positions = (indices.filled(0) if isinstance(indices, Padded) else indices).float()
    positions = positions + (positions < 0).float() * rows.count
    places = positions.clamp(0, rows.capacity - 1).long()
    return places if rows.are_first else _looked_up(rows.order(rows.capacity), places)


def _looked_up(table: Tensor, places: Tensor) -> Tensor:
    return take(table, 0, places) if places.ndim == 1 else take(table, 0, places.flatten()).reshape(places.shape)


def lengthened(values: Tensor, axis: int, length: int) -> Tensor:
    """Return the values with zeros added along the axis, up to that length."""
    shape = list(values.shape)
    shape[axis] = length - shape[axis]
    return torch.cat([values, torch.zeros(shape, dtype=values.dtype)], axis) if shape[axis] else values


def aligned(tensors: Sequence[Padded]) -> list[Padded]:
    """Return tensors that are equally long in PyTorch, with the same `Rows`."""
    if all(tensor.rows is tensors[0].rows for tensor in tensors):
        return list(tensors)
    length = min(tensor.rows.capacity for tensor in tensors)
    rows = tensors[0].rows.first(length)
    return [replace(tensor.first(length), rows=rows) for tensor in tensors]
