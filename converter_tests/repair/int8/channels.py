"""Finds the values of a network that can be divided by a scale without changing what it returns.

Each channel that a layer makes gets a number, which stands for its scale. The numbers follow the values through the
network. Where two values are added their scales must be one, so their numbers are joined. An operator that is not
known here gets its inputs as they were, by joining their numbers with `FIXED`.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tag, Tensor, fx
from torch.utils import _pytree as pytree

from .network import Layer, Network, along, arguments, call, constant_of, is_activation, kind_of, rank_of

FIXED = 0  # the number of the scale that stays 1

_MOVING = {"view", "_unsafe_view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "expand", "repeat"}
_MOVING |= {"permute", "transpose", "t", "flip", "roll", "pixel_shuffle", "pixel_unshuffle", "channel_shuffle"}
_MOVING |= {"slice", "select", "narrow", "split", "split_with_sizes", "chunk", "unbind", "index", "index_select"}
_MOVING |= {"cat", "concat", "stack"}
# For these, f(x * s) is f(x) * s if s is positive.
_HOMOGENEOUS = {"relu", "leaky_relu", "prelu", "abs", "neg", "clone", "alias", "contiguous", "detach"}
_JOINING = {"add", "sub", "maximum", "minimum"}
_REDUCING = {"mean", "sum", "amax", "amin"}
# These mix values along so many of the last axes.
_SPATIAL = {f"{kind}_pool{rank}d": rank for kind in ("max", "avg", "adaptive_avg") for rank in (1, 2, 3)}
_SPATIAL |= {"_adaptive_avg_pool2d": 2, "upsample_nearest2d": 2, "upsample_bilinear2d": 2, "upsample_bicubic2d": 2}
_SPATIAL |= {"upsample_nearest1d": 1, "upsample_linear1d": 1}


@dataclass(frozen=True)
class Gate:
    """``x * f(x)``, where f is pointwise. `x` may be scaled, if f is given it as it was."""

    x: fx.Node
    steps: tuple[fx.Node, ...]  # of f
    product: fx.Node


@dataclass(frozen=True)
class Excitation:
    """``x * factor``, with one factor for each channel of an image. The factor can rescale the product cheaply."""

    x: fx.Node
    factor: fx.Node
    product: fx.Node


@dataclass(frozen=True)
class ChannelGroups:
    numbers: dict[fx.Node, Tensor]  # for each activation, those of its scales. They broadcast against it
    count: int
    layers: list[Layer]
    gates: list[Gate]
    excitations: list[Excitation]
    norms: list[fx.Node]  # each is to be given its input as it was, and scales its result by its own weights
    constants: list[tuple[fx.Node, fx.Node, Tensor]]  # a node, a constant that it reads, and that constant's numbers


def only_moves(node: fx.Node) -> bool:
    return kind_of(node) in (*_MOVING, "getitem", "clone", "alias", "contiguous", "pad", "constant_pad_nd")


def find_gates(network: Network) -> list[Gate]:
    gates: list[Gate] = []
    for product in network.nodes:
        operands = product.all_input_nodes
        if kind_of(product) == "mul" and len(operands) == 2 and all(map(is_activation, operands)):
            first, second = operands
            gates += filter(None, (_gate(first, second, product), _gate(second, first, product)))
    return [gate for gate in gates if rank_of(gate.product) == 4]


def _gate(x: fx.Node, end: fx.Node, product: fx.Node) -> Gate | None:
    steps: list[fx.Node] = []
    while end is not x:
        is_pointwise = Tag.pointwise in getattr(end.target, "tags", ()) or kind_of(end) in ("hardsigmoid", "relu6")
        if not is_pointwise or len(end.all_input_nodes) != 1 or len(end.users) != 1:
            return None
        steps.insert(0, end)
        end = end.all_input_nodes[0]
    return Gate(x, tuple(steps), product)


@torch.no_grad()
def find_channels(network: Network) -> ChannelGroups:
    walk = _Walk(find_gates(network))
    network.run(network.model.example, walk.visit)
    for output in network.nodes[-1].all_input_nodes:
        walk.fix(output)
    groups = _connected(walk.joined, walk.count)
    numbers = {node: groups[own] for node, own in walk.numbers.items() if isinstance(own, Tensor)}
    constants = [(node, constant, groups[own]) for node, constant, own in walk.constants]
    layers = list(network.layers())
    return ChannelGroups(numbers, int(groups.max()) + 1, layers, walk.gates, walk.excitations, walk.norms, constants)


def _connected(pairs: list[tuple[Tensor, Tensor]], count: int) -> Tensor:
    """Return the group of each of so many numbers, given pairs of arrays that join them. That of 0 is 0."""
    ends = [torch.stack(torch.broadcast_tensors(*pair)).reshape(2, -1) for pair in pairs]
    first, second = torch.cat([torch.zeros(2, 1, dtype=torch.long), *ends], 1).numpy()
    edges = sparse.coo_array((np.ones(len(first), bool), (first, second)), shape=(count, count))
    return torch.from_numpy(sparse.csgraph.connected_components(edges, directed=False)[1]).long()


class _Walk:
    def __init__(self, gates: list[Gate]) -> None:
        self.gates = gates
        self.numbers: dict[fx.Node, Any] = {}  # a tensor, or a list for a node with several results
        self.count = FIXED + 1
        self.joined: list[tuple[Tensor, Tensor]] = []
        self.excitations: list[Excitation] = []
        self.norms: list[fx.Node] = []
        self.constants: list[tuple[fx.Node, fx.Node, Tensor]] = []
        self._gate_entries = {gate.steps[0] for gate in gates}

    def visit(self, node: fx.Node, values: dict[fx.Node, Any]) -> None:
        numbers = None if node in self._gate_entries else self._follow(node, values)
        if numbers is None and node not in self._gate_entries and kind_of(node) != "sym_size":
            for source in node.all_input_nodes:
                self.fix(source)
        if numbers is None and is_activation(node):
            numbers = torch.full([1] * rank_of(node), FIXED)
        if isinstance(numbers, Tensor):
            numbers = self._merged(numbers.reshape(_padded(numbers.shape, rank_of(node))), node.meta["dynamic"])
        if numbers is not None:
            self.numbers[node] = numbers

    def fix(self, node: fx.Node) -> None:
        self.joined += [(one, torch.tensor(FIXED)) for one in pytree.tree_leaves(self.numbers.get(node, []))]

    def _follow(self, node: fx.Node, values: dict[fx.Node, Any]) -> Any:
        """Return the numbers of a node's result, or None if it is not known to let scales through."""
        kind = kind_of(node)
        if kind == "getitem":
            several = self.numbers.get(node.all_input_nodes[0])
            return None if several is None else several[node.args[1]]
        if kind in _MOVING:
            return self._moved(node, values)
        if not is_activation(node) or not kind:
            return None
        if kind in _JOINING:
            return self._joined(node)
        if kind in ("mul", "div"):
            return self._product(node)
        if kind in ("bmm", "matmul") and all(is_activation(one) and rank_of(one) > 1 for one in node.all_input_nodes):
            left, right = node.args
            if left is right or not (is_activation(left) and is_activation(right)):
                return None
            self.fix(node.all_input_nodes[0])
            return self._merged(self.numbers[node.all_input_nodes[1]], [-2])
        others = node.all_input_nodes[1:]
        if node.args and is_activation(node.args[0]) and not any(map(is_activation, others)):
            return self._of_one_input(node, self.numbers[node.all_input_nodes[0]])
        return None

    def _of_one_input(self, node: fx.Node, numbers: Tensor) -> Tensor | None:
        kind = kind_of(node)
        given = arguments(node)
        if layer := Layer.of(node):
            self._merged(numbers, [axis for axis in range(numbers.ndim) if axis != layer.axis])
            return along(self._new(len(layer.weight)), layer.axis, numbers.ndim)
        if kind == "layer_norm" and len(given["normalized_shape"]) == 1 and constant_of(given["weight"]) is not None:
            self._merged(numbers, range(numbers.ndim - 1))
            self.norms.append(node)
            return self._new(node.meta["shape"][-1])
        if kind in _HOMOGENEOUS:
            return numbers
        if kind in _SPATIAL:
            return self._merged(numbers, range(-_SPATIAL[kind], 0))
        if kind in ("pad", "constant_pad_nd") and not given["value"]:
            return self._merged(numbers, [-1 - place // 2 for place, size in enumerate(given["pad"]) if size != 0])
        if kind in _REDUCING and given.get("dim"):
            numbers = self._merged(numbers, given["dim"])
            return numbers if given["keepdim"] else numbers.squeeze(tuple(given["dim"]))
        return None

    def _joined(self, node: fx.Node) -> Tensor | None:
        operands = node.args[:2]
        if not all(is_activation(one) or constant_of(one) is not None for one in operands):
            return None
        numbers = [self.numbers[one] for one in node.all_input_nodes if is_activation(one)]
        self.joined.append((numbers[0], numbers[-1]))
        self.constants += [(node, one, numbers[0]) for one in node.all_input_nodes if not is_activation(one)]
        return numbers[0]

    def _product(self, node: fx.Node) -> Any:
        """One factor carries the scale: the larger one, unless it is known to be fixed."""
        factors = [one for one in node.all_input_nodes if is_activation(one)]
        carriers = [one for one in factors if kind_of(node) == "mul" or one is node.args[0]]
        if not carriers or node.args[0] is node.args[1] or node.kwargs:
            return None
        carrier = max(carriers, key=lambda one: (bool(self.numbers[one].any()), one.meta["shape"].numel()))
        for other in factors:
            if other is not carrier:
                self.fix(other)
                shape = node.meta["shape"]
                if (
                    kind_of(node) == "mul"
                    and other.meta["shape"] == (*shape[:2], 1, 1) != shape == carrier.meta["shape"]
                ):
                    self._merged(self.numbers[carrier], (0, 2, 3))
                    self.excitations.append(Excitation(carrier, other, node))
                    return along(self._new(shape[1]), 1, 4)
        return self.numbers[carrier]

    def _moved(self, node: fx.Node, values: dict[fx.Node, Any]) -> Any:
        """PyTorch itself moves the numbers as it does the values."""
        moved = pytree.tree_leaves(node.args[0])
        others = (one for one in node.all_input_nodes if one not in moved and "constant" not in one.meta)
        is_float = all(one.dtype is torch.float32 for one in pytree.tree_leaves(values[node]))
        first = next(filter(is_activation, moved), None)
        if first is None or not is_float or any(isinstance(values[one], Tensor) for one in others):
            return None
        if not all(is_activation(one) or constant_of(one) is not None for one in moved):
            return None
        stand_ins = {one: self.numbers[one] if is_activation(one) else self._beside(node, one, first) for one in moved}
        stand_ins = {one: own.float().expand(values[one].shape).contiguous() for one, own in stand_ins.items()}
        result = call(node, lambda one: stand_ins.get(one, values[one]))
        return pytree.tree_map(_compressed, result)

    def _beside(self, node: fx.Node, constant: fx.Node, activation: fx.Node) -> Tensor:
        """A constant that is concatenated, such as a class token, takes the scales of its neighbour if they fit."""
        numbers: Tensor = self.numbers[activation]
        shape = constant.meta["constant"].shape
        if len(shape) != numbers.ndim or any(
            own not in (1, size) for own, size in zip(numbers.shape, shape, strict=True)
        ):
            return torch.tensor(FIXED)
        self.constants.append((node, constant, numbers))
        return numbers

    def _new(self, count: int) -> Tensor:
        self.count += count
        return torch.arange(self.count - count, self.count)

    def _merged(self, numbers: Tensor, axes: Any) -> Tensor:
        """Join the numbers along those axes."""
        first = numbers
        for axis in axes:
            first = first.narrow(axis, 0, 1)
        if first.shape != numbers.shape:
            self.joined.append((numbers, first))
        return first


def _padded(shape: torch.Size, rank: int) -> tuple[int, ...]:
    return (*[1] * (rank - len(shape)), *shape)


def _compressed(numbers: Tensor) -> Tensor:
    """Return the smallest tensor that broadcasts to this one."""
    if not numbers.numel():
        return torch.full([1] * numbers.ndim, FIXED)
    for axis in range(numbers.ndim):
        first = numbers.narrow(axis, 0, 1)
        numbers = first if torch.equal(numbers, first.expand_as(numbers)) else numbers
    return numbers.long()
