"""Exports a model whose sizes depend on the data. Where its Python branches on one, the graph holds every path."""

import builtins
import contextlib
import functools
import operator
import sys
import traceback
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
    statically_known_false,
    statically_known_true,
)
from torch.nn.utils import rnn
from torchvision import ops

from ...core.errors import CaseError
from ...core.recording import calling_line, is_model_code, source_line
from ...model.exporting import export
from ...model.flat import Flat
from ...sources.programs import allow_eval
from . import nms, packed
from .calls import Run
from .padded import MaybePadded, Padded, Rows, lengthened, number, values_of

MAX_PATHS = 32  # the model is traced once for each
_MAX_QUESTIONS = 8  # on one path. More mean a loop, and to find that out by the paths takes long
_LITERAL = 4096  # values. Each call makes its own copy of a constant that the code writes out
aten = torch.ops.aten
_SPELLED_OUT = (aten.take_along_dim, aten.argwhere, aten.hstack, aten.vstack, aten.column_stack, aten.concat)
Path = tuple[list[Tensor], list[Tensor]]  # the conditions under which it is taken, and the model's outputs there


def export_paths(flat: Flat, example: tuple[Tensor, ...]) -> fx.GraphModule:
    """Return a functional graph with symbolic sizes, which returns a list of `Path`. Paths share their common nodes."""
    known = torch.export.default_decompositions()
    decompositions = {packet.default: known[packet.default] for packet in _SPELLED_OUT}
    with torch.no_grad():
        program = export(_EveryPath(flat), example).run_decompositions(decompositions)
    graph = program.module(check_guards=False)
    for node in list(graph.graph.nodes):
        if node.op == "call_function" and "assert" in str(node.target) and not node.users:
            graph.graph.erase_node(node)
    if program.graph_signature.buffers_to_mutate:
        raise CaseError("the model keeps state between calls, and has sizes that depend on the data")
    _share_equal_nodes(graph)
    graph.graph.eliminate_dead_code()
    allow_eval(graph)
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
        if place >= _MAX_QUESTIONS:
            line = calling_line(Flat.nested)
            raise CaseError(f"a path branches on the data over {_MAX_QUESTIONS} times, as in a loop (at {line})")
        answer = place < len(self._told) and self._told[place]
        self.answers.append(answer)
        self.conditions.append(question.reshape(1).bool() if answer else question.reshape(1).logical_not())
        return answer


class _EveryPath(nn.Module):
    def __init__(self, flat: Flat) -> None:
        super().__init__()
        self.model = flat.model  # so that its layers keep their names
        self._call = flat.forward

    def forward(self, *inputs: Tensor) -> list[Path]:
        paths: list[Path] = []
        waiting: list[list[bool]] = [[]]
        for _ in range(MAX_PATHS):
            told = waiting.pop()
            decisions = _Decisions(told)
            try:
                with _deciding(decisions), _traceable_forms():
                    paths.append((decisions.conditions, list(self._call(*(x.clone() for x in inputs)))))
            except GuardOnDataDependentSymNode as error:
                frames = [one for one in traceback.extract_tb(error.__traceback__) if is_model_code(one.filename)]
                line = "".join(f" (at {source_line(one.filename, one.lineno or 0)})" for one in frames[-1:])
                raise CaseError(
                    f"Python needs a number that depends on the data, as a loop over rows does{line}"
                ) from error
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
    deciders: dict[Any, Callable[[Any], bool]] = {
        torch.SymBool: decisions.of_size,
        torch.SymInt: lambda n: decisions.of_size(n != 0),
        Tensor: of_tensor,
    }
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


# Once the graph has run, the outputs of all its paths become one set.


def merged(run: Run, paths: Sequence[tuple[Sequence[Tensor], Sequence[MaybePadded]]]) -> list[MaybePadded]:
    """Return the outputs of the path whose conditions hold. A path that returns nothing counts as having no rows."""
    lengths = {len(outputs) for _, outputs in paths} - {0}
    if len(lengths) != 1:
        raise CaseError("the number of the model's outputs depends on its input, which no converted file can do")
    nothing = [torch.empty(0)] * lengths.pop()
    taken = [functools.reduce(operator.and_, conditions, number(1) > 0) for conditions, _ in paths]
    by_output = zip(*(outputs or nothing for _, outputs in paths), strict=True)
    return [_merged_output(run, taken, versions) for versions in by_output]


def _merged_output(run: Run, taken: Sequence[Tensor], versions: Sequence[MaybePadded]) -> MaybePadded:
    if all(version is versions[0] for version in versions):
        return versions[0]
    # A path with no rows may return an empty tensor of any shape and type.
    filled = {place: version for place, version in enumerate(versions) if values_of(version).numel()}
    axis = _axis_of_rows(list(filled.values()), has_empty=len(filled) < len(versions))
    conditions = [taken[place] for place in filled]
    if axis is None:
        return _chosen(conditions, list(map(values_of, filled.values()))) if filled else versions[0]
    parts = {place: Padded.whole(version, axis) for place, version in filled.items()}
    capacity = max(part.rows.capacity for part in parts.values())
    counts = [parts[place].rows.count if place in parts else number(0) for place in range(len(versions))]
    sources = [one.rows if isinstance(one, Padded) else one.numel() and one.shape[axis] for one in versions]
    rows = run.rows("paths", sources, lambda: Rows(capacity, count=_chosen(taken, counts)))
    values = [lengthened(part.first().values, axis, capacity) for part in parts.values()]
    return Padded(_chosen(conditions, values), axis, rows)


def _axis_of_rows(versions: Sequence[MaybePadded], has_empty: bool) -> int | None:
    """Return the axis along which the versions of an output differ, if they do."""
    tensors = list(map(values_of, versions))
    sizes = zip(*(tensor.shape for tensor in tensors), strict=False)
    axes = {axis for axis, along in enumerate(sizes) if len(set(along)) > 1}
    axes |= {version.axis for version in versions if isinstance(version, Padded)}
    kinds = {(tensor.ndim, tensor.dtype) for tensor in tensors}
    if len(axes) > 1 or len(kinds) > 1 or (has_empty and any(not rank for rank, _ in kinds)):
        raise CaseError("the rank, the type or several sizes of an output depend on the model's input")
    return axes.pop() if axes else 0 if has_empty and versions else None


def _chosen(conditions: Sequence[Tensor], tensors: Sequence[Tensor]) -> Tensor:
    chosen = tensors[0]
    for condition, tensor in zip(conditions[1:], tensors[1:], strict=True):
        chosen = torch.where(condition.reshape([1] * tensor.ndim), tensor, chosen)
    return chosen
