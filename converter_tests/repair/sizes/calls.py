"""One call of an operator on padded tensors, and the rule for every operator that treats each row by itself."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from ...core.recording import Operation
from .padded import Padded, Rows, Unsupported, VaryingSize, aligned, number

# Beside these, an operator treats each row by itself if it is pointwise, or works along other axes.
_ON_ANY_AXIS = {
    *("_to_copy", "alias", "copy", "detach", "fill", "empty_like", "full_like", "ones_like", "zeros_like", "type_as"),
    *("permute", "t", "transpose", "squeeze", "unsqueeze", "stack", "broadcast_tensors", "expand_as", "dropout"),
    *("where", "masked_fill", "floor_divide", "rsub", "__and", "__or", "__xor", "hardswish", "hardsigmoid", "prelu"),
    *("linear", "addmm", "mm", "bmm", "matmul", "layer_norm", "rms_norm", "embedding", "one_hot"),
    *("_native_batch_norm_legit_no_training", "roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool"),
}
_ON_A_BATCH = ("conv", "pool", "upsample", "group_norm", "grid_sampler", "pixel_")  # parts of names


@dataclass
class Run:
    """What the calls of one pass through a graph share."""

    room: int  # the rows of a result that has no bound of its own, and the boxes that NMS considers
    room_per_box: int = 0  # NMS considers at least so many for each box that the model goes on to use
    needed: list[Tensor] = field(default_factory=list)  # for each limit, 0 if the data is within it, or a size to try
    _rows: dict[Hashable, tuple[Rows, object]] = field(default_factory=dict)

    def rows(self, how: str, sources: Sequence[object], make: Callable[[], Rows]) -> Rows:
        """Return the same `Rows` whenever they are made in the same way, so that tensors stay aligned."""
        key = (how, *(source if isinstance(source, int) else (id(source),) for source in sources))
        if key not in self._rows:
            self._rows[key] = make(), sources  # which must live as long as their ids are in use
        return self._rows[key][0]

    def limit(self, count: Tensor, most: int) -> None:
        self.needed.append(count * (count > most).float())

    def rows_of(self, size: VaryingSize) -> Rows:
        """Return the rows of a new tensor of that length."""
        if size.rows:
            return size.rows
        most = size.most or self.room
        if not size.most:
            self.limit(size.value, most)
        return self.rows("size", [size], lambda: Rows(most, count=size.value.clamp(0, most)))


@dataclass(frozen=True)
class PaddedCall:
    node: fx.Node
    operation: Operation  # its arguments may be `Padded` or `VaryingSize`
    run: Run

    def __getitem__(self, name: str) -> Any:
        return self.operation.arguments[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self.operation.arguments.get(name, default)

    def with_arguments(self, /, **changed: Any) -> Any:
        """Return the operator's result with some arguments changed. None may be left padded."""
        operation = self.operation
        names = [formal.name for formal in operation.func._schema.arguments]
        args = [changed.get(name, value) for name, value in zip(names, operation.args, strict=False)]
        return operation.run(args)

    def works_along(self, tensor: Padded) -> bool:
        """Whether the axes that the call names include the tensor's rows. To name none is to name all."""
        named = self.get("dim", self.get("dims"))
        axes = [named] if isinstance(named, int) else named
        return not axes or tensor.axis in [axis % tensor.values.ndim for axis in axes]

    def padded(self, results: Any, rows: Rows) -> Any:
        """Return the call's results with these rows, along the axis whose size is symbolic in the graph."""

        def wrap(values: Tensor, symbolic: Tensor) -> Tensor | Padded:
            axes = variable_axes(symbolic)
            if len(axes) > 1:
                raise Unsupported("the sizes of two axes depend on the data")
            if not axes and values.shape == symbolic.shape and not values.numel():
                return values
            if not axes or values.shape[axes[0]] != rows.capacity:
                raise Unsupported("it combines rows whose number depends on the data")
            return Padded(values, axes[0], rows)

        if isinstance(results, Tensor):
            return wrap(results, self.node.meta["val"])
        return [wrap(*pair) for pair in zip(results, self.node.meta["val"], strict=True)]


def variable_axes(symbolic: Tensor) -> list[int]:
    return [
        axis
        for axis, size in enumerate(symbolic.shape)
        if isinstance(size, torch.SymInt) and not size.node.expr.is_number
    ]


def as_count(size: VaryingSize | int) -> Tensor:
    return size.value if isinstance(size, VaryingSize) else number(size)


def row_by_row(call: PaddedCall) -> Any:
    """Call an operator on all the rows, live or not."""
    operation = call.operation
    leaves, structure = pytree.tree_flatten((operation.args, dict(operation.kwargs)))
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, Padded)]
    tensors = aligned([leaves[place] for place in places]) if places else []
    is_pointwise = torch.Tag.pointwise in operation.func.tags
    if not (is_pointwise or all(_keeps_rows_apart(call, tensor) for tensor in tensors)):
        raise Unsupported("it combines rows whose number depends on the data")
    for place, tensor in zip(places, tensors, strict=True):
        leaves[place] = _harmless(call, tensor, is_first=place == 0)
    function = operation.func
    for place, leaf in enumerate(leaves):
        if isinstance(leaf, VaryingSize):
            if not is_pointwise:
                raise Unsupported("one of its numbers depends on the data")
            function = function.overloadpacket  # which has a form that takes a tensor there
            leaves[place] = leaf.value.reshape(()).to(_type_of(call.node.meta["val"]))
    args, kwargs = pytree.tree_unflatten(leaves, structure)
    results = function(*args, **kwargs)
    return call.padded(results, tensors[0].rows) if tensors else results


def _type_of(result: Tensor) -> torch.dtype:
    return torch.float32 if result.dtype is torch.bool else result.dtype


def _keeps_rows_apart(call: PaddedCall, tensor: Padded) -> bool:
    name = call.operation.name
    if name in _ON_ANY_AXIS:
        return True
    if "grid_sampler" in name and not isinstance(call["input"], Padded):  # each place is sampled by itself
        return tensor.axis < tensor.values.ndim - 1
    if any(part in name for part in _ON_A_BATCH):
        return tensor.axis == 0 and tensor.values.ndim > 2
    if name == "select_scatter":  # what it writes has one axis less
        return isinstance(call["self"], Padded) and not call.works_along(call["self"])
    return not call.works_along(tensor)


def _harmless(call: PaddedCall, tensor: Padded, is_first: bool) -> Tensor:
    """Return the values, without what would stop a runtime in the other rows: a wild index, or a divisor of 0."""
    name = call.operation.name
    if name.endswith(("roi_align", "roi_pool")) or "grid_sampler" in name:
        return tensor.filled(0)
    if tensor.values.is_floating_point():
        return tensor.values
    if name in ("embedding", "one_hot", "gather", "scatter"):
        return tensor.filled(0)
    return tensor.filled(1) if name in ("div", "floor_divide", "remainder", "fmod") and not is_first else tensor.values
