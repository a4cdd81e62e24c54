"""A slice of a model's program: the exact arithmetic from one input to its steps, which can be replayed alone.

A step is an operator whose result jumps: a rounding, a comparison, a choice of bucket. Arithmetic is exact if every
runtime computes it alike on round numbers, as it does a sum or a maximum, and not a convolution or a sigmoid.
"""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakTensorKeyDictionary

from ..core.recording import Operation, tensors_of
from ..model.rounding.arithmetic import in_float64, widen
from ..model.rounding.operators import CAST, COMPARING, DIVISION, kind_of

_MOST_OPERATORS = 200  # in one slice
_MOST_STEPS = 12
_MOST_EDGES = 12  # of one step
_ADDING = frozenset(("add", "sub", "rsub", "mul", "pow", "sum", "cumsum"))
_DIVIDING = frozenset(("div", "mean", "avg_pool2d", "_adaptive_avg_pool2d"))
_PICKING = re.compile(
    r"_to_copy|_unsafe_view|clone|copy|cat|stack|flip|roll|repeat|index(_select)?|gather|constant_pad_nd|where"
    r"|masked_fill|abs|neg|relu|hardtanh|clamp(_min|_max)?|a?m(ax|in)(imum|\.dim)?|max_pool\dd_with_indices"
)
_AT_WHOLE_NUMBERS = frozenset((CAST, "floor", "ceil", "trunc", "frac"))
_AT_MULTIPLES = frozenset((DIVISION, "floor_divide", "remainder", "fmod"))
_AT_ZERO = frozenset(("sign", "sgn", "signbit", "heaviside", "count_nonzero", "nonzero", "logical_not", "any", "all"))


@dataclass(frozen=True)
class StepFunction:
    """Where an operator jumps: at some `edges`, or else at every whole number plus `offset`."""

    measure: Callable[[Mapping[str, Any]], torch.Tensor]  # from its arguments to what is held against the edges
    edges: tuple[float, ...] = ()
    offset: float = 0.0

    def lands(self, values: torch.Tensor) -> torch.Tensor:
        """Return which values lie on an edge."""
        if self.edges:
            return torch.isin(values, torch.tensor(self.edges, dtype=values.dtype))
        return values.isfinite() & (values - self.offset == (values - self.offset).floor())


def _step_of(name: str, given: Mapping[str, Any]) -> StepFunction | None:
    """Return the step that an operator is, given its arguments by name."""

    def operand(arguments: Mapping[str, Any]) -> torch.Tensor:
        return torch.as_tensor(arguments["self"]).double()

    def difference(arguments: Mapping[str, Any]) -> torch.Tensor:
        other = arguments["other"]
        # PyTorch compares a tensor with a plain number in float32.
        return operand(arguments) - torch.as_tensor(other, dtype=torch.float32 if type(other) is float else None)

    def quotient(arguments: Mapping[str, Any]) -> torch.Tensor:
        return operand(arguments) / arguments.get("other", arguments.get("scale"))

    is_float = torch.as_tensor(given.get("self", 0)).is_floating_point()
    if name in COMPARING:
        return StepFunction(difference, (0.0,))
    if name in _AT_ZERO or (name == "_to_copy" and given.get("dtype") is torch.bool):
        return StepFunction(operand, (0.0,))
    if name in ("bucketize", "searchsorted"):
        edges = given.get("boundaries", given.get("sorted_sequence")).flatten()
        return StepFunction(operand, tuple(edges[:: len(edges) // _MOST_EDGES + 1].tolist())) if len(edges) else None
    if name in ("threshold", "hardshrink"):
        edge = float(np.float32(given.get("threshold", given.get("lambd"))))
        return StepFunction(operand, (edge,) if name == "threshold" else (edge, -edge))
    if not is_float:  # chance puts integers on the other kinds of edge
        return None
    if name == "round":
        return StepFunction(lambda arguments: operand(arguments) * 10.0 ** (given.get("decimals") or 0), offset=0.5)
    if "fake_quantize_per_tensor" in name:
        return StepFunction(quotient, offset=0.5)
    if name in _AT_MULTIPLES:
        return StepFunction(quotient)
    return StepFunction(operand) if name in _AT_WHOLE_NUMBERS else None


@dataclass(frozen=True)
class _Variable:
    """Stands for a tensor that the slice computes. Slot 0 is the input."""

    number: int


@dataclass(frozen=True)
class _Instruction:
    func: Any
    arguments: tuple[Any, Any]  # positional and keyword ones, with slots and copies of the constants
    results: tuple[int, ...]  # their slots
    step: StepFunction | None
    foldable: bool  # its operand comes from a division that a converter may fold into an inexact factor


@dataclass(frozen=True)
class Reading:
    """What reaches one step."""

    step: StepFunction
    values: torch.Tensor  # in float64
    foldable: bool


@dataclass(frozen=True)
class _History:
    """What has been done to a tensor in the slice."""

    slot: int
    operations: int = 0  # of arithmetic
    divided: bool = False  # by something else than a power of two


def _is_power_of_two(value: Any) -> bool:
    return bool((torch.frexp(torch.as_tensor(value).double()).mantissa.abs() == 0.5).all())


class ExactSlice:
    """Watches a call. The other inputs count as constants, with the values that they have in it."""

    def __init__(self, tensor: torch.Tensor) -> None:
        """`tensor` is the very object that the model gets."""
        self._instructions: list[_Instruction] = []
        self._slots = itertools.count(1)
        # Of all that depends on the input. It is None for what does so in a way that is not exact.
        self._histories = WeakTensorKeyDictionary({tensor: _History(0)})
        self.steps = 0

    def __call__(self, operation: Operation) -> Any:
        operands = operation.operands
        histories = [self._histories[tensor] for tensor in operands if tensor in self._histories]
        if not histories:
            return operation.run()
        name = kind_of(operation)
        if all(histories) and len(self._instructions) < _MOST_OPERATORS and self.steps < _MOST_STEPS:
            if name.endswith("_like") or name.startswith("new_"):  # it takes a tensor's shape without its values
                return operation.run()
            if all(tensor.layout is torch.strided and not tensor.is_complex() for tensor in operands):
                step = _step_of(name, operation.arguments)
                if step or operation.func.is_view or name in _ADDING | _DIVIDING or _PICKING.fullmatch(name):
                    return self._append(operation, step, histories)
        result = operation.run()
        for tensor in tensors_of(result):
            self._histories[tensor] = None
        return result

    def _append(self, operation: Operation, step: StepFunction | None, histories: Sequence[_History]) -> Any:
        def saved(tensor: torch.Tensor) -> Any:
            return _Variable(self._histories[tensor].slot) if tensor in self._histories else tensor.detach().clone()

        name = kind_of(operation)
        given = operation.arguments
        arguments = pytree.tree_map_only(torch.Tensor, saved, (operation.args, operation.kwargs))
        result = operation.run()
        operations = max(history.operations for history in histories)
        divided = any(history.divided for history in histories)
        if name in _DIVIDING or name in _AT_MULTIPLES or "fake_quantize" in name:
            count = operation.args[0].numel() / max(tensors_of(result)[0].numel(), 1)
            divided |= not _is_power_of_two(given.get("other", given.get("scale", count)))
            operations += 1 if "other" in given or "scale" in given else 2  # a mean is a sum as well
        elif name in _ADDING:
            operations += 1
        slots = []
        for tensor in tensors_of(result):
            slots.append(next(self._slots))
            self._histories[tensor] = _History(slots[-1], operations, divided)
        foldable = divided and operations > 1
        self._instructions.append(_Instruction(operation.func, arguments, tuple(slots), step, foldable))
        self.steps += step is not None
        return result

    def replay(self, tensor: torch.Tensor, reciprocals: bool = False) -> list[Reading]:
        """Return what reaches each step, for another input. A float64 one is computed in float64 throughout.

        With `reciprocals`, a division becomes a product with the reciprocal, as many converters make it.
        """
        values = {0: tensor.clone()}
        readings: list[Reading] = []
        is_double = tensor.dtype is torch.float64

        def filled(leaf: Any) -> Any:
            if isinstance(leaf, _Variable):
                return values[leaf.number]
            return (widen(leaf) if is_double else leaf).clone() if isinstance(leaf, torch.Tensor) else leaf

        for instruction in self._instructions:
            if len(readings) == self.steps:
                break
            args, kwargs = pytree.tree_map(filled, instruction.arguments)
            operation = Operation(instruction.func, args, kwargs)
            if instruction.step:
                measured = instruction.step.measure(operation.arguments)
                readings.append(Reading(instruction.step, measured.clone(), instruction.foldable))
            if reciprocals and kind_of(operation) == "div":
                product = args[0] * (1 / torch.as_tensor(args[1], dtype=torch.float32))
                result = args[0].copy_(product) if operation.is_in_place else product
            else:
                result = in_float64(operation) if is_double else operation.run()
            values.update(zip(instruction.results, tensors_of(result), strict=False))
        return readings
