"""The operators that choose rows: masks, indices, slices, sorts and suppression."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from .calls import PaddedCall, Run, as_count, row_by_row, variable_axes
from .nms import suppress
from .padded import (
    MaybePadded,
    Padded,
    Rows,
    Unsupported,
    VaryingSize,
    aligned,
    every_place,
    is_every_place,
    places_of,
    take,
    values_of,
)

aten = torch.ops.aten
_NO_END = 2**62  # a slice without an end has one past this


def _is_mask(index: MaybePadded | None) -> bool:
    return index is not None and values_of(index).dtype in (torch.bool, torch.uint8)


def _chosen_rows(run: Run, mask: MaybePadded) -> Rows:
    """Return the rows that a mask chooses, with all its axes as one."""

    def make() -> Rows:
        flags = values_of(mask)
        flags = flags if flags.dtype is torch.bool else flags != 0
        live = replace(mask, values=flags).filled(False) if isinstance(mask, Padded) else flags
        return Rows(live.numel(), live.flatten())

    return run.rows("mask", [mask], make)


def _under(mask: MaybePadded, tensor: MaybePadded, axis: int) -> Tensor:
    """Return a tensor's values, laid out as those of a mask that covers its axes from `axis` on."""
    if isinstance(tensor, Tensor) and isinstance(mask, Tensor):
        return tensor
    if not isinstance(mask, Padded):
        raise Unsupported("the sizes of two axes depend on the data")
    return Padded.whole(tensor, axis + mask.axis).in_rows(mask.rows)


def _indices_of(run: Run, mask: MaybePadded) -> list[Padded]:
    """Return the indices of what a mask chooses, for each of its axes."""
    rows = _chosen_rows(run, mask)
    shape = values_of(mask).shape
    indices = []
    for axis, length in enumerate(shape):
        places = every_place(length)
        if len(shape) > 1:
            places = places.reshape(-1, *[1] * len(shape[axis + 1 :])).expand(shape).flatten()
        is_variable = isinstance(mask, Padded) and mask.axis == axis
        into = mask.rows if isinstance(mask, Padded) and is_variable else Rows(length, count=as_count(length))
        indices.append(Padded.indices(places, 0, rows, into))
    return indices


def nonzero(call: PaddedCall) -> Any:
    if call.operation.name == "where" and len(call.operation.args) > 1:
        return row_by_row(call)
    indices = _indices_of(call.run, call.operation.args[0])
    if call.operation.name == "nonzero":
        return Padded(torch.stack([index.values for index in indices], 1), 0, indices[0].rows)
    return indices


def masked_select(call: PaddedCall) -> MaybePadded:
    tensor, mask = call["self"], call["mask"]
    if values_of(tensor).ndim != values_of(mask).ndim or isinstance(tensor, Padded) != isinstance(mask, Padded):
        raise Unsupported("its mask is broadcast")
    values = _under(mask, tensor, 0)
    if values.shape != values_of(mask).shape:
        raise Unsupported("its mask is broadcast")
    return Padded(values.flatten(), 0, _chosen_rows(call.run, mask))


def index(call: PaddedCall) -> MaybePadded:
    tensor = call["self"]
    if call.operation.name == "index_select":
        indices: list[Any] = [None] * (call["dim"] % values_of(tensor).ndim) + [call["index"]]
    else:
        indices = call["indices"]
    given = {axis: one for axis, one in enumerate(indices) if one is not None}
    axis, only = next(iter(given.items()))
    if len(given) == 1 and _is_mask(only):
        values = _under(only, tensor, axis).flatten(axis, axis + values_of(only).ndim - 1)
        return Padded(values, axis, _chosen_rows(call.run, only))
    spelled_out = [part for one in indices for part in (_indices_of(call.run, one) if _is_mask(one) else [one])]
    return _at_indices(call, tensor, spelled_out)


def _at_indices(call: PaddedCall, tensor: MaybePadded, indices: list[Any]) -> MaybePadded:
    variable = [axis for axis, one in enumerate(indices) if isinstance(one, Padded)]
    for axis, one in zip(variable, aligned([indices[axis] for axis in variable]) if variable else [], strict=True):
        indices[axis] = one
    places = {axis: places_of(one, _rows_along(tensor, axis)) for axis, one in enumerate(indices) if one is not None}
    axis, only = next(iter(places.items()))
    is_simple = len(places) == 1 and only.ndim == 1
    if is_simple and variable and isinstance(tensor, Padded) and tensor.axis == axis:
        return tensor.moved(lambda values: take(values, axis, only), indices[axis].rows)
    if is_simple:
        values = take(values_of(tensor), axis, only)
    else:
        values = aten.index(values_of(tensor), [places.get(axis) for axis in range(len(indices))])
    if variable:
        return call.padded(values, indices[variable[0]].rows)
    return values if not isinstance(tensor, Padded) or tensor.axis in places else call.padded(values, tensor.rows)


def _rows_along(tensor: MaybePadded, axis: int) -> Rows:
    is_variable = isinstance(tensor, Padded) and tensor.axis == axis
    return Padded.whole(tensor if is_variable else values_of(tensor), axis).rows


def gather(call: PaddedCall) -> Any:
    tensor, indices = call["self"], call["index"]
    axis = call["dim"] % values_of(tensor).ndim
    if isinstance(tensor, Padded) and tensor.axis != axis:
        return row_by_row(call)
    if isinstance(indices, Padded) and indices.axis != axis:
        raise Unsupported("it combines rows whose number depends on the data")
    values = values_of(tensor).gather(axis, places_of(indices, _rows_along(tensor, axis)))
    return call.padded(values, indices.rows) if isinstance(indices, Padded) else values


def index_put(call: PaddedCall) -> MaybePadded:
    tensor, written = call["self"], call["values"]
    given = [(axis, one) for axis, one in enumerate(call["indices"]) if one is not None]
    if len(given) > 1 or call["accumulate"]:
        raise Unsupported("it writes through several indices, or accumulates")
    axis, where = given[0]
    if _is_mask(where):
        values = _under(where, tensor, axis)
        flat = values.flatten(axis, axis + values_of(where).ndim - 1)
        result = _overwritten(Padded(flat, axis, _chosen_rows(call.run, where)), written).reshape(values.shape)
        return Padded(result, axis + where.axis, where.rows) if isinstance(where, Padded) else result
    if values_of(where).ndim != 1:
        raise Unsupported("it writes through an index of several axes")
    if isinstance(where, Tensor) and isinstance(tensor, Padded) and tensor.axis != axis:
        return _put_in_each_row(call, tensor, written)
    where = Padded.whole(where, 0)
    target = Padded.whole(tensor, axis)
    places = places_of(where, target.rows)
    if is_every_place(places) and len(places) == target.rows.capacity:
        result = _overwritten(replace(target, rows=where.rows), written)
    else:  # the indices that are not live write to a spare row
        spare = torch.cat([target.values, target.values.narrow(axis, 0, 1)], axis)
        places = Padded(places, 0, where.rows).filled(target.rows.capacity)
        rows = written.in_rows(where.rows) if isinstance(written, Padded) else written
        result = aten.index_put(spare, [None] * axis + [places], rows).narrow(axis, 0, target.rows.capacity)
    return replace(target, values=result, into=None) if isinstance(tensor, Padded) else result


def _put_in_each_row(call: PaddedCall, tensor: Padded, written: MaybePadded) -> Padded:
    values = written.in_rows(tensor.rows) if isinstance(written, Padded) else written
    return Padded(aten.index_put(tensor.values, call["indices"], values), tensor.axis, tensor.rows)


def _overwritten(target: Padded, written: MaybePadded) -> Tensor:
    """Return the target's values, with others in its live rows."""
    if isinstance(written, Tensor):
        axis = target.axis - target.values.ndim
        if written.ndim >= -axis and written.shape[axis] > 1:
            written = Padded.whole(written, axis)
    values = written.in_rows(target.rows) if isinstance(written, Padded) else written
    return torch.where(target.live, values.to(target.values.dtype), target.values)


def select(call: PaddedCall) -> Any:
    tensor, position = call["self"], call["index"]
    axis = call["dim"] % values_of(tensor).ndim
    is_across = isinstance(tensor, Padded) and tensor.axis != axis
    if is_across and isinstance(position, int):
        return row_by_row(call)
    values = take(values_of(tensor), axis, places_of(as_count(position), _rows_along(tensor, axis))).squeeze(axis)
    return call.padded(values, tensor.rows) if is_across else values


def slice_(call: PaddedCall) -> Any:
    tensor = call["self"]
    if isinstance(tensor, Padded) and not call.works_along(tensor):
        return row_by_row(call)
    return _sliced(call.run, Padded.whole(tensor, call["dim"]), call["start"], call["end"], call["step"])


def _sliced(
    run: Run, tensor: Padded, start: VaryingSize | int | None, end: VaryingSize | int | None, step: int = 1
) -> Padded:
    if not start and step == 1 and not isinstance(end, VaryingSize) and (end is None or end > 0):
        return tensor if end is None or end >= tensor.rows.capacity else tensor.first(end)
    if not start and step == 1 and isinstance(end, VaryingSize):
        head = tensor.first(end.most or None)
        rows = run.rows("head", [tensor.rows, end], lambda: Rows(head.rows.capacity, count=_position(end, tensor.rows)))
        return replace(head, rows=rows)
    rows = run.rows("slice", [tensor.rows, start, end, step], lambda: _rows_in_slice(tensor.rows, start, end, step))
    return replace(tensor, rows=rows)


def _rows_in_slice(rows: Rows, start: VaryingSize | int | None, end: VaryingSize | int | None, step: int) -> Rows:
    offsets = rows.positions.float() - _position(start or 0, rows)
    live = rows.live & (offsets >= 0) & (rows.positions.float() < _position(_NO_END if end is None else end, rows))
    return Rows(rows.capacity, live if step == 1 else live & ((offsets / step).floor() * step == offsets))


def _position(bound: VaryingSize | int, rows: Rows) -> Tensor:
    """Return where a slice's bound lies, from 0 to the number of rows."""
    value = as_count(bound)
    return torch.minimum(value + (value < 0).float() * rows.count, rows.count).clamp(min=0)


def slice_scatter(call: PaddedCall) -> Any:
    tensor = call["self"]
    if isinstance(tensor, Padded) and not call.works_along(tensor):
        return row_by_row(call)
    if isinstance(tensor, Tensor) and isinstance(call["src"], Padded) and not call.works_along(call["src"]):
        raise Unsupported("it combines rows whose number depends on the data")
    target = Padded.whole(tensor, call["dim"])
    rows = _rows_in_slice(target.rows, call["start"], call["end"], call["step"])
    values = _overwritten(replace(target, rows=rows), call["src"])
    return Padded(values, target.axis, target.rows) if isinstance(tensor, Padded) else values


def split(call: PaddedCall) -> Any:
    tensor, sizes = call["self"], call["split_sizes"]
    if isinstance(tensor, Padded) and not call.works_along(tensor):
        return row_by_row(call)
    whole = Padded.whole(tensor, call["dim"])
    if len(sizes) == 1:
        return [tensor]
    parts = []
    start = as_count(0)
    for size in sizes:
        end = start + as_count(size)
        part = _sliced(call.run, whole, VaryingSize(start), VaryingSize(end))
        parts.append(part if isinstance(size, VaryingSize) else part.first(size).values)
        start = end
    return parts


def sort(call: PaddedCall) -> Any:
    """Also `topk` and `argsort`. Equal values keep their order in every runtime that we know."""
    tensor = call["self"]
    if isinstance(tensor, Padded) and not call.works_along(tensor):
        return row_by_row(call)
    keys = Padded.whole(tensor, call["dim"])
    wanted = call.get("k")
    most = wanted.most if isinstance(wanted, VaryingSize) else wanted
    if wanted is None:
        most = used_rows(call.node)
    length = min(most or keys.rows.capacity, keys.rows.capacity)
    places = keys.best(length, largest=call.get("largest", call.get("descending")))
    rows = keys.rows.first(length) if wanted is None else Rows(length, count=as_count(wanted).clamp(max=length))
    values = take(keys.values, 0, places) if places.ndim == 1 else keys.values.gather(keys.axis, places)
    indices = Padded.indices(places, keys.axis, rows, into=keys.rows)
    if isinstance(wanted, int):
        return values, indices.values
    return indices if call.operation.name == "argsort" else (Padded(values, keys.axis, rows), indices)


def nms(call: PaddedCall) -> Padded:
    given = [call[name] for name in ("dets", "scores", "classes") if call.get(name) is not None]
    boxes, scores, *classes = aligned([Padded.whole(tensor, 0) for tensor in given])
    return suppress(boxes, scores, next(iter(classes), None), call["iou_threshold"], used_rows(call.node), call.run)


def used_rows(node: fx.Node) -> int | None:
    """Return how many of a result's first rows the model uses, if it only ever takes the first so many."""
    used = max((_rows_used_by(user, node) for user in node.users), default=math.inf)
    return int(used) if 0 < used < _NO_END else None


def _rows_used_by(user: fx.Node, node: fx.Node) -> float:
    symbolic = node.meta["val"]
    if isinstance(symbolic, Tensor) and variable_axes(symbolic) != [0]:
        return math.inf
    if user.target is aten.slice.Tensor and len(user.args) >= 4:
        axis, start, end = user.args[1:4]
        is_head = axis == 0 and not start and isinstance(end, int) and end > 0
        return end if is_head else math.inf  # type: ignore[return-value]
    if user.target is aten.sym_size.int:  # the length of such a head is min(length, end)
        ends = [other.args for other in user.users if other.target is torch.sym_min]
        if len(ends) < len(user.users):
            return math.inf
        return max(min((one for one in pair if isinstance(one, int)), default=math.inf) for pair in ends)
    picks_rows = user.target is aten.index.Tensor and user.args[1] == [node] and user.args[0] is not node
    if (picks_rows and symbolic.ndim == 1) or not isinstance(symbolic, Tensor):
        return used_rows(user) or math.inf
    return math.inf
