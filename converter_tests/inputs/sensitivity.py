"""Finds the values of each input at which a model does something else, and which no random draw hits.

Those are the values that it singles out, such as a separator's id, and those that land on an edge.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

import torch

from ..core.errors import describe
from ..core.recording import Operation, intercept
from ..model.flat import Flat, Tensors
from .edges import EdgeInputs, find_edges
from .exact_slice import ExactSlice

_MOST = 8  # special values for one input
_FILLERS = 3  # values besides the usual ones that are tried as padding
_SLICED_INPUTS = 8  # each slows every operator of one call
# What to add to the other operand of a comparison, so that an integer on its far side is tried too.
_OFFSETS = {"eq": (0,), "ne": (0,), "isin": (0,), "gt": (1, 0), "le": (1, 0), "lt": (-1, 0), "ge": (-1, 0)}


class SpecialReason(StrEnum):
    """Why a value is special, in words that follow it."""

    LOOKED_FOR = "which the model looks for"
    LAST_ROW = "the last row of its table"


Special = dict[float, SpecialReason]


@dataclass(frozen=True)
class Sensitivity:
    """The values of one input at which the model does something else."""

    special: Special = field(default_factory=dict)
    edges: EdgeInputs = field(default_factory=EdgeInputs)
    is_plain: bool = False  # it is known to do nothing else at any, so that only louder input reaches new ground

    def fillers(self, usual: Sequence[int]) -> list[float]:
        """Return the values from which the model may work out a mask: the `usual` ones, and some that it looks for."""
        looked_for = [value for value, why in self.special.items() if why is SpecialReason.LOOKED_FOR]
        return list(dict.fromkeys((*usual, *looked_for, *self.edges.values)))[: len(usual) + _FILLERS]


def find_sensitivities(flat: Flat, inputs: Tensors) -> list[Sensitivity]:
    """Watch one call, for the values of each input at which the model does something else."""
    special: list[Special] = [{} for _ in inputs]

    def note_special_values(operation: Operation) -> Any:
        for operand, value, why in _singled_out(operation.name, operation.args):
            for tensor, values in zip(inputs, special, strict=True):
                if len(values) < _MOST and value not in values and _comes_from(operand, tensor, value):
                    values[value] = why
        return operation.run()

    copies = tuple(tensor.clone() for tensor in inputs)
    slices = [ExactSlice(tensor) for tensor in copies[:_SLICED_INPUTS]]
    try:
        with flat.called(), torch.no_grad(), intercept(note_special_values, *slices):
            flat.nested(*copies)
    except Exception as error:  # such a model still gets the other probes
        print(f"no probes of special values or edges, since the model cannot be watched: {describe(error)}")
        slices = []
    edges = list(map(find_edges, slices, inputs))
    edges += [EdgeInputs()] * (len(inputs) - len(edges))
    return list(map(Sensitivity, special, edges))


def _rows_of_zeros(table: torch.Tensor) -> list[int]:
    """Return the first few, such as an embedding's row for padding, from which a model may tell what to mask."""
    return (table.reshape(len(table), -1) == 0).all(1).nonzero().flatten()[:2].tolist() if table.numel() else []


def _singled_out(name: str, args: Sequence[Any]) -> Iterator[tuple[torch.Tensor, float, SpecialReason]]:
    """The operand of one call, with each value of it that the operator treats specially, and why."""
    if name == "embedding":
        yield args[1], len(args[0]) - 1, SpecialReason.LAST_ROW
        yield from ((args[1], row, SpecialReason.LOOKED_FOR) for row in _rows_of_zeros(args[0]))
    elif name == "index" and len(args[1]) == 1 and args[1][0] is not None:
        yield from ((args[1][0], row, SpecialReason.LOOKED_FOR) for row in _rows_of_zeros(args[0]))
    elif name in ("isnan", "nan_to_num") or (name in ("eq", "ne") and args[0] is args[1]):
        yield args[0], math.nan, SpecialReason.LOOKED_FOR
    elif name in _OFFSETS and isinstance(args[0], torch.Tensor):
        compared_with = torch.as_tensor(args[1])
        # A float's thresholds are boundaries, so only equality needs a probe here.
        threshold = args[0].is_floating_point() and _OFFSETS[name] != (0,)
        if compared_with.numel() <= _MOST and not (threshold or compared_with.is_complex()):
            for offset in _OFFSETS[name]:
                yield from (
                    (args[0], value + offset, SpecialReason.LOOKED_FOR) for value in compared_with.flatten().tolist()
                )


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
