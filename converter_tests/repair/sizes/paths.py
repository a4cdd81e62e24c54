"""Exports a model whose sizes depend on the data. Where its Python branches on one, the graph holds every path."""

import builtins
import contextlib
import operator
import sys
import traceback
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.symbolic_shapes import statically_known_false, statically_known_true
from torch.nn.utils import rnn
from torchvision import ops

from ...core.errors import CaseError
from ...core.recording import is_model_code
from . import nms, packed

MAX_PATHS = 32  # the model is traced once for each
_LITERAL = 4096  # values. Each call makes its own copy of a constant that the code writes out
aten = torch.ops.aten
_SPELLED_OUT = (aten.take_along_dim, aten.argwhere, aten.hstack, aten.vstack, aten.column_stack, aten.concat)
Path = tuple[list[Tensor], list[Tensor]]  # the conditions under which it is taken, and the model's outputs there


def export_paths(module: nn.Module, example: tuple[Tensor, ...]) -> fx.GraphModule:
    """Return a functional graph with symbolic sizes, which returns a list of `Path`. Paths share their common nodes."""
    known = torch.export.default_decompositions()
    decompositions = {packet.default: known[packet.default] for packet in _SPELLED_OUT}
    with torch.no_grad():
        program = torch.export.export(_EveryPath(module), example).run_decompositions(decompositions)
    graph = program.module(check_guards=False)
    for node in list(graph.graph.nodes):
        if node.op == "call_function" and "assert" in str(node.target) and not node.users:
            graph.graph.erase_node(node)
    if program.graph_signature.buffers_to_mutate:
        raise CaseError("the model keeps state between calls, and has sizes that depend on the data")
    _share_equal_nodes(graph)
    graph.graph.eliminate_dead_code()
    return graph


class _Decisions:
    """Answers the questions that one call asks about its data: as it is told to, and after that with no."""

    def __init__(self, told: Sequence[bool]) -> None:
        self._told = told
        self._known: dict[Any, bool] = {}
        self.answers: list[bool] = []
        self.conditions: list[Tensor] = []

    def of_size(self, question: torch.SymBool) -> bool:
        if statically_known_true(question) or statically_known_false(question):
            return statically_known_true(question)
        expression = question.node.expr
        if expression not in self._known:
            answer = self.of_tensor(torch.scalar_tensor(question, dtype=torch.bool))
            self._known |= {expression: answer, ~expression: not answer}
        return self._known[expression]

    def of_tensor(self, question: Tensor) -> bool:
        place = len(self.answers)
        if place >= MAX_PATHS:
            raise CaseError("the model repeats a step as often as its data demands, which no file of fixed sizes can")
        answer = place < len(self._told) and self._told[place]
        self.answers.append(answer)
        self.conditions.append(question.reshape(1).bool() if answer else question.reshape(1).logical_not())
        return answer


class _EveryPath(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *inputs: Tensor) -> list[Path]:
        paths: list[Path] = []
        waiting: list[list[bool]] = [[]]
        for _ in range(MAX_PATHS):
            told = waiting.pop()
            decisions = _Decisions(told)
            try:
                with _deciding(decisions), _traceable_forms():
                    paths.append((decisions.conditions, list(self.module(*(x.clone() for x in inputs)))))
            except (AssertionError, ValueError) as error:
                # PyTorch has no result for such data either.
                if not (decisions.answers and is_model_code(traceback.extract_tb(error.__traceback__)[-1].filename)):
                    raise
            answers = decisions.answers
            waiting += [[*answers[:place], True] for place in range(len(told), len(answers))]
            if not waiting:
                return paths
        raise CaseError(f"the model's branches on its data make more than {MAX_PATHS} paths. Try a batch of one")


@contextlib.contextmanager
def _deciding(decisions: _Decisions) -> Iterator[None]:
    """Within this, the model's own `if` and `len` work on sizes and values that are not known."""

    def in_model(original: Callable[[Any], bool], decide: Callable[[Any], bool]) -> Callable[[Any], bool]:
        return lambda value: (decide if is_model_code(sys._getframe(1).f_code.co_filename) else original)(value)

    def of_tensor(tensor: Tensor) -> bool:
        value = tensor.item()
        return decisions.of_tensor(tensor) if isinstance(value, torch.types.py_sym_types) else bool(value)

    def length(value: Any) -> Any:
        return value.shape[0] if isinstance(value, Tensor) and value.ndim else plain_length(value)

    plain_length = len
    deciders = {torch.SymBool: decisions.of_size, torch.SymInt: lambda n: decisions.of_size(n != 0), Tensor: of_tensor}
    with contextlib.ExitStack() as patches:
        for kind, decide in deciders.items():
            patches.enter_context(mock.patch.object(kind, "__bool__", in_model(kind.__bool__, decide)))
        patches.enter_context(mock.patch.object(builtins, "len", length))
        yield


@contextlib.contextmanager
def _traceable_forms() -> Iterator[None]:
    """Replace the functions of torch and torchvision that loop over their data, in Python or in C++."""

    def call_form(*args: Any, form: Callable[..., Any], **kwargs: Any) -> Any:
        return form(*args, **kwargs)

    functions = {
        ops.batched_nms: nms.traceable_batched_nms,
        rnn.pack_padded_sequence: packed.pack,
        rnn.pad_packed_sequence: packed.pad,
    }
    with contextlib.ExitStack() as patches:
        for function, form in functions.items():
            # A model may have imported it by name, so it is the function itself that must change.
            for name, value in {"__code__": call_form.__code__, "__kwdefaults__": {"form": form}}.items():
                patches.callback(setattr, function, name, getattr(function, name))
                setattr(function, name, value)
        for kind in (nn.RNN, nn.GRU, nn.LSTM):
            patches.enter_context(mock.patch.object(kind, "forward", packed.taking_packed(kind.forward)))
        yield


def _share_equal_nodes(module: fx.GraphModule) -> None:
    first: dict[Hashable, fx.Node] = {}
    for node in list(module.graph.nodes):
        if node.op in ("call_function", "get_attr") and not node.is_impure():
            twin = first.setdefault(_identity(module, node), node)
            if twin is not node:
                node.replace_all_uses_with(twin)
                module.graph.erase_node(node)


def _identity(module: fx.GraphModule, node: fx.Node) -> Hashable:
    if node.op == "call_function":
        return node.target, repr(node.args), repr(node.kwargs)
    value = operator.attrgetter(str(node.target))(module)
    if isinstance(value, Tensor) and value.numel() <= _LITERAL:
        return value.dtype, value.shape, repr(value.tolist())
    return node.target
