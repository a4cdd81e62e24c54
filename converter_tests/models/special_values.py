"""Finds the integers that a model looks for in its inputs, such as a separator's id, which no random draw would hit."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..rounding.steps import name_of
from .flat import Flat, Tensors
from .generate import is_float

_MOST = 8  # for one input
# What to add to the other operand of a comparison, so that a value on its far side is tried too.
_OFFSETS = {"eq": (0,), "ne": (0,), "isin": (0,), "gt": (1, 0), "le": (1, 0), "lt": (-1, 0), "ge": (-1, 0)}


class _Comparisons(TorchDispatchMode):
    def __init__(self, sample: Tensors) -> None:
        super().__init__()
        self._inputs = {position: tensor.long() for position, tensor in enumerate(sample) if _is_integer(tensor)}
        self.found: dict[int, dict[int, None]] = {position: {} for position in self._inputs}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (offsets := _OFFSETS.get(name_of(func))) and _is_integer(args[0]):
            other = torch.as_tensor(args[1])
            if other.numel() <= _MOST and _is_integer(other):
                values = [value + offset for offset in offsets for value in other.flatten().tolist()]
                for position, tensor in self._inputs.items():
                    # The operand is the input, or some part of it.
                    if args[0].numel() <= tensor.numel() and torch.isin(args[0].long(), tensor).all():
                        self.found[position].update(dict.fromkeys(values))
        return func(*args, **(kwargs or {}))


def _is_integer(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not is_float(value) and value.dtype is not torch.bool


def special_values(flat: Flat, sample: Tensors) -> dict[int, list[int]]:
    """By input, the values that decide a comparison which the model makes on `sample`."""
    comparisons = _Comparisons(sample)
    if comparisons.found:
        with contextlib.suppress(Exception):  # a model that cannot run in a dispatch mode gets the other probes
            flat.evaluate(sample, mode=lambda: comparisons)
    return {position: list(values)[:_MOST] for position, values in comparisons.found.items()}
