"""Runs a graph with symbolic sizes on tensors of fixed sizes, and returns padded outputs with their counts."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.types import py_sym_types
from torch.utils import _pytree as pytree

from ...core.errors import CaseError
from ...core.recording import Operation, tensors_of
from ...model.exporting import source_of
from . import indexing, shapes
from .calls import PaddedCall, Run, row_by_row, variable_axes
from .padded import Padded, Unsupported, VaryingSize, number
from .paths import merged

# Without a size from the user.
_ROOM = 1024  # NMS on so many boxes costs about as much as a very small network
_ROOM_PER_BOX = 8  # a detector suppresses several candidates for each box that it keeps
_MOST_ROOM = 8192  # past this, NMS is so slow that the user should decide
_HEADROOM = 2  # times what the inputs need

_RULES: dict[str, Callable[[PaddedCall], Any]] = {
    **dict.fromkeys(("nonzero", "nonzero_numpy", "where"), indexing.nonzero),
    **dict.fromkeys(("index", "index_select"), indexing.index),
    **dict.fromkeys(("sort", "argsort", "topk"), indexing.sort),
    **dict.fromkeys(("nms", "batched_nms"), indexing.nms),
    "masked_select": indexing.masked_select,
    "gather": indexing.gather,
    "index_put": indexing.index_put,
    "select": indexing.select,
    "slice": indexing.slice_,
    "slice_scatter": indexing.slice_scatter,
    "split_with_sizes": indexing.split,
    **dict.fromkeys(shapes.NEUTRAL, shapes.reduce),
    **dict.fromkeys(("view", "_unsafe_view"), shapes.view),
    **dict.fromkeys(("expand", "empty", "full", "ones", "zeros"), shapes.with_size),
    **dict.fromkeys(("new_empty", "new_full", "new_ones", "new_zeros"), shapes.with_size),
    **dict.fromkeys(("item", "_local_scalar_dense"), shapes.item),
    "arange": shapes.arange,
    "cat": shapes.cat,
    "flip": shapes.flip,
    "repeat": shapes.repeat,
    "scalar_tensor": shapes.scalar_tensor,
    "sym_numel": shapes.sym_numel,
    "sym_size": shapes.sym_size,
}


class _Interpreter(fx.Interpreter):
    def __init__(self, graph: fx.GraphModule, run: Run) -> None:
        super().__init__(graph)
        self.extra_traceback = False
        self._run = run

    def run_node(self, node: fx.Node) -> Any:
        if node.op != "call_function" or node.target is operator.getitem:
            return super().run_node(node)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        reads_variable = any(isinstance(leaf, Padded | VaryingSize) for leaf in pytree.tree_leaves((args, kwargs)))
        if not (reads_variable or has_variable_size(node) or isinstance(node.meta.get("val"), py_sym_types)):
            return super().run_node(node)
        operation = Operation(node.target, args, kwargs)
        try:
            with self._set_current_node(node):
                if not isinstance(node.target, torch._ops.OpOverload):
                    return shapes.arithmetic(node.target, pytree.tree_leaves(args))
                if not reads_variable and operation.name not in _RULES:
                    raise Unsupported("the size of its result depends on the data, in a way that is not covered")
                return _RULES.get(operation.name, row_by_row)(PaddedCall(node, operation, self._run))
        except Unsupported as error:
            place = f" (at {source})" if (source := source_of([node])) else ""
            raise CaseError(f"{operation.name} cannot be given a fixed size: {error}{place}") from error


def has_variable_size(node: fx.Node) -> bool:
    return any(variable_axes(one) for one in tensors_of(node.meta.get("val")))


class FixedOutput(NamedTuple):
    values: Tensor
    axis: int = 0
    counted_by: int | None = None  # the number of its count, if it is padded


class FixedSizes(nn.Module):
    """Returns the model's outputs with their live rows first and zeros after them, and then the counts.

    Where a limit is exceeded, every count is negative: minus a size to try. If there are limits and no output has
    rows, one count is added all the same, which is otherwise 0.
    """

    def __init__(self, graph: fx.GraphModule, size: int | None) -> None:
        super().__init__()
        self.paths = graph
        self.size = size
        self.room = size or _ROOM
        self.eval()

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs, counts = self.padded(*inputs)
        return (*(output.values for output in outputs), *counts)

    @torch.no_grad()
    def make_room_for(self, calls: Iterable[Sequence[Tensor]]) -> None:
        for inputs in calls:
            while self.room < _MOST_ROOM:
                needed = -min((int(count) for count in self.padded(*inputs)[1]), default=0)
                if needed <= 0:
                    break
                self.room = min(_HEADROOM * max(needed, self.room), _MOST_ROOM)

    def padded(self, *inputs: Tensor) -> tuple[list[FixedOutput], list[Tensor]]:
        run = Run(self.room, 0 if self.size else _ROOM_PER_BOX)
        results = merged(run, _Interpreter(self.paths, run).run(*inputs))
        counted = list(dict.fromkeys(one.rows for one in results if isinstance(one, Padded)))
        outputs = [
            FixedOutput(one.first(self.size).filled(0), one.axis, counted.index(one.rows))
            if isinstance(one, Padded)
            else FixedOutput(one)
            for one in results
        ]
        for rows in counted:
            if self.size and rows.capacity > self.size:
                run.limit(rows.count, self.size)
        counts = [rows.count for rows in counted]
        if run.needed:
            needed = functools.reduce(torch.maximum, run.needed)
            counts = [count * (needed <= 0).float() - needed for count in counts or [number(0)]]
        return outputs, [count.int() for count in counts]
