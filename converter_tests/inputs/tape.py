"""Records the exact arithmetic that leads from one of a model's inputs to its steps, so that it can be replayed alone.

A step is an operator whose result jumps: a rounding, a comparison, a choice of bucket. Arithmetic is exact if every
runtime computes it alike on round numbers, as it does a sum or a maximum, and not a convolution or a sigmoid.
"""

import contextlib
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.weak import WeakTensorKeyDictionary

from ..model.rounding.arithmetic import Double
from ..model.rounding.operators import CAST, COMPARING, DIVISION, arguments_of, name_of

_MOST_OPERATORS = 200  # on one tape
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
class Step:
    """Where an operator jumps: at some `edges`, or else at every whole number plus `offset`."""

    measure: Callable[[Mapping[str, Any]], torch.Tensor]  # from its arguments to what is held against the edges
    edges: tuple[float, ...] = ()
    offset: float = 0.0

    def lands(self, values: torch.Tensor) -> torch.Tensor:
        """Return which values lie on an edge."""
        if self.edges:
            return torch.isin(values, torch.tensor(self.edges, dtype=values.dtype))
        return values.isfinite() & (values - self.offset == (values - self.offset).floor())


def _step_of(name: str, given: Mapping[str, Any]) -> Step | None:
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
        return Step(difference, (0.0,))
    if name in _AT_ZERO or (name == "_to_copy" and given.get("dtype") is torch.bool):
        return Step(operand, (0.0,))
    if name in ("bucketize", "searchsorted"):
        edges = given.get("boundaries", given.get("sorted_sequence")).flatten()
        return Step(operand, tuple(edges[:: len(edges) // _MOST_EDGES + 1].tolist())) if len(edges) else None
    if name in ("threshold", "hardshrink"):
        edge = float(np.float32(given.get("threshold", given.get("lambd"))))
        return Step(operand, (edge,) if name == "threshold" else (edge, -edge))
    if not is_float:  # chance puts integers on the other kinds of edge
        return None
    if name == "round":
        return Step(lambda arguments: operand(arguments) * 10.0 ** (given.get("decimals") or 0), offset=0.5)
    if "fake_quantize_per_tensor" in name:
        return Step(quotient, offset=0.5)
    if name in _AT_MULTIPLES:
        return Step(quotient)
    return Step(operand) if name in _AT_WHOLE_NUMBERS else None


@dataclass(frozen=True)
class _Slot:
    """Stands for a tensor that the tape computes. Slot 0 is the input."""

    number: int


@dataclass(frozen=True)
class _Entry:
    func: Any
    arguments: tuple[Any, Any]  # positional and keyword ones, with slots and copies of the constants
    results: tuple[int, ...]  # their slots
    step: Step | None
    foldable: bool  # its operand comes from a division that a converter may fold into an inexact factor


@dataclass(frozen=True)
class Reading:
    """What reaches one step."""

    step: Step
    values: torch.Tensor  # in float64
    foldable: bool


@dataclass(frozen=True)
class _History:
    """What has been done to a tensor on the tape."""

    slot: int
    operations: int = 0  # of arithmetic
    divided: bool = False  # by something else than a power of two


def _is_power_of_two(value: Any) -> bool:
    return bool((torch.frexp(torch.as_tensor(value).double()).mantissa.abs() == 0.5).all())


def _tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


class Tape(TorchDispatchMode):
    """Watches a call. The other inputs count as constants, with the values that they have in it."""

    def __init__(self, tensor: torch.Tensor) -> None:
        """`tensor` is the very object that the model gets."""
        super().__init__()
        self._entries: list[_Entry] = []
        self._slots = itertools.count(1)
        self._exact = WeakTensorKeyDictionary({tensor: _History(0)})
        self._inexact = WeakTensorKeyDictionary()  # what depends on the input in any other way
        self.steps = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = _tensors((args, kwargs))
        histories = [self._exact[tensor] for tensor in tensors if tensor in self._exact]
        is_inexact = any(tensor in self._inexact for tensor in tensors)
        is_full = len(self._entries) >= _MOST_OPERATORS or self.steps >= _MOST_STEPS
        if histories and not (is_inexact or is_full):
            return self._record(func, args, kwargs, histories)
        result = func(*args, **kwargs)
        if histories or is_inexact:
            self._lose(result)
        return result

    def _lose(self, result: Any) -> None:
        for tensor in _tensors(result):
            self._exact.pop(tensor, None)
            self._inexact[tensor] = True

    def _record(self, func: Any, args: Any, kwargs: Any, histories: Sequence[_History]) -> Any:
        name = name_of(func, args, kwargs)
        given = arguments_of(func, args, kwargs)
        is_plain = all(t.layout is torch.strided and not t.is_complex() for t in _tensors((args, kwargs)))
        step = _step_of(name, given) if is_plain else None
        is_exact = is_plain and (func.is_view or name in _ADDING or name in _DIVIDING or _PICKING.fullmatch(name))
        # A shape may be taken from a tensor without its values.
        if name.endswith("_like") or name.startswith("new_"):
            return func(*args, **kwargs)
        if not (step or is_exact):
            result = func(*args, **kwargs)
            self._lose(result)
            return result

        def saved(tensor: torch.Tensor) -> Any:
            return _Slot(self._exact[tensor].slot) if tensor in self._exact else tensor.detach().clone()

        arguments = pytree.tree_map_only(torch.Tensor, saved, (args, kwargs))
        result = func(*args, **kwargs)
        operations = max(history.operations for history in histories)
        divided = any(history.divided for history in histories)
        if name in _DIVIDING or name in _AT_MULTIPLES or "fake_quantize" in name:
            count = args[0].numel() / max(_tensors(result)[0].numel(), 1)
            divided |= not _is_power_of_two(given.get("other", given.get("scale", count)))
            operations += 1 if "other" in given or "scale" in given else 2  # a mean is a sum as well
        elif name in _ADDING:
            operations += 1
        slots = []
        for tensor in _tensors(result):
            slots.append(next(self._slots))
            self._exact[tensor] = _History(slots[-1], operations, divided)
        self._entries.append(_Entry(func, arguments, tuple(slots), step, foldable=divided and operations > 1))
        self.steps += step is not None
        return result

    def replay(self, tensor: torch.Tensor, reciprocals: bool = False) -> list[Reading]:
        """Return what reaches each step, for another input. A float64 one is computed in float64 throughout.

        With `reciprocals`, a division becomes a product with the reciprocal, as many converters make it.
        """
        values = {0: tensor.clone()}
        readings: list[Reading] = []

        def filled(leaf: Any) -> Any:
            if isinstance(leaf, _Slot):
                return values[leaf.number]
            return leaf.clone() if isinstance(leaf, torch.Tensor) else leaf

        with Double() if tensor.dtype is torch.float64 else contextlib.nullcontext():
            for entry in self._entries:
                if len(readings) == self.steps:
                    break
                args, kwargs = pytree.tree_map(filled, entry.arguments)
                if entry.step:
                    with _disable_current_modes():
                        measured = entry.step.measure(arguments_of(entry.func, args, kwargs))
                    readings.append(Reading(entry.step, measured.clone(), entry.foldable))
                if reciprocals and name_of(entry.func, args, kwargs) == "div":
                    product = args[0] * (1 / torch.as_tensor(args[1], dtype=torch.float32))
                    result = args[0].copy_(product) if entry.func._schema.is_mutable else product
                else:
                    result = entry.func(*args, **kwargs)
                values.update(zip(entry.results, _tensors(result), strict=False))
        return readings
