"""The operators that make, reshape, join and reduce padded tensors, and the arithmetic of their sizes."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .calls import PaddedCall, as_count, row_by_row, variable_axes
from .padded import Padded, Rows, Unsupported, VaryingSize, aligned, every_place, lengthened, positions_at, values_of

# What the rows that are not live must hold, so that they change nothing. An infinity stands for the type's limit.
NEUTRAL = {
    **dict.fromkeys(("sum", "mean", "any", "cumsum", "count_nonzero"), 0.0),
    **dict.fromkeys(("prod", "all", "cumprod"), 1.0),
    **dict.fromkeys(("max", "amax", "argmax", "logsumexp", "softmax", "log_softmax"), -math.inf),
    **dict.fromkeys(("min", "amin", "argmin"), math.inf),
}


def reduce(call: PaddedCall) -> Any:
    tensor, name = call["self"], call.operation.name
    if call.get("other") is not None or not call.works_along(tensor):
        return row_by_row(call)
    values = tensor.filled(_in_type(NEUTRAL[name], tensor.values.dtype))
    if name == "mean":
        return call.with_arguments(self=values) * (tensor.rows.capacity / tensor.rows.count).reshape(())
    result = call.with_arguments(self=values)
    if name in ("argmax", "argmin"):
        if call["dim"] is None and values.numel() != tensor.rows.capacity:
            raise Unsupported("it counts through several axes, of which one depends on the data")
        return positions_at(result, tensor.rows)
    if not isinstance(result, Tensor):
        return result[0], positions_at(result[1], tensor.rows)
    return call.padded(result, tensor.rows) if variable_axes(call.node.meta["val"]) else result


def _in_type(value: float, dtype: torch.dtype) -> float:
    if dtype is torch.bool:
        return value > 0
    # Converters narrow 64-bit numbers.
    narrow = {torch.int64: torch.int32, torch.float64: torch.float32}.get(dtype, dtype)
    limits = torch.finfo(narrow) if dtype.is_floating_point else torch.iinfo(narrow)
    return min(max(value, limits.min), limits.max)


def flip(call: PaddedCall) -> Any:
    tensor = call["self"]
    if not call.works_along(tensor):
        return row_by_row(call)
    rows = call.run.rows("flip", [tensor.rows], lambda: Rows(tensor.rows.capacity, tensor.rows.live.flip(0)))
    return tensor.moved(lambda values: values.flip(call["dims"]), rows)


def cat(call: PaddedCall) -> Any:
    parts = [part for part in call["tensors"] if values_of(part).numel()]
    variable = [part for part in parts if isinstance(part, Padded)]
    if not variable:
        raise Unsupported("it joins tensors that hold no values")
    if not call.works_along(variable[0]):
        if len(variable) < len(parts):
            raise Unsupported("it joins a tensor of a fixed size to one whose size depends on the data")
        variable = aligned(variable)
        return call.padded(torch.cat([part.values for part in variable], call["dim"]), variable[0].rows)
    if len(parts) == 1:
        return parts[0]

    def make() -> Rows:
        live = torch.cat([Padded.whole(part, call["dim"]).rows.live for part in parts])
        return Rows(len(live), live)

    sources = [part.rows if isinstance(part, Padded) else part.shape[call["dim"]] for part in parts]
    return call.padded(torch.cat(list(map(values_of, parts)), call["dim"]), call.run.rows("cat", sources, make))


def view(call: PaddedCall) -> Any:
    """Rows may be merged with the axes after them, or split into those."""
    tensor, shape = call["self"], list(call.node.meta["val"].shape)
    axes = variable_axes(call.node.meta["val"])
    if not isinstance(tensor, Padded) or len(axes) != 1:
        raise Unsupported("the result does not have exactly one axis that depends on the data")
    before, after = [int(size) for size in shape[: axes[0]]], [int(size) for size in shape[axes[0] + 1 :]]
    outer = math.prod(tensor.values.shape[: tensor.axis])
    old, new = math.prod(tensor.values.shape[tensor.axis + 1 :]), math.prod(after)
    if outer % math.prod(before) or (outer != math.prod(before) and old % new):
        raise Unsupported("it splits an axis that depends on the data")
    rows, repeats = tensor.rows, outer // math.prod(before)
    if old % new:
        tensor = tensor.first()
        capacity = math.ceil(rows.capacity * old / new)
        flat = lengthened(tensor.values.reshape(outer, -1), 1, capacity * new)
        return Padded(flat.reshape(*before, capacity, *after), axes[0], Rows(capacity, count=rows.count * old / new))

    def make() -> Rows:
        live = rows.live[None, :, None].expand(repeats, -1, old // new).flatten()
        return Rows(len(live), live)

    merged = rows if (repeats, old) == (1, new) else call.run.rows("view", [rows, repeats, old // new], make)
    return Padded(tensor.values.reshape(*before, merged.capacity, *after), axes[0], merged)


def with_size(call: PaddedCall) -> Any:
    """`expand`, and the operators that make a tensor of a given shape."""
    tensor, shape = call.get("self"), call["size"]
    sizes = [size for size in shape if isinstance(size, VaryingSize)]
    changed = {} if tensor is None else {"self": values_of(tensor)}
    if isinstance(call.get("fill_value"), VaryingSize):
        raise Unsupported("one of its numbers depends on the data")
    if isinstance(tensor, Padded) and call.operation.name == "expand":
        rows = tensor.rows
    elif sizes:
        rows = call.run.rows_of(sizes[0])
    else:
        return call.with_arguments(**changed)
    shape = [rows.capacity if isinstance(size, VaryingSize) else size for size in shape]
    return call.padded(call.with_arguments(**changed, size=shape), rows)


def repeat(call: PaddedCall) -> Any:
    tensor, repeats = call["self"], call["repeats"]
    sizes = [size for size in repeats if isinstance(size, VaryingSize)]
    if isinstance(tensor, Padded) and not sizes and repeats[tensor.axis - tensor.values.ndim] == 1:
        return call.padded(tensor.values.repeat(repeats), tensor.rows)
    if isinstance(tensor, Padded):
        raise Unsupported("it repeats rows whose number depends on the data")
    rows = call.run.rows_of(sizes[0])
    return call.padded(
        tensor.repeat([rows.capacity if isinstance(size, VaryingSize) else size for size in repeats]), rows
    )


def arange(call: PaddedCall) -> Padded:
    start, end = call.get("start", 0), call["end"]
    if isinstance(start, VaryingSize) or start or call.get("step", 1) != 1:
        raise Unsupported("it does not count from 0 in steps of 1")
    rows = call.run.rows_of(end)
    indices = Padded.indices(every_place(rows.capacity), 0, rows, into=rows)
    dtype = call.node.meta["val"].dtype
    return indices if dtype is torch.int64 else Padded(indices.values.to(dtype), 0, rows)


def sym_size(call: PaddedCall) -> VaryingSize | int:
    tensor = call["self"]
    if not call.works_along(tensor):
        return int(tensor.values.shape[call["dim"]])
    return VaryingSize(tensor.rows.count, tensor.rows.capacity, tensor.rows)


def sym_numel(call: PaddedCall) -> VaryingSize:
    tensor = call["self"]
    return VaryingSize(tensor.rows.count * (tensor.values.numel() // tensor.rows.capacity), tensor.values.numel())


def item(call: PaddedCall) -> VaryingSize:
    return VaryingSize(call["self"].reshape(1).float())


def scalar_tensor(call: PaddedCall) -> Tensor:
    value, dtype = call["s"].value.reshape(()), call.node.meta["val"].dtype
    return value != 0 if dtype is torch.bool else value.to(dtype)


_ARITHMETIC: dict[Any, Callable[..., Tensor]] = {
    **{same: same for same in (operator.add, operator.sub, operator.mul, operator.truediv, operator.neg)},
    **{same: same for same in (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)},
    operator.floordiv: lambda left, right: (left / right).floor(),
    operator.mod: lambda left, right: left - (left / right).floor() * right,
    operator.and_: torch.minimum,
    operator.or_: torch.maximum,
    torch.sym_min: torch.minimum,
    torch.sym_max: torch.maximum,
    torch.sym_not: lambda value: 1 - value,
    torch.sym_float: lambda value: value,
    torch.sym_sum: lambda *terms: functools.reduce(operator.add, terms),
}
# These never fall when an operand rises, and never make a length negative.
_RISING = (operator.add, operator.mul, torch.sym_min, torch.sym_max, torch.sym_sum)


def arithmetic(function: Any, operands: list[VaryingSize | int]) -> VaryingSize:
    if function not in _ARITHMETIC:
        raise Unsupported("it computes with a size in Python")
    value = _ARITHMETIC[function](*map(as_count, operands))
    if value.dtype is torch.bool:
        value = value.float()
    bounds: list[Any] = [one.most if isinstance(one, VaryingSize) else one for one in operands]
    if function in _RISING and all(isinstance(bound, int) and bound >= 0 for bound in bounds):
        return VaryingSize(value, sum(bounds) if function is torch.sym_sum else function(*bounds))
    return VaryingSize(value)
