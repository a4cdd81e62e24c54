"""Runs a graph with symbolic sizes on tensors of fixed sizes, and returns padded outputs with their counts."""

import functools
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.types import py_sym_types
from torch.utils import _pytree as pytree

from ...core.errors import CaseError
from ...core.recording import Operation, is_model_code, source_line, tensors_of
from . import indexing, shapes
from .calls import Call, Run, row_by_row, variable_axes
from .padded import Padded, Rows, Size, Unsupported, lengthened, number

_RULES: dict[str, Callable[[Call], Any]] = {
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
        reads_variable = any(isinstance(leaf, Padded | Size) for leaf in pytree.tree_leaves((args, kwargs)))
        if not (reads_variable or has_variable_size(node) or isinstance(node.meta.get("val"), py_sym_types)):
            return super().run_node(node)
        operation = Operation(node.target, args, kwargs)
        try:
            with self._set_current_node(node):
                if not isinstance(node.target, torch._ops.OpOverload):
                    return shapes.arithmetic(node.target, pytree.tree_leaves(args))
                if not reads_variable and operation.name not in _RULES:
                    raise Unsupported("the size of its result depends on the data, in a way that is not covered")
                return _RULES.get(operation.name, row_by_row)(Call(node, operation, self._run))
        except Unsupported as error:
            raise CaseError(f"{operation.name} cannot be given a fixed size: {error}{_place_of(node)}") from error


def has_variable_size(node: fx.Node) -> bool:
    return any(variable_axes(one) for one in tensors_of(node.meta.get("val")))


def _place_of(node: fx.Node) -> str:
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    lines = [source_line(file, int(line)) for file, line in frames if is_model_code(file)]
    return f" (at {lines[-1]})" if lines else ""


class FixedSizes(nn.Module):
    """Returns the model's outputs with their live rows first and zeros after them, and then the counts.

    Where a limit is exceeded, every count is negative: minus a size to try. If there are limits and no output has
    rows, one count is added all the same, which is otherwise 0.
    """

    def __init__(self, graph: fx.GraphModule, size: int | None, describe: Callable[[int, int, int], None]) -> None:
        """A call tells `describe` of each padded output: its place, the axis of its rows, and its count's number."""
        super().__init__()
        self.paths = graph
        self.size = size
        self.describe = describe

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        run = Run(self.size)
        paths = _Interpreter(self.paths, run).run(*inputs)
        taken = [functools.reduce(operator.and_, conditions, number(1) > 0) for conditions, _ in paths]
        if len({len(outputs) for _, outputs in paths}) > 1:
            raise CaseError("the number of the model's outputs depends on its input, which no converted file can do")
        outputs = [_merged(run, taken, versions) for versions in zip(*(outputs for _, outputs in paths), strict=True)]

        counted = list(dict.fromkeys(output.rows for output in outputs if isinstance(output, Padded)))
        for rows in counted:
            if self.size and rows.capacity > self.size:
                run.limit(rows.count, self.size)
        for place, output in enumerate(outputs):
            if isinstance(output, Padded):
                self.describe(place, output.axis, counted.index(output.rows))
                outputs[place] = output.first(self.size).filled(0)
        counts = [rows.count for rows in counted]
        if run.needed:
            needed = functools.reduce(torch.maximum, run.needed)
            counts = [count * (needed <= 0).float() - needed for count in counts or [number(0)]]
        return (*outputs, *(count.int() for count in counts))


def _merged(run: Run, taken: Sequence[Tensor], versions: Sequence[Any]) -> Any:
    """Return the version of an output from the path that is taken."""
    if all(version is versions[0] for version in versions):
        return versions[0]
    tensors = [indexing.values_of(version) for version in versions]
    filled = [tensor for tensor in tensors if tensor.numel()] or tensors
    axes = {version.axis for version in versions if isinstance(version, Padded)}
    # A path with no rows may return an empty tensor of any shape.
    if len({(tensor.ndim, tensor.dtype) for tensor in filled}) == 1:
        ranked = [tensor.shape for tensor in tensors if tensor.ndim == filled[0].ndim and (tensor.numel() or not axes)]
        axes |= {axis for axis, sizes in enumerate(zip(*ranked, strict=True)) if len(set(sizes)) > 1}
        if not axes and len(filled) == len(tensors):
            return _chosen(taken, tensors)
    else:
        axes = set()
    if len(axes) != 1:
        raise CaseError("the rank, the type or several sizes of an output depend on the model's input")
    axis = axes.pop()
    parts = [
        Padded.whole(version if tensor.numel() else filled[0].narrow(axis, 0, 0), axis)
        for version, tensor in zip(versions, tensors, strict=True)
    ]
    capacity = max(part.rows.capacity for part in parts)
    sources = [
        version.rows if isinstance(version, Padded) else part.rows.capacity
        for version, part in zip(versions, parts, strict=True)
    ]
    rows = run.rows("paths", sources, lambda: Rows(capacity, count=_chosen(taken, [part.rows.count for part in parts])))
    with_rows = [(condition, part) for condition, part in zip(taken, parts, strict=True) if part.rows.capacity]
    values = [lengthened(part.first().values, axis, capacity) for _, part in with_rows]
    return Padded(_chosen([condition for condition, _ in with_rows], values), axis, rows)


def _chosen(conditions: Sequence[Tensor], tensors: Sequence[Tensor]) -> Tensor:
    chosen = tensors[0]
    for condition, tensor in zip(conditions[1:], tensors[1:], strict=True):
        chosen = torch.where(condition.reshape([1] * tensor.ndim), tensor, chosen)
    return chosen
