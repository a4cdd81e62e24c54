"""PyTorch's side: one call of a model as a list of operators, which can be run again with other values put in."""

import contextlib
import functools
import itertools
import math
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from ...model.data_flow import dense_tensors
from ...model.flat import Flat, Tensors
from ...model.source_lines import calling_line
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
class Step:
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


class _Enough(BaseException):
    """The rest of the call is not needed."""


class Replay:
    def __init__(self, flat: Flat, inputs: Tensors, after: Sequence[Tensors] = ()) -> None:
        """`after` are the calls that a model with state gets first."""
        self._flat = flat
        self._inputs = inputs
        self._after = after
        self.steps: list[Step] = []
        recorder = _Recorder(flat, self.steps)
        self._call(recorder)
        self.is_broken = recorder.is_broken  # some step gives a NaN or overflows
        # How far each step leads. A layer that loops, such as a GRU, may be one operator in the file.
        self.strides: list[int] = []
        for _, steps in itertools.groupby(self.steps, lambda step: (step.module, step.source)):
            count = len(list(steps))
            self.strides += [1] + [int(count <= _LOOP)] * (count - 1)

    def run(self, visit: Visitor, until: float = math.inf) -> None:
        """Call the model again, up to and including the step `until`."""
        with contextlib.suppress(_Enough):
            self._call(_Player(self.steps, visit, until))

    def _call(self, mode: "_Steps") -> None:
        flat = self._flat
        with torch.no_grad(), without_fast_path(), sdpa_kernel(SDPBackend.MATH), flat.called(self._after):
            inputs = [tensor.clone() for tensor in self._inputs]
            for name, tensor in zip(flat.input_names, inputs, strict=True):
                mode.step("input", tensor, (), end=name)
            with mode.watching():
                outputs = flat(*inputs)
            for name, tensor in zip(flat.output_names, outputs, strict=True):
                mode.step("output", tensor.clone(), [tensor], end=name)

    def ancestors(self, numbers: Iterable[int], stop: Collection[int] = ()) -> set[int]:
        """Return these steps and those that they depend on, without going back past those in `stop`."""
        waiting = list(numbers)
        found = set(waiting)
        for number in waiting:
            new = self.steps[number].parents - found
            found |= new
            waiting += (one for one in new if one not in stop)
        return found

    def between(self, known: Collection[int], number: int) -> list[int]:
        """Return the steps that lead from the known ones to this one, and the step itself."""
        return sorted(self.ancestors([number], known).difference(known) | {number})

    def layers_to(self, known: Collection[int], number: int) -> int:
        """Return how many of those have weights."""
        return sum(self.steps[one].role is Role.WEIGHTED for one in self.between(known, number))

    def descendants(self, start: int) -> set[int]:
        found = {start}
        for number in range(start, len(self.steps)):
            if not found.isdisjoint(self.steps[number].parents):
                found.add(number)
        return found - {start}


class _Steps(TorchDispatchMode):
    """Numbers the steps. The last step to write to a tensor's memory stands for all its views."""

    def __init__(self) -> None:
        super().__init__()
        self._writers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._count = 0

    def watching(self) -> contextlib.AbstractContextManager[Any]:
        return self

    def parents(self, arguments: Any) -> frozenset[int]:
        memories = (tensor.untyped_storage() for tensor in dense_tensors(arguments))
        return frozenset(self._writers[memory] for memory in memories if memory in self._writers)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.native_layer_norm.default and args[2] is not None and self.parents(args[0]):
            return self._layer_norm(func, *args)
        result = func(*args, **(kwargs or {}))
        arguments = (*args, *(kwargs or {}).values())
        results = dense_tensors(result)
        if results and self.parents(arguments):
            is_view = any(results[0].untyped_storage() is one.untyped_storage() for one in dense_tensors(arguments))
            if func._schema.is_mutable or not is_view:
                self.step(func.overloadpacket.__name__.rstrip("_"), results[0], arguments)
                self._writers.update((other.untyped_storage(), self._count - 1) for other in results[1:])
        return result

    def _layer_norm(self, func: Any, given: Any, shape: Any, weight: Any, bias: Any, epsilon: float) -> Any:
        """It is two steps, since converters fold its weights into the next layer's."""
        plain, *statistics = func(given, shape, None, None, epsilon)
        self.step("layer_norm", plain, [given])
        result = plain * weight if bias is None else plain * weight + bias
        self.step("layer_norm's weights", result, [plain, weight, bias])
        return result, *statistics

    def step(self, op: str, result: torch.Tensor, arguments: Sequence[Any], end: str = "") -> None:
        """`end` is the name of the model's input or output that this is."""
        self.see(self._count, op, result, arguments, end)
        self._writers[result.untyped_storage()] = self._count
        self._count += 1

    def see(self, number: int, op: str, result: torch.Tensor, arguments: Sequence[Any], end: str) -> None:
        raise NotImplementedError


class _Recorder(_Steps):
    def __init__(self, flat: Flat, steps: list[Step]) -> None:
        super().__init__()
        self._model = flat.model
        self._steps = steps
        self._modules = [""]
        self.is_broken = False
        self._owners = {
            id(one.untyped_storage()): name.rpartition(".")[0] for name, one in flat.model.named_parameters()
        }

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for name, module in self._model.named_modules():
                if name and not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_pre_hook(functools.partial(self._enter, name)))
                    hooks.enter_context(module.register_forward_hook(self._leave, always_call=True))
            with self:
                yield

    def _enter(self, name: str, *_: object) -> None:
        self._modules.append(name)

    def _leave(self, *_: object) -> None:
        self._modules.pop()

    def see(self, number: int, op: str, result: torch.Tensor, arguments: Sequence[Any], end: str) -> None:
        weights, bias = (None if place is None else arguments[place] for place in _WEIGHTED.get(op, (None, None)))
        if weights is None or self.parents(weights) or self.parents(bias):
            weights = bias = None
        elif op == "convolution":
            weights = (weights.transpose(0, 1) if arguments[6] else weights).flatten(1)
        elif op != "embedding":
            weights = (weights[0] if op == "bmm" else weights).T
        self.is_broken |= result.is_floating_point() and not (result < math.inf).all()
        role = Role.MOVES if op in _MOVING else Role.WEIGHTED if weights is not None else Role.OTHER
        # Attention and saved programs use the parameters of modules that they do not call.
        owners = (self._owners.get(id(tensor.untyped_storage()), "") for tensor in dense_tensors(arguments))
        inside = f"{self._modules[-1]}.".lstrip(".")
        module = end or next((owner for owner in owners if owner and owner.startswith(inside)), self._modules[-1])
        self._steps.append(
            Step(
                op,
                Role[op.upper()] if end else role,
                module,
                tuple(result.shape),
                result.is_floating_point(),
                self.parents(arguments),
                "" if end else calling_line(Flat.nested),
                weights,
                bias,
                result.is_floating_point() and result.element_size() < 4,
            )
        )


class _Player(_Steps):
    def __init__(self, steps: Sequence[Step], visit: Visitor, until: float) -> None:
        super().__init__()
        self._steps = steps
        self._visit = visit
        self._until = until

    def see(self, number: int, op: str, result: torch.Tensor, arguments: Sequence[Any], end: str) -> None:
        # A value that was put in may have sent the model down another branch.
        if number >= len(self._steps) or (op, result.shape) != (self._steps[number].op, self._steps[number].shape):
            raise _Enough
        if result.numel() and not (result.is_complex() or result.is_quantized):
            value = self._visit(number, (result.float() if result.dtype is torch.bfloat16 else result).detach().numpy())
            if value is not None:
                result.copy_(torch.from_numpy(np.require(value, requirements="W")))
        if number >= self._until:
            raise _Enough
