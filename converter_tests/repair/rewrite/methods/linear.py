"""Forms that are read from PyTorch, by showing an operator chosen inputs. They know no operator by name."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tag, Tensor
from torch.utils import _pytree as pytree

from ..calls import Formula, StepCall
from .table import require

_MOST_SLICES = 8  # past this, one gather is quicker
_DENSE = 256  # along an axis of up to this length, a product with a matrix is quicker than gathers
_MOST_TAPS = 4  # as in bicubic resizing
_LONGEST = 8192  # an axis whose matrix is read
_MOST_POSITIONS = 1 << 26


def take(x: Tensor, axis: int, places: Sequence[int], by_slices: bool = False) -> Tensor:
    """Return these places along an axis: as slices where there are few runs, and otherwise with one gather."""
    runs = [list(run) for _, run in itertools.groupby(enumerate(places), lambda pair: pair[1] - pair[0])]
    if len(runs) > _MOST_SLICES and not by_slices:
        return x.index_select(axis, torch.tensor(places, dtype=torch.int32))
    require(len(runs) <= _DENSE)
    parts = [x if len(run) == x.shape[axis] else stretch(x, axis, run[0][1], len(run)) for run in runs]
    return torch.cat(parts, axis) if len(parts) > 1 else parts[0]


def stretch(x: Tensor, axis: int, start: int, count: int, step: int = 1) -> Tensor:
    """Return `count` places along an axis."""
    if count == x.shape[axis] and step == 1:
        return x
    return torch.ops.aten.slice(x, axis, start, start + (count - 1) * step + 1, step)


def multiplied(x: Tensor, axis: int, matrix: Tensor) -> Tensor:
    """Return the product of a matrix with each line along an axis."""
    if axis == x.ndim - 1:
        return F.linear(x, matrix)
    return F.linear(x.transpose(axis, -1), matrix).transpose(axis, -1)


def by_matrices(call: StepCall) -> Iterator[tuple[str, Formula]]:
    """An operator that is linear along each axis is a matrix for each: resizing, average pooling, padding, flips."""
    step: Any = call.step
    x = call.args[0]
    require(call.tensors == [step.args[0]] and len(step.results) == 1 and Tag.pointwise not in step.op.tags)
    require(x.is_floating_point() and x.ndim == call.result.ndim and call.result.dtype == x.dtype)
    matrices, offset = _matrices(lambda tensor: step.run({**call.operands[0], step.args[0]: tensor})[step.writes[0]], x)

    def form_by(apply: Callable[[Tensor, int, Tensor], Tensor]) -> Formula:
        def form(x: Tensor, *_: Any, **__: Any) -> Tensor:
            for axis in sorted(matrices, key=lambda axis: matrices[axis].shape[0] / matrices[axis].shape[1]):
                x = apply(x, axis, matrices[axis])
            return x + offset if offset.any() else x

        return form

    only_moves = all(map(_is_selection, matrices.values()))
    yield ("slices or a gather for each axis" if only_moves else "a matrix for each axis"), form_by(_quickest)
    yield "a matrix for each axis", form_by(multiplied)


def _is_selection(matrix: Tensor) -> bool:
    return bool(((matrix == 1).sum(1) == 1).all() and ((matrix != 0).sum(1) == 1).all())


def _quickest(x: Tensor, axis: int, matrix: Tensor) -> Tensor:
    if _is_selection(matrix):
        return take(x, axis, matrix.argmax(1).tolist())
    taps = int((matrix != 0).sum(1).max())
    if x.shape[axis] <= _DENSE or taps > _MOST_TAPS:
        return multiplied(x, axis, matrix)
    places = matrix.abs().topk(taps, 1).indices
    weights = matrix.gather(1, places).T.reshape(taps, -1, *[1] * (x.ndim - axis - 1))
    terms = [take(x, axis, own.tolist()) * weight for own, weight in zip(places.T, weights, strict=True)]
    return sum(terms[1:], terms[0])


def _matrices(function: Callable[[Tensor], Tensor], x: Tensor) -> tuple[dict[int, Tensor], Tensor]:
    """Return a matrix for each axis that the function changes, and its result for zeros."""
    shape = list(x.shape)
    changed = [axis for axis in range(x.ndim) if not _passes_through(function, x, axis)]
    small = [size if axis in changed else 1 for axis, size in enumerate(shape)]
    try:
        expected = [size if axis in changed else 1 for axis, size in enumerate(function(x).shape)]
        shape = small if list(function(x.new_zeros(small)).shape) == expected else shape
    except RuntimeError:
        pass  # its arguments name the other axes' sizes
    require(changed and max(shape[axis] for axis in changed) <= _LONGEST)
    offset = function(x.new_zeros(shape))
    of_ones = function(x.new_ones(shape)) - offset
    peak = [int(place) for place in torch.unravel_index(of_ones.abs().argmax(), of_ones.shape)]
    matrices: dict[int, Tensor] = {}
    for axis in changed:
        line: Any = (*peak[:axis], slice(None), *peak[axis + 1 :])
        impulses = (_along(impulse, axis, shape) for impulse in torch.eye(shape[axis], dtype=x.dtype))
        matrix = torch.stack([(function(impulse) - offset)[line] for impulse in impulses], 1)
        matrices[axis] = matrix / of_ones[tuple(peak)] if matrices else matrix  # the gain is counted once
    return matrices, offset


def _along(line: Tensor, axis: int, shape: Sequence[int]) -> Tensor:
    return line.reshape(-1, *[1] * (len(shape) - axis - 1)).expand(*shape).contiguous()


def _passes_through(function: Callable[[Tensor], Tensor], x: Tensor, axis: int) -> bool:
    """Whether scaling each place along an axis only scales the same place of the result."""
    offset = function(torch.zeros_like(x))
    if offset.shape[axis] != x.shape[axis]:
        return False
    scales = torch.linspace(1, 2, x.shape[axis], dtype=x.dtype)
    scaled = function(_along(scales, axis, x.shape)) - offset
    expected = (function(torch.ones_like(x)) - offset) * _along(scales, axis, offset.shape)
    return torch.allclose(scaled, expected, 1e-5, 1e-7)


def by_positions(call: StepCall) -> Iterator[tuple[str, Formula]]:
    """An operator that only moves values shows where each goes when it is given their positions."""
    step: Any = call.step
    require(len(step.results) == 1 and Tag.pointwise not in step.op.tags and call.result.numel() <= _MOST_POSITIONS)
    require(all(value.dtype == call.result.dtype for value in call.tensors))
    leaves, spec = pytree.tree_flatten(step.arguments(call.operands[0]))
    sources = [place for place, leaf in enumerate(leaves) if getattr(leaf, "dtype", None) == call.result.dtype]
    count = 1  # position 0 stands for a zero
    for place in sources:
        shape = leaves[place].shape
        leaves[place] = torch.arange(count, count + shape.numel(), dtype=torch.float64).reshape(shape)
        count += shape.numel()
    args, kwargs = pytree.tree_unflatten(leaves, spec)
    positions = step.op(*args, **kwargs).flatten()
    require(torch.equal(positions, positions.round()) and 0 <= positions.min() <= positions.max() < count)

    def form_by(by_slices: bool) -> Formula:
        def form(*args: Any, **kwargs: Any) -> Tensor:
            given = pytree.tree_leaves((args, kwargs))
            parts = [given[place] for place in sources]
            return _gathered(parts, positions.long() - 1, by_slices).reshape(call.result.shape)

        return form

    yield "slices or a gather", form_by(False)
    yield "slices", form_by(True)


def _gathered(parts: Sequence[Tensor], positions: Tensor, by_slices: bool) -> Tensor:
    """Move whole blocks where that is possible, since a gather of single values is slow. Position -1 is a zero."""
    sizes = [part.numel() for part in parts]
    common = math.gcd(len(positions), *sizes)
    inner = next(size for size in _divisors(common) if _in_blocks(positions, size))
    blocks = positions[::inner].div(inner, rounding_mode="floor")
    outer = 1
    if len(parts) == 1:
        total = sizes[0] // inner
        outer = next(count for count in _divisors(common // inner) if _repeats(blocks, count, total // count))
    tables = [part.reshape(outer, -1, inner) for part in parts]
    blocks = blocks[: len(blocks) // outer]
    if (blocks < 0).any():
        blocks = blocks.where(blocks >= 0, sum(table.shape[1] for table in tables))
        tables.append(torch.zeros(outer, 1, inner, dtype=parts[0].dtype))
    return take(torch.cat(tables, 1) if len(tables) > 1 else tables[0], 1, blocks.tolist(), by_slices)


def _divisors(number: int) -> list[int]:
    """The largest comes first."""
    small = [one for one in range(1, math.isqrt(number) + 1) if number % one == 0]
    return sorted({*small, *(number // one for one in small)}, reverse=True)


def _in_blocks(positions: Tensor, size: int) -> bool:
    rows = positions.reshape(-1, size)
    starts = rows[:, :1]
    is_whole = ((starts % size == 0) & (rows == starts + torch.arange(size))).all(1)
    return bool((is_whole | (rows < 0).all(1)).all())


def _repeats(blocks: Tensor, count: int, period: int) -> bool:
    rows = blocks.reshape(count, -1)
    shifted = rows[:1] + period * torch.arange(count)[:, None]
    return bool((rows[0] < period).all() and torch.equal(rows, shifted.where(rows[:1] >= 0, -1)))
