"""The one way to watch PyTorch run: its operators, the modules and lines that call them, and what depends on what.

    with record(lambda operation, result: print(operation.name)):
        model(x)
    with intercept(lambda operation: operation.run() * 2 if operation.name == "relu" else operation.run()):
        model(x)

Only workers import this.
"""

import contextlib
import functools
import inspect
import linecache
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from .environment import package_folder
from .errors import PACKAGE
from .files import shown

Handler = Callable[["Operation"], Any]  # it returns the operation's result, or something in its place
CodeLine = tuple[str, int]  # a file, and a line's number
_Mark = TypeVar("_Mark", bound=Hashable)
_TORCH = f"{package_folder('torch')}/"


class StopRecording(BaseException):
    """Raise it when the rest of a call is not needed. A model's own `except Exception` does not catch it."""


@dataclass(slots=True)
class Operation:
    """One call of an ATen operator or of a torch function, before it has run."""

    func: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    handlers: Sequence[Handler] = ()  # those that have yet to see it

    def run(self, args: Sequence[Any] | None = None, kwargs: Mapping[str, Any] | None = None) -> Any:
        """Return its result, or the result that it has with other arguments."""
        args = self.args if args is None else args
        kwargs = self.kwargs if kwargs is None else kwargs
        if self.handlers:
            return self.handlers[0](Operation(self.func, args, kwargs, self.handlers[1:]))
        return self.func(*args, **kwargs)

    @property
    def name(self) -> str:
        """An operator has one name for all its overloads and its in-place form."""
        packet = getattr(self.func, "overloadpacket", None)
        return packet.__name__.rstrip("_") if packet else getattr(self.func, "__name__", "")

    @property
    def is_in_place(self) -> bool:
        return bool(self.func._schema.is_mutable)

    @property
    def arguments(self) -> dict[str, Any]:
        """An operator's arguments by their names in its schema, with the defaults of those not given."""
        defaults = {formal.name: formal.default_value for formal in self.func._schema.arguments}
        return {**defaults, **dict(zip(defaults, self.args, strict=False)), **self.kwargs}

    @property
    def operands(self) -> list[torch.Tensor]:
        return tensors_of((self.args, self.kwargs))


class _Interception:
    def __init__(self, handlers: Sequence[Handler]) -> None:
        super().__init__()
        self._handlers = handlers

    def handle(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return Operation(func, args, kwargs or {}, self._handlers).run()


class _OperatorMode(_Interception, TorchDispatchMode):
    __torch_dispatch__ = _Interception.handle


class _ModeWithoutDynamo(_Interception, TorchDispatchMode):
    """PyTorch would import its compiler, which takes over a second, only to keep it out of the handlers."""

    __torch_dispatch__ = _Interception.handle

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


class _FunctionMode(_Interception, TorchFunctionMode):
    __torch_function__ = _Interception.handle


def intercept(*handlers: Handler, functions: bool = False) -> contextlib.AbstractContextManager[Any]:
    """Within this, each ATen operator goes to the first handler, whose `run()` passes it on to the next.

    With `functions`, the handlers get the torch functions as Python calls them instead, such as `F.batch_norm` or
    `Tensor.tolist`. No handler sees what another computes for itself.
    """
    if functions:
        return _FunctionMode(handlers)
    return _OperatorMode(handlers) if "torch._dynamo" in sys.modules else _ModeWithoutDynamo(handlers)


def record(
    observe: Callable[[Operation, Any], object], functions: bool = False
) -> contextlib.AbstractContextManager[Any]:
    """Like `intercept`, but it changes nothing: `observe` gets each operation and its result."""

    def handle(operation: Operation) -> Any:
        result = operation.run()
        observe(operation, result)
        return result

    return intercept(handle, functions=functions)


@dataclass(frozen=True, eq=False)
class ModuleCall:
    name: str
    module: nn.Module
    number: int  # among the calls of this module, from 0
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    caller: "ModuleCall | None"  # the innermost of the other recorded calls that is running


@contextlib.contextmanager
def record_modules(
    modules: Iterable[tuple[str, nn.Module]],
    before: Callable[[ModuleCall], object] = lambda call: None,
    after: Callable[[ModuleCall, Any], Any] = lambda call, output: None,
) -> Iterator[list[ModuleCall]]:
    """Report each call of these named modules, and give the stack of those that are running.

    What `after` returns replaces the module's output, unless it is None. Scripted modules cannot be watched.
    """
    running: list[ModuleCall] = []
    counts: Counter[int] = Counter()

    def enter(name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        running.append(ModuleCall(name, module, counts[id(module)], args, kwargs, running[-1] if running else None))
        counts[id(module)] += 1
        before(running[-1])

    def finish(module: nn.Module, args: object, output: Any) -> Any:
        return after(running[-1], output)

    def leave(module: nn.Module, *_: object) -> None:
        if running and running[-1].module is module:  # a hook of the model's own may have raised before ours
            running.pop()

    with contextlib.ExitStack() as hooks:
        for name, module in modules:
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(functools.partial(enter, name), with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(finish))
                hooks.enter_context(module.register_forward_hook(leave, always_call=True))
        yield running


def submodules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """Return all the modules inside a model, by name."""
    return list(model.named_modules())[1:]


class Marks(Generic[_Mark]):
    """What tensors depend on. A mark lies on a tensor's memory, so that views and writes in place carry it too."""

    def __init__(self) -> None:
        self._by_memory: weakref.WeakKeyDictionary[Any, frozenset[_Mark]] = weakref.WeakKeyDictionary()
        self.in_python: set[_Mark] = set()  # what has become a plain number may steer anything after it

    def __bool__(self) -> bool:
        return bool(self._by_memory)

    def of(self, values: Any) -> frozenset[_Mark]:
        """Return the marks of all the tensors in `values`."""
        marks = (self._by_memory.get(tensor.untyped_storage(), ()) for tensor in dense_tensors(values))
        return frozenset[_Mark]().union(*marks)

    def put(self, values: Any, marks: Iterable[_Mark]) -> None:
        """Replace the marks of all the tensors in `values`."""
        self._by_memory.update(dict.fromkeys((x.untyped_storage() for x in dense_tensors(values)), frozenset(marks)))

    def propagate(self, operation: Operation, result: Any) -> None:
        """For `record`: a result gets the marks of its operands."""
        marks = self.of(operation.operands)
        self.put(result, marks)
        if not dense_tensors(result):
            self.in_python |= marks


def tensors_of(values: Any) -> list[torch.Tensor]:
    """Return the tensors inside tuples, lists and dicts."""
    return [leaf for leaf in pytree.tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def dense_tensors(values: Any) -> list[torch.Tensor]:
    return [tensor for tensor in tensors_of(values) if tensor.layout is torch.strided]


def is_model_code(filename: str, library: str = "") -> bool:
    """`library` is that of an operator, as in ``torchvision::nms``. Its own wrappers of that are not the model's."""
    if f"/{library}/ops/" in filename:
        return False
    in_package = filename.startswith(f"{PACKAGE}/") and not filename.startswith(f"{PACKAGE}/sources/custom/")
    return not in_package and not filename.startswith((_TORCH, "<"))


def running_line(outermost: Callable[..., object], library: str = "") -> CodeLine | None:
    """Return the innermost line of the model's code that is running now, within a call of that function."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not outermost.__code__:
        if is_model_code(frame.f_code.co_filename, library):
            return frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back
    return None


def source_line(filename: str, line: int) -> str:
    """Return a line with its place, as messages show it."""
    return f"{shown(filename).rpartition('site-packages/')[2]}:{line}: {linecache.getline(filename, line).strip()}"


def calling_line(outermost: Callable[..., object], library: str = "") -> str:
    """Return `running_line` as messages show it, or "" if there is none."""
    line = running_line(outermost, library)
    return source_line(*line) if line else ""
