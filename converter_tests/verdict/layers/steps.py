"""PyTorch's side: one call of a model as a list of operators, which can be run again with other values put in."""

import contextlib
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...core.recording import (
    Marks,
    Operation,
    StopRecording,
    calling_line,
    dense_tensors,
    intercept,
    record_modules,
    submodules,
)
from ...core.trace import reachable
from ...model.flat import Flat, Tensors
from ...targets.fast_path import without_fast_path

# It is given a step's number and its value, which it must not keep. What it returns replaces that value.
Visitor = Callable[[int, np.ndarray], np.ndarray | None]

_LOOP = 24  # steps in one call of a layer
_MOVING = {"clone", "_to_copy", "copy", "cat", "stack", "constant_pad_nd", "repeat", "roll", "flip"}
# The places of the weights and of the bias among an operator's arguments.
_WEIGHTED = {"convolution": (1, 2), "addmm": (2, 0), "mm": (1, None), "bmm": (1, None), "embedding": (0, None)}


class Role(Enum):
    INPUT = auto()
    OUTPUT = auto()
    MOVES = auto()  # it computes no new value
    WEIGHTED = auto()
    OTHER = auto()


@dataclass(frozen=True)
class RecordedStep:
    """An operator whose result depends on the model's inputs. Views are no steps."""

    op: str
    role: Role
    module: str  # for an input or an output, its name
    shape: tuple[int, ...]
    is_float: bool
    parents: frozenset[int] = frozenset()
    source: str = ""
    weights: torch.Tensor | None = field(default=None, compare=False)  # with a row for each output channel
    bias: torch.Tensor | None = field(default=None, compare=False)
    is_narrow: bool = False  # PyTorch itself computes it in less than float32

    def __str__(self) -> str:
        return f"{self.module or 'forward'} ({self.op})"


@dataclass(frozen=True)
class _ComputedStep:
    """A step while it runs."""

    number: int
    op: str
    result: torch.Tensor
    arguments: Sequence[Any]
    writers: Marks[int]  # the last step to write to a tensor's memory stands for all its views
    port: str  # the name of the model's input or output that this is, if any


class Replay:
    def __init__(self, flat: Flat, inputs: Tensors, after: Sequence[Tensors] = ()) -> None:
        """`after` are the calls that a model with state gets first."""
        self._flat = flat
        self._inputs = inputs
        self._after = after
        self.steps: list[RecordedStep] = []
        self.is_broken = False  # some step gives a NaN or overflows
        owners = Marks[str]()
        for name, parameter in flat.model.named_parameters():
            owners.put(parameter, [name.rpartition(".")[0]])

        def note(step: _ComputedStep) -> None:
            self.steps.append(_described(step, running[-1].name if running else "", owners))
            self.is_broken |= step.result.is_floating_point() and not (step.result < math.inf).all()

        with record_modules(submodules(flat.model)) as running:
            self._call(note)
        # How far each step leads. A layer that loops, such as a GRU, may be one operator in the file.
        self.strides: list[int] = []
        for _, steps in itertools.groupby(self.steps, lambda step: (step.module, step.source)):
            count = len(list(steps))
            self.strides += [1] + [int(count <= _LOOP)] * (count - 1)

    def run(self, visit: Visitor, until: float = math.inf) -> None:
        """Call the model again, up to and including the step `until`."""

        def replace_value(step: _ComputedStep) -> None:
            number, result = step.number, step.result
            # A value that was put in may have sent the model down another branch.
            if number >= len(self.steps) or (step.op, result.shape) != (
                self.steps[number].op,
                self.steps[number].shape,
            ):
                raise StopRecording
            if result.numel() and not (result.is_complex() or result.is_quantized):
                value = visit(number, (result.float() if result.dtype is torch.bfloat16 else result).detach().numpy())
                if value is not None:
                    result.copy_(torch.from_numpy(np.require(value, requirements="W")))
            if number >= until:
                raise StopRecording

        with contextlib.suppress(StopRecording):
            self._call(replace_value)

    def _call(self, see: Callable[[_ComputedStep], None]) -> None:
        with torch.no_grad(), without_fast_path(), sdpa_kernel(SDPBackend.MATH), self._flat.called(self._after):
            _call_by_steps(self._flat, self._inputs, see)

    def ancestors(self, numbers: Iterable[int], stop: Collection[int] = ()) -> set[int]:
        """Return these steps and those that they depend on, without going back past those in `stop`."""
        starts = set(numbers)
        return set(reachable(starts, lambda one: self.steps[one].parents if one in starts or one not in stop else ()))

    def between(self, known: Collection[int], number: int) -> list[int]:
        """Return the steps that lead from the known ones to this one, and the step itself."""
        return sorted(self.ancestors([number], known).difference(known) | {number})

    def layers_to(self, known: Collection[int], number: int) -> int:
        """Return how many of those have weights."""
        return sum(self.steps[step].role is Role.WEIGHTED for step in self.between(known, number))

    def descendants(self, start: int) -> set[int]:
        reached = {start}
        for number in range(start, len(self.steps)):
            if not reached.isdisjoint(self.steps[number].parents):
                reached.add(number)
        return reached - {start}


def _call_by_steps(flat: Flat, inputs: Tensors, see: Callable[[_ComputedStep], None]) -> None:
    """Call the model, and show `see` each step before anything reads its result."""
    writers = Marks[int]()
    numbers = itertools.count()

    def step(op: str, results: Sequence[torch.Tensor], arguments: Sequence[Any], port: str = "") -> None:
        number = next(numbers)
        see(_ComputedStep(number, op, results[0], arguments, writers, port))
        writers.put(results, [number])

    def layer_norm(operation: Operation) -> Any:
        """It is two steps, since converters fold its weights into the next layer's."""
        operand, shape, weight, bias, epsilon = operation.args
        plain, *statistics = operation.run((operand, shape, None, None, epsilon))
        step("layer_norm", [plain], [operand])
        result = plain * weight if bias is None else plain * weight + bias
        step("layer_norm's weights", [result], [plain, weight, bias])
        return result, *statistics

    def handle(operation: Operation) -> Any:
        if operation.name == "native_layer_norm" and operation.args[2] is not None and writers.of(operation.args[0]):
            return layer_norm(operation)
        result = operation.run()
        arguments = (*operation.args, *operation.kwargs.values())
        results = dense_tensors(result)
        if results and writers.of(arguments):
            is_view = any(results[0].untyped_storage() is x.untyped_storage() for x in dense_tensors(arguments))
            if operation.is_in_place or not is_view:
                step(operation.name, results, arguments)
        return result

    copies = [tensor.clone() for tensor in inputs]
    for name, tensor in zip(flat.input_names, copies, strict=True):
        step("input", [tensor], (), port=name)
    with intercept(handle):
        outputs = flat(*copies)
    for name, tensor in zip(flat.output_names, outputs, strict=True):
        step("output", [tensor.clone()], [tensor], port=name)


def _described(step: _ComputedStep, module: str, owners: Marks[str]) -> RecordedStep:
    """`module` is the one that is running, and `owners` has the module of each parameter."""
    op, result = step.op, step.result
    weights, bias = (None if place is None else step.arguments[place] for place in _WEIGHTED.get(op, (None, None)))
    if weights is None or step.writers.of((weights, bias)):
        weights = bias = None
    elif op == "convolution":
        weights = (weights.transpose(0, 1) if step.arguments[6] else weights).flatten(1)
    elif op != "embedding":
        weights = (weights[0] if op == "bmm" else weights).T
    role = Role.MOVES if op in _MOVING else Role.WEIGHTED if weights is not None else Role.OTHER
    # Attention and saved programs use the parameters of modules that they do not call.
    used = (owner for tensor in dense_tensors(step.arguments) for owner in owners.of(tensor))
    inside = f"{module}.".lstrip(".")
    return RecordedStep(
        op,
        Role[op.upper()] if step.port else role,
        step.port or next((owner for owner in used if owner and owner.startswith(inside)), module),
        tuple(result.shape),
        result.is_floating_point(),
        step.writers.of(step.arguments),
        "" if step.port else calling_line(Flat.nested),
        weights,
        bias,
        result.is_floating_point() and result.element_size() < 4,
    )
