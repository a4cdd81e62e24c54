"""Handlers that decide ties the other way: the equal keys of a sort, and near-ties wherever a result jumps."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ...core.recording import Marks, Operation
from .operators import COMPARING, ORDERING, POOLING, ROUNDING, SOFTMAXES, kind_of, some_values

_NEAR = 1e-5  # relative to an operand's size: as far as rounding in a converted model moves it
_SATURATING = 1e5  # from such a score on, rounding can move all the weight to another, as in an argmax


@dataclass(frozen=True)
class Ranks:
    """One call's keys in sorted order, along the last axis of each tensor."""

    indices: torch.Tensor
    place_in_tie: torch.Tensor  # from 0
    tie_size: torch.Tensor


Order = Callable[[Ranks], torch.Tensor]  # a number in [0, 1) for each key. Of equal keys, the lowest comes first


def rotated(steps: int) -> Order:
    """Return the order by index, moved on by some steps. Over all the steps, each key of a tie takes each place."""
    return lambda ranks: (ranks.place_in_tie - steps) % ranks.tie_size / ranks.tie_size.double()


def at_random(seed: int) -> Order:
    generator = torch.Generator().manual_seed(seed)
    return lambda ranks: torch.rand(ranks.indices.shape, generator=generator, dtype=torch.float64)


def _has_free_ties(operation: Operation) -> bool:
    """Whether it sorts, and promises nothing about the order of equal keys."""
    if operation.name not in ("sort", "topk") or operation.is_in_place or operation.kwargs.get("stable"):
        return False
    return bool(operation.args[0].ndim and operation.args[0].numel())


def _sorted(given: Mapping[str, Any]) -> tuple[Ranks, torch.Tensor]:
    """Return the ranks of a call's keys, and for each key the number of its tie."""
    descending = given.get("largest", given.get("descending"))
    keys, indices = given["self"].movedim(given["dim"], -1).sort(descending=bool(descending), stable=True)
    starts = torch.ones_like(indices, dtype=torch.bool)
    starts[..., 1:] = keys[..., 1:] != keys[..., :-1]
    tie = starts.cumsum(-1) - 1
    places = torch.arange(keys.shape[-1]).expand_as(tie)
    sizes = torch.zeros_like(tie).scatter_add(-1, tie, torch.ones_like(tie))
    return Ranks(indices, places - (places * starts).cummax(-1).values, sizes.gather(-1, tie)), tie


class Sorts:
    """Watches a call as PyTorch makes it, and finds the sorts whose indices the model returns."""

    def __init__(self) -> None:
        self.largest_tie = 1  # among the keys that a call returns
        self.leaves_order_free = False
        self._calls: list[tuple[int, torch.Tensor]] = []  # each one's axis and indices

    def __call__(self, operation: Operation) -> Any:
        result = operation.run()
        if _has_free_ties(operation):
            given = operation.arguments
            self._calls.append((given["dim"], result[1].clone()))
            sizes = _sorted(given)[0].tie_size[..., : given.get("k")]
            self.largest_tie = max(self.largest_tie, int(sizes.max()) if sizes.numel() else 1)
            self.leaves_order_free |= self.largest_tie > 1 or not given.get("sorted", True)
        return result

    def chosen_by_file(self, expected: Sequence[np.ndarray], actual: Sequence[np.ndarray]) -> dict[int, torch.Tensor]:
        """Return the file's indices, by the number of the call, where an output is a call's first indices."""
        chosen = {}
        for number, (axis, indices) in enumerate(self._calls):
            per_place = indices.numel() // max(indices.shape[axis], 1)
            for output, file_output in zip(expected, actual, strict=True):
                if (
                    output.dtype.kind not in "iuf"
                    or output.shape != file_output.shape
                    or not output.size
                    or not per_place
                ):
                    continue
                first = indices.narrow(axis, 0, min(output.size // per_place, indices.shape[axis]))
                if np.array_equal(first.flatten().numpy(), output.ravel()):
                    file_indices = torch.from_numpy(np.nan_to_num(file_output).astype(np.int64))
                    chosen[number] = file_indices.reshape(first.shape).movedim(axis, -1)
        return chosen


class TieOrder:
    """Breaks ties as the file did, where its indices are known, and otherwise by `order`."""

    def __init__(self, order: Order, chosen_by_file: Mapping[int, torch.Tensor]) -> None:
        self._order = order
        self._chosen = chosen_by_file
        self._calls = itertools.count()

    def __call__(self, operation: Operation) -> Any:
        if not _has_free_ties(operation):
            return operation.run()
        given = operation.arguments
        indices = self.indices(given)
        return given["self"].gather(given["dim"], indices), indices

    def indices(self, given: Mapping[str, Any]) -> torch.Tensor:
        """Return valid indices for the next call, which has these arguments."""
        ranks, tie = _sorted(given)
        priority = self._order(ranks) + self._places_in_file(ranks.indices)
        by_priority = priority.argsort(stable=True)
        order = by_priority.gather(-1, tie.gather(-1, by_priority).argsort(stable=True))[..., : given.get("k")]
        if not given.get("sorted", True):  # such a top-k promises no order at all
            order = order.gather(-1, priority.gather(-1, order).argsort(stable=True))
        return ranks.indices.gather(-1, order).movedim(-1, given["dim"]).contiguous()

    def _places_in_file(self, indices: torch.Tensor) -> torch.Tensor:
        """Return where the file has each index. Those that it does not have come last."""
        length = indices.shape[-1]
        places = torch.full_like(indices, length)
        chosen = self._chosen.get(next(self._calls))
        if chosen is not None and chosen.shape[:-1] == indices.shape[:-1] and chosen.shape[-1] <= length:
            places.scatter_(-1, chosen.clamp(0, length - 1), torch.arange(chosen.shape[-1]).expand_as(chosen))
        return places.gather(-1, indices)


@dataclass
class OperatorUse:
    """Watches a call, for what decides which other reruns are worth making."""

    names: set[str] = field(default_factory=set)
    saturates: bool = False  # some softmax is a step
    reads_pool_indices: bool = False  # every max pool computes them, and few models read them
    _pool_indices: Marks[bool] = field(default_factory=Marks)

    def __call__(self, operation: Operation) -> Any:
        name = kind_of(operation)
        self.names.add(name)
        self.saturates |= name in SOFTMAXES and bool((operation.args[0] > _SATURATING).any())
        if self._pool_indices and not operation.func.is_view and self._pool_indices.of(operation.operands):
            self.reads_pool_indices = True
        result = operation.run()
        if name in POOLING:
            self._pool_indices.put(result[1], [True])
        return result

    def has_near_ties(self, pool_indices: bool) -> bool:
        steps = {*ROUNDING, *COMPARING, *ORDERING, "nms", *(POOLING if pool_indices else ())}
        return self.saturates or not steps.isdisjoint(self.names)


class NearTies:
    """Draw 0 decides every near-tie upwards and draw 1 downwards. Later ones toss a coin for each.

    It runs in float64. There, a value that float32 holds exactly came from an input or from exact arithmetic, so no
    runtime has an excuse for it: a half that must round to even, a zero from a ReLU, or the first of two equal maxima.
    """

    def __init__(
        self, draw: int, use: OperatorUse, resolution: float, ties: TieOrder, pool_indices: bool, break_ties: bool
    ) -> None:
        """`use` has watched the same call in the model's own `resolution`, and `ties` orders the equal keys of sorts.

        `break_ties` lets an argmax pick any of its equal maxima, as it may where a probe has made them equal.
        """
        self._draw = draw
        self._ties = ties
        self._pool_indices = pool_indices
        self._break_ties = break_ties
        self._saturates = use.saturates
        self._near = max(_NEAR, 2 * resolution)
        self._generator = torch.Generator().manual_seed(draw // 2)  # a pair of draws has opposite noise

    def __call__(self, operation: Operation) -> Any:
        name = kind_of(operation)
        operand, *rest = operation.args or (None,)
        if not (isinstance(operand, torch.Tensor) and operand.numel()):
            return operation.run()
        if name in SOFTMAXES and self._saturates:  # also the milder ones, whose errors the saturated one magnifies
            return operation.run((operand * (1 + self._near * self._noise(operand) * _inexact(operand)), *rest))
        if name in ROUNDING and operand.is_floating_point():
            moved = operand + self._reach(operand) * self._directions(operand) * _inexact(operand)
            return operation.run((operand.copy_(moved) if operation.is_in_place else moved, *rest))
        if name in COMPARING and not (operation.is_in_place or operand.is_complex()):
            return self._compare(operation.run(), operand.double(), torch.as_tensor(rest[0], dtype=torch.float64))
        if name == "nms":
            return operation.run((operand, self._jittered(operation.args[1], keep_ties=False), *rest[1:]))
        if name in ORDERING or (name in POOLING and self._pool_indices):
            return self._rank(operation)
        return operation.run()

    def _reach(self, tensor: torch.Tensor) -> torch.Tensor:
        size = tensor.abs().nan_to_num(0, 0, 0)
        some = some_values(size)
        some = some[(some > 0) & (some < 1e8)]  # neither padding nor a mask
        return self._near * (size + (some.median() if some.numel() else 1e-30))

    def _directions(self, like: torch.Tensor) -> torch.Tensor:
        noise = self._noise(like).sign() if self._draw > 1 else torch.ones(())
        return -noise if self._draw == 1 else noise

    def _noise(self, like: torch.Tensor) -> torch.Tensor:
        noise = 2 * torch.rand(like.shape, generator=self._generator, dtype=torch.float64) - 1
        return -noise if self._draw % 2 else noise

    def _compare(self, result: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        if not result.numel():
            return result
        near = ((left - right).abs() <= self._reach(left)) & (left != right)
        # A threshold such as 0.3 is inexact too, but is the same number wherever it is compared.
        near &= _inexact(left) | _inexact(right) if right.ndim else _inexact(left)
        return torch.where(near, self._directions(result) > 0, result)

    def _jittered(self, tensor: torch.Tensor, keep_ties: bool) -> torch.Tensor:
        if not tensor.is_floating_point():
            return tensor if keep_ties else tensor.double() + 0.25 * self._noise(tensor)
        if not keep_ties:
            return tensor + self._reach(tensor) * self._noise(tensor)
        reach = self._reach(tensor)
        by_value = torch.sin(tensor / reach * (1e4 + 1e3 * (self._draw // 2))).nan_to_num(0)
        return tensor + reach * (-by_value if self._draw % 2 else by_value) * _inexact(tensor)

    def _rank(self, operation: Operation) -> Any:
        """The indices come from jittered values, and the values from the true ones."""
        keys, *rest = operation.args
        if _has_free_ties(operation):
            given = {**operation.arguments, "self": self._jittered(keys, keep_ties=True)}
            indices = self._ties.indices(given)
            return keys.gather(given["dim"], indices), indices
        # PyTorch promises the first of equal maxima, and the order of a stable sort.
        keep_ties = operation.name != "kthvalue" and not (self._break_ties and keys.is_floating_point())
        jittered = operation.run((self._jittered(keys, keep_ties), *rest))
        return (operation.run()[0], jittered[1]) if isinstance(jittered, tuple) else jittered


def _inexact(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor != tensor.float()) & tensor.isfinite() & (tensor.abs() < 1e38)
