"""Finds the values that a model treats specially in its inputs, such as a separator's id, which no random draw hits."""

import math
from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..model.flat import Tensors
from ..model.rounding.operators import name_of

_MOST = 8  # for one input
# What to add to the other operand of a comparison, so that an integer on its far side is tried too.
_OFFSETS = {"eq": (0,), "ne": (0,), "isin": (0,), "gt": (1, 0), "le": (1, 0), "lt": (-1, 0), "ge": (-1, 0)}


class Why(StrEnum):
    """Why a value is special, in words that follow it."""

    LOOKED_FOR = "which the model looks for"
    LAST_ROW = "the last row of its table"


Special = dict[float, Why]


def _rows_of_zeros(table: torch.Tensor) -> list[int]:
    """Return the first few, such as an embedding's row for padding, from which a model may tell what to mask."""
    return (table.reshape(len(table), -1) == 0).all(1).nonzero().flatten()[:2].tolist() if table.numel() else []


def _singled_out(name: str, args: Sequence[Any]) -> Iterator[tuple[torch.Tensor, float, Why]]:
    """The operand of one call, with each value of it that the operator treats specially, and why."""
    if name == "embedding":
        yield args[1], len(args[0]) - 1, Why.LAST_ROW
        yield from ((args[1], row, Why.LOOKED_FOR) for row in _rows_of_zeros(args[0]))
    elif name == "index" and len(args[1]) == 1 and args[1][0] is not None:
        yield from ((args[1][0], row, Why.LOOKED_FOR) for row in _rows_of_zeros(args[0]))
    elif name in ("isnan", "nan_to_num") or (name in ("eq", "ne") and args[0] is args[1]):
        yield args[0], math.nan, Why.LOOKED_FOR
    elif name in _OFFSETS and isinstance(args[0], torch.Tensor):
        other = torch.as_tensor(args[1])
        # A float's thresholds are boundaries, so only equality needs a probe here.
        threshold = args[0].is_floating_point() and _OFFSETS[name] != (0,)
        if other.numel() <= _MOST and not (threshold or other.is_complex()):
            for offset in _OFFSETS[name]:
                yield from ((args[0], value + offset, Why.LOOKED_FOR) for value in other.flatten().tolist())


def _comes_from(operand: torch.Tensor, tensor: torch.Tensor, value: float) -> bool:
    """Whether `operand` looks like the input `tensor` or a part of it, and that input can hold `value`."""
    if any(t.dtype is torch.bool or t.is_complex() for t in (operand, tensor)):
        return False
    if not tensor.is_floating_point():
        limits = torch.iinfo(tensor.dtype)
        if not (limits.min <= value <= limits.max and value == int(value)):
            return False
    if math.isnan(value) and operand.shape == tensor.shape:  # NaN outlasts any arithmetic, such as standardising
        return True
    return 0 < operand.numel() <= tensor.numel() and bool(torch.isin(operand.double(), tensor.double()).all())


class SpecialValues(TorchDispatchMode):
    """Watches a call. For each of its inputs, `found` then has the values that the model singles out."""

    def __init__(self, sample: Tensors) -> None:
        super().__init__()
        self._sample = sample
        self.found: list[Special] = [{} for _ in sample]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for operand, value, why in _singled_out(name_of(func), args):
            for tensor, found in zip(self._sample, self.found, strict=True):
                if len(found) < _MOST and value not in found and _comes_from(operand, tensor, value):
                    found[value] = why
        return func(*args, **(kwargs or {}))
