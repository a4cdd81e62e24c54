"""The same operator on tensors of other ranks. CPU kernels take five axes at most, and a GPU's are made for four."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tag, Tensor
from torch.utils import _pytree as pytree

from ..calls import Formula, StepCall
from .table import require

_RANK = 4


def with_fewer_axes(call: StepCall) -> Iterator[tuple[str, Formula]]:
    require(max(one.ndim for one in _tensors((call.args, call.results[0]))) > _RANK)
    for form in _forms(call):
        yield "fewer axes", form


def with_four_axes(call: StepCall) -> Iterator[tuple[str, Formula]]:
    """With a first axis of 1, which a GPU takes for the batch."""
    shapes = [one.shape for one in _tensors((call.operands[0], call.results[0]))]
    require(max(map(len, shapes)) <= _RANK and any(len(shape) < _RANK or shape[0] > 1 for shape in shapes))
    for form in _forms(call):
        yield "four axes", form


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def _forms(call: StepCall) -> Iterator[Formula]:
    op: Any = call.step.op
    names = [formal.name for formal in op._schema.arguments]
    name = call.step.name
    if Tag.pointwise in op.tags or name == "to":
        yield lambda *args, **kwargs: _pointwise(op, args, kwargs, call.result.shape)
    elif name in ("permute", "transpose", "movedim", "swapaxes"):
        marks = op(torch.empty(*range(2, 2 + call.result.ndim), device="meta"), *call.args[1:]).shape
        yield lambda x, *_: _permuted(x, [mark - 2 for mark in marks])
    elif name == "expand":
        yield lambda x, *_, **__: _expanded(x, call.result.shape)
    elif name == "linear":
        yield lambda x, *rest: op(x.reshape(-1, x.shape[-1]), *rest).reshape(call.result.shape)
    elif name == "matmul":
        yield lambda a, b: _batched(a, b, call.result.shape)
    elif name in ("pad", "constant_pad_nd"):
        yield lambda x, widths, *rest: _padded(op, x, widths, rest)
    elif name == "stack":
        yield lambda parts, axis: torch.cat([part.unsqueeze(axis) for part in parts], axis)
    elif {"dim", "dims"} & set(names[: len(call.args)]):
        position = names.index("dim" if "dim" in names else "dims")
        yield lambda *args, **kwargs: _around_axes(call, position, args, kwargs)


def _four(shape: Sequence[int]) -> list[int]:
    return [1] * (_RANK - len(shape)) + list(shape)


def _pointwise(op: Any, args: Sequence[Any], kwargs: Any, shape: torch.Size) -> Tensor:
    """Neighbouring axes that broadcast alike become one."""
    operands = [one for one in _tensors(args) if one.ndim]
    shapes = [[1] * (len(shape) - one.ndim) + list(one.shape) for one in operands]
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    groups = [list(run) for _, run in itertools.groupby(axes, lambda axis: [own[axis] > 1 for own in shapes])]
    merged = {
        id(one): one.reshape(_four([math.prod(own[axis] for axis in group) for group in groups]))
        for one, own in zip(operands, shapes, strict=True)
    }
    if len(groups) > _RANK:
        merged = {id(one): _expanded(one, shape).reshape(1, 1, -1, shape[-1]) for one in operands}
    result: Tensor = op(*(merged.get(id(one), one) for one in args), **kwargs)
    return result.reshape(shape)


def _expanded(x: Tensor, shape: torch.Size) -> Tensor:
    """One axis at a time, with the others merged on either side of it."""
    sizes = [1] * (len(shape) - x.ndim) + list(x.shape)
    for axis in reversed(range(len(shape))):
        if sizes[axis] != shape[axis]:
            x = x.reshape(1, math.prod(sizes[:axis]), 1, -1).expand(-1, -1, shape[axis], -1)
            sizes[axis] = shape[axis]
    return x.reshape(shape)


def _permuted(x: Tensor, order: Sequence[int]) -> Tensor:
    """Axes that stay neighbours are merged. If more than four are left, they are moved one after another."""
    final = [x.shape[axis] for axis in order]
    sizes = x.shape
    now = [axis for axis, size in enumerate(sizes) if size > 1]
    wanted = [axis for axis in order if axis in now]
    runs = itertools.groupby(enumerate(wanted), lambda pair: now.index(pair[1]) - pair[0])
    blocks = [[axis for _, axis in run] for _, run in runs]
    current = sorted(blocks)

    def size_of(some: Sequence[Sequence[int]]) -> int:
        return math.prod(sizes[axis] for block in some for axis in block)

    if len(blocks) <= _RANK:
        spare = _RANK - len(blocks)
        x = x.reshape(_four([size_of([block]) for block in current]))
        return x.permute(*range(spare), *(spare + current.index(block) for block in blocks)).reshape(final)
    for place, block in enumerate(blocks):
        at = current.index(block)
        if at != place:
            x = x.reshape(size_of(current[:place]), size_of(current[place:at]), size_of([block]), -1).transpose(1, 2)
            current.insert(place, current.pop(at))
    return x.reshape(final)


def _batched(a: Tensor, b: Tensor, shape: torch.Size) -> Tensor:
    require(a.ndim > 1 and b.ndim > 1)
    if b.shape[:-2].numel() == 1:
        return (a.reshape(1, 1, -1, a.shape[-1]) @ b.reshape(1, 1, *b.shape[-2:])).reshape(shape)
    a, b = (_expanded(one, shape[:-2] + one.shape[-2:]).reshape(1, -1, *one.shape[-2:]) for one in (a, b))
    return (a @ b).reshape(shape)


def _padded(op: Any, x: Tensor, widths: Sequence[int], rest: Sequence[Any]) -> Tensor:
    require(not rest or not isinstance(rest[0], str) or rest[0] == "constant")
    for back, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True), 1):
        if before or after:
            axis = x.ndim - back
            lines = x.reshape(1, math.prod(x.shape[:axis]), x.shape[axis], -1)
            x = op(lines, [0, 0, before, after], *rest).reshape(*x.shape[:axis], -1, *x.shape[axis + 1 :])
    return x


def _around_axes(call: StepCall, position: int, args: Sequence[Any], kwargs: Any) -> list[Any]:
    """For an operator that names its axes, the runs of other axes are merged."""
    rank = _tensors(args)[0].ndim
    given = args[position]
    require(given is not None and given != [])
    named = [axis % rank for axis in (given if isinstance(given, list) else [given])]
    runs = [list(run) for _, run in itertools.groupby(range(rank), lambda axis: axis if axis in named else -1)]
    if len(runs) > _RANK:  # a reduction does not tell its own neighbouring axes apart either
        runs = [list(run) for _, run in itertools.groupby(range(rank), lambda axis: axis in named)]
    spare = _RANK - len(runs)
    require(spare >= 0)
    axes = list(dict.fromkeys(spare + next(i for i, run in enumerate(runs) if axis in run) for axis in named))

    def merge(tensor: Tensor) -> Tensor:
        if tensor.ndim != rank or (rank == 1 and tensor is not _tensors(args)[0]):
            return tensor
        return tensor.reshape(_four([math.prod(tensor.shape[axis] for axis in run) for run in runs]))

    merged = list(pytree.tree_map_only(Tensor, merge, args))
    merged[position] = axes if isinstance(given, list) else axes[0]
    results = pytree.tree_leaves(call.step.op(*merged, **kwargs))
    pairs = zip(call.step.results, results, strict=True)
    return [value and result.reshape(call.results[0][value].shape) for value, result in pairs]
