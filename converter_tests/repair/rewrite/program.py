"""A model as a plain list of ATen operators, in which one can be replaced by others."""

from __future__ import annotations

import copyreg
import functools
import operator
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

aten = torch.ops.aten


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor or a size that depends on the inputs. Everything else in a program is a constant."""

    shape: tuple[int | None, ...] = ()  # None is an axis that varies
    dtype: torch.dtype | None = None  # a size has none

    @classmethod
    def like(cls, example: Any) -> Value:
        if not isinstance(example, Tensor):
            return cls()
        return cls(tuple(size if isinstance(size, int) else None for size in example.shape), example.dtype)


Values = dict[Value, Any]  # what they are in one call of the model


@dataclass(frozen=True)
class Location:
    module: str = ""  # empty for the model's own forward
    source: str = ""


@dataclass(frozen=True, eq=False)
class Step:
    op: Callable[..., Any]
    args: tuple[Any, ...]  # all the positional ones of the operator's schema
    kwargs: Mapping[str, Any]
    results: tuple[Value | None, ...]  # None for one that nothing reads
    place: Location = field(default_factory=Location)

    @property
    def name(self) -> str:
        """It is the same for all of an operator's overloads."""
        return str(getattr(self.op, "overloadpacket", self.op).__name__)

    @functools.cached_property
    def reads(self) -> tuple[Value, ...]:
        leaves = pytree.tree_leaves((self.args, dict(self.kwargs)))
        return tuple(dict.fromkeys(leaf for leaf in leaves if isinstance(leaf, Value)))

    @property
    def writes(self) -> tuple[Value, ...]:
        return tuple(filter(None, self.results))

    def arguments(self, values: Mapping[Value, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args, kwargs = filled((self.args, dict(self.kwargs)), values)
        return args, kwargs

    def run(self, values: Mapping[Value, Any]) -> Values:
        return self.named(self.result(values))

    def result(self, values: Mapping[Value, Any], call: Callable[..., Any] = operator.call) -> Any:
        args, kwargs = self.arguments(values)
        if self.op is aten.view_as_complex.default:  # a program has no copies, and only this operator needs one
            args = (args[0].contiguous(),)
        return call(self.op, *args, **kwargs)

    def named(self, result: Any) -> Values:
        pairs = zip(self.results, pytree.tree_leaves(result), strict=False)
        return {value: leaf for value, leaf in pairs if value}


def filled(tree: Any, values: Mapping[Value, Any]) -> Any:
    return pytree.tree_map_only(Value, values.__getitem__, tree)


@dataclass(frozen=True)
class Program:
    inputs: tuple[Value, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Value | Tensor, ...]

    def walk(self, calls: Sequence[Values]) -> Iterator[Step]:
        """Yield each step while `calls` hold what it reads. The caller adds what the step writes.

        Values are dropped after their last use, so at the end `calls` hold little but the outputs.
        """
        last_use = {value: step for step in self.steps for value in step.reads}
        returned = {value for value in self.outputs if isinstance(value, Value)}
        for step in self.steps:
            yield step
            for value in step.reads:
                if last_use[value] is step and value not in returned:
                    for values in calls:
                        del values[value]

    def run(self, inputs: Sequence[Any], run_step: Callable[[Step, Values], Values] = Step.run) -> tuple[Any, ...]:
        values = dict(zip(self.inputs, inputs, strict=True))
        for step in self.walk([values]):
            values.update(run_step(step, values))
        return tuple(filled(self.outputs, values))

    def cut(self, steps: Sequence[Step]) -> Program:
        """Return some of the steps as a program. It returns what the others read, and what nothing does."""
        inside = set(steps)
        written = dict.fromkeys(value for step in steps for value in step.writes)
        read_inside = dict.fromkeys(value for step in steps for value in step.reads)
        read_outside = {value for step in self.steps if step not in inside for value in step.reads}
        read_outside.update(value for value in self.outputs if isinstance(value, Value))
        outputs = [value for value in written if value.dtype and (value in read_outside or value not in read_inside)]
        return Program(tuple(value for value in read_inside if value not in written), tuple(steps), tuple(outputs))


def _operator_named(namespace: str, name: str, overload: str) -> OpOverload:
    found: OpOverload = operator.attrgetter(f"{namespace}.{name}.{overload}")(torch.ops)
    return found


copyreg.pickle(OpOverload, lambda op: (_operator_named, tuple(str(op).split("."))))


class _Layer(nn.Module):
    """Stands for one of the model's modules, so that a file names its operators as it would without a rewrite."""

    def forward(self, step: Step, *operands: Any) -> Any:
        return step.result(dict(zip(step.reads, operands, strict=True)))


def _call(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return op(*args, **kwargs)


class ProgramModule(nn.Module):
    """A program as a module that any converter can trace. It returns a tuple of tensors.

    A converter's error says which file called the operator. With `label`, that is the file's name.
    """

    def __init__(self, program: Program, label: str = __file__) -> None:
        super().__init__()
        self._call = types.FunctionType(_call.__code__.replace(co_filename=label), {})
        leaves = pytree.tree_leaves([(step.args, dict(step.kwargs)) for step in program.steps])
        constants = {id(leaf): leaf for leaf in (*leaves, *program.outputs) if isinstance(leaf, Tensor)}
        for number, constant in enumerate(constants.values()):
            self.register_buffer(f"constant_{number}", constant)
        # A tracer replaces the buffers for a while, so they are passed in on each call.
        passed = {key: Value.like(constant) for key, constant in constants.items()}
        self._program = _substituted(program, lambda tensor: passed[id(tensor)], tuple(passed.values()))
        self._layers: dict[str, nn.Module] = {}
        for path in dict.fromkeys(step.place.module for step in program.steps):
            parent: nn.Module = self
            for name in path.split(".") if path else ():
                parent = parent._modules.setdefault(name, _Layer()) or parent
            self._layers[path] = parent
        self.eval()

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return self._program.run([*inputs, *self._buffers.values()], self._run_step)

    def _run_step(self, step: Step, values: Values) -> Values:
        if not step.place.module:
            return step.named(step.result(values, self._call))
        return step.named(self._layers[step.place.module](step, *(values[value] for value in step.reads)))


def _substituted(program: Program, value_of: Callable[[Tensor], Value], added: tuple[Value, ...]) -> Program:
    steps = []
    for step in program.steps:
        args, kwargs = pytree.tree_map_only(Tensor, value_of, (step.args, dict(step.kwargs)))
        steps.append(replace(step, args=args, kwargs=kwargs))
    return Program((*program.inputs, *added), tuple(steps), pytree.tree_map_only(Tensor, value_of, program.outputs))


def without_unread(program: Program) -> Program:
    """Return the program without the steps and results that no output depends on."""
    needed = {value for value in program.outputs if isinstance(value, Value)}
    steps = []
    for step in reversed(program.steps):
        if needed.intersection(step.writes):
            results = tuple(value if value in needed else None for value in step.results)
            steps.append(step if results == step.results else replace(step, results=results))
            needed.update(step.reads)
    return replace(program, steps=tuple(reversed(steps)))
