"""A dispatch mode that puts the equal keys of a sort or a top-k in another order, which PyTorch leaves free."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from . import operators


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


def last_first(ranks: Ranks) -> torch.Tensor:
    return (ranks.tie_size - 1 - ranks.place_in_tie) / ranks.tie_size.double()


def at_random(seed: int) -> Order:
    generator = torch.Generator().manual_seed(seed)
    return lambda ranks: torch.rand(ranks.indices.shape, generator=generator, dtype=torch.float64)


def has_free_ties(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether a call sorts, and promises nothing about the order of equal keys."""
    if operators.name_of(func) not in ("sort", "topk") or func._schema.is_mutable or kwargs.get("stable"):
        return False
    return bool(args[0].ndim and args[0].numel())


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


class TieSurvey(TorchDispatchMode):
    """Watches a call as PyTorch makes it, and finds the sorts whose indices the model returns."""

    def __init__(self) -> None:
        super().__init__()
        self.largest_tie = 1  # among the keys that a call returns
        self.leaves_order_free = False
        self._calls: list[tuple[int, torch.Tensor]] = []  # each one's axis and indices

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if has_free_ties(func, args, kwargs):
            given = operators.arguments_of(func, args, kwargs)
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
            for wanted, found in zip(expected, actual, strict=True):
                if wanted.dtype.kind not in "iuf" or wanted.shape != found.shape or not wanted.size or not per_place:
                    continue
                first = indices.narrow(axis, 0, min(wanted.size // per_place, indices.shape[axis]))
                if np.array_equal(first.flatten().numpy(), wanted.ravel()):
                    own = torch.from_numpy(np.nan_to_num(found).astype(np.int64))
                    chosen[number] = own.reshape(first.shape).movedim(axis, -1)
        return chosen


class TieOrder(TorchDispatchMode):
    """Breaks ties as the file did, where its indices are known, and otherwise by `order`."""

    def __init__(self, order: Order, chosen_by_file: Mapping[int, torch.Tensor]) -> None:
        super().__init__()
        self._order = order
        self._chosen = chosen_by_file
        self._calls = itertools.count()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not has_free_ties(func, args, kwargs):
            return func(*args, **kwargs)
        given = operators.arguments_of(func, args, kwargs)
        indices = self.indices(given)
        return args[0].gather(given["dim"], indices), indices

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
