"""One call of an operator, from PyTorch's own table: whether it has one right answer, its model, and its line."""

import contextlib
import functools
import itertools
import math
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.overrides import resolve_name
from torch.utils import _pytree as pytree

from ...core.recording import Operation, intercept, record, tensors_of
from ..built import seed_everything

# PyTorch's own table of operators and sample arguments. It is private to torch, so only this module knows it.

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
DTYPES = (torch.float32, torch.int64, torch.bool)


@functools.cache
def _table() -> dict[str, Any]:
    from torch.testing._internal.common_methods_invocations import op_db

    # That import forbids changes to torch.backends, which converters make.
    vars(torch.backends)["__allow_nonbracketed_mutation_flag"] = True
    # These are uninitialised, or belong to training or to another device.
    return {
        op.full_name: op
        for op in op_db
        if not (op.has_nondeterministic_output or "_backward" in op.name or op.name.startswith("jiterator"))
        and op.supported_dtypes("cpu").intersection(DTYPES)
    }


def names() -> list[str]:
    return sorted(_table())


def function(name: str) -> Callable[..., Any]:
    """It may wrap the real operator, and take its arguments in another order."""
    return _table()[name].op


def arguments(name: str, dtype: torch.dtype, seed: int) -> Iterator[Arguments]:
    """Each sample's. Another seed gives the same samples with other values."""
    op = _table()[name]
    if dtype not in op.supported_dtypes("cpu"):
        return
    seed_everything(seed)
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(RuntimeError):
        samples = list(op.sample_inputs_func(op, "cpu", dtype, False))
        yield from (((sample.input, *sample.args), dict(sample.kwargs)) for sample in samples)


# One call of an operator: whether it has one right answer, its model, and its line of Python.

MAX_VALUES = 50_000  # in one tensor
_WRITTEN_OUT = 12  # values, up to which a line shows an integer tensor itself


class LeftOut(Exception):
    """Why a sample can show nothing about a converter. The text follows "it"."""


def with_tensors(arguments: Arguments, tensors: Sequence[Any]) -> Arguments:
    rest = iter(tensors)
    # torch.Size would come back from a pytree as a plain tuple, and a slice is no container.
    leaves, spec = pytree.tree_flatten(arguments, is_leaf=lambda leaf: isinstance(leaf, torch.Size))
    rebuilt: Arguments = pytree.tree_unflatten([next(rest) if isinstance(x, torch.Tensor) else x for x in leaves], spec)
    return rebuilt


@dataclass(frozen=True)
class OperatorCall:
    function: Callable[..., Any]
    arguments: Arguments
    constant: tuple[bool, ...]  # for each tensor, whether the model holds it, as it would a weight
    other_values: tuple[torch.Tensor, ...] = ()  # for the tensors that are inputs

    @property
    def inputs(self) -> tuple[torch.Tensor, ...]:
        return tuple(x for x, held in zip(tensors_of(self.arguments), self.constant, strict=True) if not held)

    def __str__(self) -> str:
        """With tensors like the sample's, or with its very values where others will not do, as for a divisor."""
        try:
            with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
                torch.manual_seed(0)
                line = self._line(_show)
                eval(line, {"torch": torch})  # our own text
        except Exception:
            return self._line(_written_out)
        return line

    def _line(self, show: Callable[[torch.Tensor], str]) -> str:
        shown = [_Code(show(x)) for x in tensors_of(self.arguments)]
        args, kwargs = pytree.tree_map(_as_code, with_tensors(self.arguments, shown))
        words = [*map(repr, args), *(f"{key}={value!r}" for key, value in kwargs.items())]
        held = [str(place + 1) for place, constant in enumerate(self.constant) if constant]
        return f"{_name_of(self.function)}({', '.join(words)})" + (
            f"  # constant tensors: {', '.join(held)}" if held else ""
        )


@dataclass(frozen=True, repr=False)
class _Code:
    text: str

    def __repr__(self) -> str:
        return self.text


def _name_of(function: Callable[..., Any]) -> str:
    """A public name, where it has one."""
    if isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return f"torch.ops.{function}"
    home = getattr(function, "__module__", None) or "torch"
    public = ".".join(itertools.takewhile(lambda part: not part.startswith("_"), home.split(".")))
    if getattr(sys.modules.get(public), function.__name__, None) is function:
        return f"{public}.{function.__name__}"
    return resolve_name(function) or f"{home}.{function.__name__}"


def _as_code(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return _Code(f"float('{value}')")
    return _Code(f"torch.nn.{value!r}") if getattr(nn, type(value).__name__, None) is type(value) else value


def _written_out(tensor: torch.Tensor) -> str:
    values = pytree.tree_map_only(float, lambda x: _as_code(float(f"{x:.4g}")), tensor.tolist())
    return f"torch.tensor({values}{_dtype(tensor)})"


def _dtype(tensor: torch.Tensor) -> str:
    return "" if tensor.dtype in (torch.float32, torch.int64) else f", dtype={tensor.dtype}"


def _show(tensor: torch.Tensor) -> str:
    """Code for a tensor like it. The failing values themselves are saved with a failure."""
    shape = tuple(tensor.shape)
    kind = _dtype(tensor)
    if tensor.is_complex():
        return f"torch.randn({shape}{kind})"
    if tensor.numel() <= (1 if tensor.is_floating_point() else _WRITTEN_OUT) or not tensor.isfinite().all():
        return _written_out(tensor)
    if not tensor.is_floating_point():
        return f"torch.randint({int(tensor.min())}, {int(tensor.max()) + 1}, {shape}{kind})"
    return f"torch.empty({shape}{kind}).uniform_({float(tensor.min()):.3g}, {float(tensor.max()):.3g})"


class OneCall(nn.Module):
    def __init__(self, call: OperatorCall) -> None:
        super().__init__()
        self._function = call.function
        self._constant = call.constant
        self._arguments = call.arguments
        for place, tensor in enumerate(tensors_of(call.arguments)):
            if call.constant[place]:
                self.register_buffer(f"constant_{place}", tensor.clone())

    def forward(self, *inputs: torch.Tensor) -> Any:
        given = iter(inputs)
        tensors = [getattr(self, f"constant_{i}") if held else next(given) for i, held in enumerate(self._constant)]
        args, kwargs = with_tensors(self._arguments, tensors)
        return tuple(tensors_of(self._function(*args, **kwargs)))


def _refuse_chance(operation: Operation) -> Any:
    before = torch.get_rng_state() if torch.Tag.nondeterministic_seeded in operation.func.tags else None
    result = operation.run()
    if before is not None and not torch.equal(before, torch.get_rng_state()):
        raise LeftOut("is random")
    return result


def real_call(function: Callable[..., Any], arguments: Arguments) -> tuple[Callable[..., Any], Arguments]:
    """The operator and its arguments, without the wrapper that the table may have around it."""
    tensors = tensors_of(arguments)
    if not tensors:
        raise LeftOut("takes no tensor")
    if any(x.layout is not torch.strided or not 0 < x.numel() <= MAX_VALUES for x in tensors):
        raise LeftOut("takes a sparse, empty or large tensor")
    tensors = [x.detach().clone(memory_format=torch.contiguous_format) for x in tensors]
    args, kwargs = with_tensors(arguments, tensors)
    if not getattr(function, "__module__", "").startswith("torch.testing") and function.__name__ != "<lambda>":
        return function, (args, kwargs)
    saved = [x.clone() for x in tensors]
    calls: list[tuple[Callable[..., Any], Arguments]] = []  # those that take the sample's tensors

    def observe(operation: Operation, result: Any) -> None:
        if set(map(id, tensors)).intersection(map(id, operation.operands)):
            calls.append((operation.func, (tuple(operation.args), dict(operation.kwargs))))

    with record(observe, functions=True):
        _run(function, (args, kwargs))
    if len(calls) != 1:
        raise LeftOut("is not one call of an operator")
    for tensor, values in zip(tensors, saved, strict=True):
        if tensor.shape == values.shape:
            tensor.copy_(values)
    return calls[0]


def _run(function: Callable[..., Any], arguments: Arguments) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad(), intercept(_refuse_chance):
            return function(*arguments[0], **arguments[1])
    except LeftOut:
        raise
    except Exception as error:
        raise LeftOut("fails in PyTorch") from error


def require_answer(function: Callable[..., Any], arguments: Arguments, constant: Sequence[bool]) -> None:
    tensors = [x.clone() for x in tensors_of(arguments)]
    outputs = tensors_of(_run(function, with_tensors(arguments, tensors)))
    if not outputs or any(y.layout is not torch.strided or not 0 < y.numel() <= 20 * MAX_VALUES for y in outputs):
        raise LeftOut("returns no dense tensor with values in it")
    if any(y.dtype is torch.complex32 or not y.isfinite().all() for y in outputs):
        raise LeftOut("returns NaN, infinity or a type that numpy lacks")
    for before, after, held in zip(tensors_of(arguments), tensors, constant, strict=True):
        if before.shape != after.shape or (held and not torch.equal(before, after)):
            raise LeftOut("changes its constants or its input's shape")
