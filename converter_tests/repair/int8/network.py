"""A model as a flat graph of ATen operators, in which weights can be read and changed.

Constants are folded, and so is each batch norm and each other factor that follows a layer. SiLU and hard-swish are
written as ``x * gate(x)``. All other operators stay as they are, whether or not they are known here.
"""

import functools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tag, Tensor, fx

from ...model.exporting import export, module_of, source_of
from ...model.flat import Flat
from ...model.tracing import in_form
from ...targets.flow import Takes
from ...targets.interface import Model

aten = torch.ops.aten
Inputs = tuple[Tensor, ...]  # of one call
Observer = Callable[[fx.Node, dict[fx.Node, Any]], None]  # it is given a node that has just run, and the live values

_CONVOLUTIONS = ("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "convolution")
_GATES = {"silu": aten.sigmoid.default, "hardswish": aten.hardsigmoid.default}


def kind_of(node: fx.Node) -> str:
    """Return ATen's name for a node's operator. It is empty for anything else, such as a user's own operator."""
    if node.target is operator.getitem:
        return "getitem"
    return node.target.overloadpacket.__name__ if getattr(node.target, "namespace", "") == "aten" else ""  # type: ignore[union-attr]


def arguments(node: fx.Node) -> dict[str, Any]:
    """Return all of an ATen operator's arguments by name, with their defaults."""
    schema = node.target._schema.arguments  # type: ignore[union-attr]
    given = dict(zip((one.name for one in schema), node.args, strict=False))
    return {one.name: one.default_value for one in schema} | given | dict(node.kwargs)


def constant_of(argument: Any) -> Tensor | None:
    value = argument.meta.get("constant") if isinstance(argument, fx.Node) else None
    return value if isinstance(value, Tensor) else None


def is_activation(argument: Any) -> bool:
    """Whether it is a tensor of floats that depends on the input."""
    return isinstance(argument, fx.Node) and "shape" in argument.meta and "constant" not in argument.meta


def rank_of(node: fx.Node) -> int:
    return len(node.meta["shape"])


def along(values: Tensor, axis: int, rank: int) -> Tensor:
    """Return a vector in the shape that broadcasts it along one axis."""
    return values.reshape([-1 if place == axis else 1 for place in range(rank)])


def set_constant(node: fx.Node, position: int, value: Tensor) -> None:
    """Give a node a constant of its own as that argument."""
    node.update_arg(position, new_constant(node, value))


def new_constant(before: fx.Node, value: Any) -> fx.Node:
    with before.graph.inserting_before(before):
        node = before.graph.create_node("get_attr", "constant")
    node.target = node.name
    node.meta["constant"] = value.detach().contiguous() if isinstance(value, Tensor) else value
    return node


def insert(before: fx.Node, target: Any, *args: Any, like: fx.Node | None = None) -> fx.Node:
    """Add a step of `before`'s work in front of it. Its result has the shape of `like`'s, or else of `before`'s."""
    given = tuple(new_constant(before, one) if isinstance(one, Tensor) else one for one in args)
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, given)
    node.meta["origin"] = before.meta["origin"]
    node.meta |= {key: value for key, value in (like or before).meta.items() if key in ("shape", "dynamic")}
    return node


def insert_depthwise(before: fx.Node, x: fx.Node, scale: Tensor, shift: Tensor) -> fx.Node:
    """Add ``x * scale + shift`` for each channel of an image. Unlike a product's, its factors quantize exactly."""
    weight = scale.reshape(-1, 1, 1, 1)
    return insert(before, aten.conv2d.default, x, weight, shift, [1, 1], [0, 0], [1, 1], len(scale), like=x)


@dataclass(frozen=True)
class ModelOperator:
    """The operator of the model that a node does the work of, or a part of that work."""

    name: str  # unique in the network
    kind: str
    module: str
    source: str


@dataclass(frozen=True)
class Layer:
    """A convolution or a linear layer whose weights are constants, and are its own."""

    node: fx.Node

    @classmethod
    def of(cls, node: fx.Node) -> "Layer | None":
        if kind_of(node) not in (*_CONVOLUTIONS, "linear") or not is_activation(node.args[0]):
            return None
        layer = cls(node)
        weight = arguments(node)["weight"]
        bias = arguments(node)["bias"]
        is_stored = constant_of(weight) is not None and (bias is None or constant_of(bias) is not None)
        if not is_stored or len(weight.users) > 1 or layer.weight.ndim < 2:
            return None
        return None if layer.is_transposed and layer.groups > 1 else layer

    @property
    def input(self) -> fx.Node:
        return self.node.all_input_nodes[0]

    @property
    def is_transposed(self) -> bool:
        return "transpose" in kind_of(self.node) or bool(arguments(self.node).get("transposed"))

    @property
    def groups(self) -> int:
        return int(arguments(self.node).get("groups", 1))

    @property
    def axis(self) -> int:
        """That of the channels, in its input and in its result."""
        return rank_of(self.node) - self.weight.ndim + 1

    @property
    def weight(self) -> Tensor:
        """With the output channels first."""
        stored: Tensor = arguments(self.node)["weight"].meta["constant"]
        return stored.transpose(0, 1) if self.is_transposed else stored

    @property
    def bias(self) -> Tensor:
        stored = constant_of(arguments(self.node)["bias"])
        return torch.zeros(len(self.weight)) if stored is None else stored

    @property
    def multiply_adds(self) -> int:
        places = (self.input if self.is_transposed else self.node).meta["shape"]
        return int(places.numel() // places[self.axis] * self.weight.numel())

    @property
    def precise(self) -> tuple[Tensor, Tensor]:
        """The weights and the bias in float64, so that any number of changes rounds them only once."""
        weight, bias = self.node.meta.get("precise") or (self.weight.double(), self.bias.double())
        return weight, bias

    def set(self, weight: Tensor, bias: Tensor) -> None:
        if len(self.node.args) < 3:
            self.node.args = (*self.node.args, None)
        self.node.meta["precise"] = weight.double(), bias.double()
        set_constant(self.node, 1, (weight.transpose(0, 1) if self.is_transposed else weight).float())
        set_constant(self.node, 2, bias.float())

    def _by_group(self) -> Tensor:
        weight, _ = self.precise
        return weight.reshape(self.groups, -1, weight.shape[1], weight[0, 0].numel())

    def response(self, offsets: Tensor) -> Tensor:
        """Return what it adds to each channel of the result, away from padding, if those are added to the input's."""
        return (self._by_group().sum(3) @ offsets.double().reshape(self.groups, -1, 1)).flatten()

    def shift_result(self, shift: Tensor) -> None:
        weight, bias = self.precise
        self.set(weight, bias + shift)

    def scale_result(self, scale: Tensor, shift: Tensor | float = 0.0) -> None:
        weight, bias = self.precise
        self.set(weight * along(scale, 0, weight.ndim), bias * scale + shift)

    def scale_input(self, scale: Tensor) -> None:
        weight, bias = self.precise
        self.set((self._by_group() * scale.reshape(self.groups, 1, -1, 1)).reshape(weight.shape), bias)


class Network:
    """A node's `meta` has its `origin`, a `constant`'s value, and a float result's `shape` and `dynamic` axes."""

    def __init__(self, graph: fx.Graph, model: Model) -> None:
        self.graph = graph
        self.model = model

    @property
    def nodes(self) -> list[fx.Node]:
        return list(self.graph.nodes)

    def layers(self) -> Iterator[Layer]:
        return filter(None, map(Layer.of, self.nodes))

    def copy(self) -> "Network":
        """The two share their constants, which are replaced and never written to."""
        graph = fx.Graph()
        graph.output(graph.graph_copy(self.graph, {}))
        return Network(graph, self.model)

    def run(self, inputs: Inputs, observe: Observer = lambda node, values: None) -> list[Tensor]:
        """An observer may replace its node's value."""
        *nodes, output = self.nodes
        last_reader = {source: node for node in self.nodes for source in node.all_input_nodes}
        given = iter(inputs)
        values: dict[fx.Node, Any] = {}
        for node in nodes:
            if node.op == "get_attr":
                values[node] = node.meta["constant"]
                continue
            values[node] = next(given).clone() if node.op == "placeholder" else call(node, values.__getitem__)
            observe(node, values)
            for source in node.all_input_nodes:
                if last_reader[source] is node:
                    del values[source]
        return list(fx.map_arg(output.args[0], values.__getitem__))  # type: ignore[arg-type]

    def to_convert(self) -> Model:
        """Return it as a model with the ports of the one that it came from. A converter may change its weights."""
        self.graph.eliminate_dead_code()
        graph = self.copy().graph
        constants = {node.target: node.meta["constant"] for node in graph.find_nodes(op="get_attr")}
        for node in graph.nodes:
            node.meta = {}
        copies = {name: one.clone() if isinstance(one, Tensor) else one for name, one in constants.items()}
        module = fx.GraphModule(copies, graph)
        return replace(self.model, module=Flat(module.eval(), (self.model.example, {})))


def call(node: fx.Node, value_of: Callable[[fx.Node], Any]) -> Any:
    args, kwargs = fx.map_arg((node.args, node.kwargs), value_of)
    return node.target(*args, **kwargs)  # type: ignore[operator]


# From a model to its network.


@torch.no_grad()
def exported(model: Model) -> Network:
    network = Network(_export(in_form(model, Takes.EXPORTABLE)), model)
    _fold_constants(network)

    def note_shape(node: fx.Node, values: dict[fx.Node, Any]) -> None:
        if isinstance(values[node], Tensor) and values[node].dtype is torch.float32:
            node.meta["shape"] = values[node].shape

    network.run(model.example, note_shape)
    for simplify in (_as_linear, _fold_factor, _as_gated):
        for node in network.nodes:
            simplify(node)
        network.graph.eliminate_dead_code()
    return network


def _export(model: Model) -> fx.Graph:
    program = export(model.module, model.example, model.dynamic_axes)
    program = program.run_decompositions({aten.scaled_dot_product_attention.default: _attention})
    module = program.module(check_guards=False)
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    for node in list(graph.nodes):
        sizes = getattr(node.meta.get("val"), "shape", ())
        dynamic = [axis for axis, size in enumerate(sizes) if not isinstance(size, int)]
        origin = ModelOperator(node.name, kind_of(node) or node.op, module_of([node]), source_of([node]))
        node.meta = {"origin": origin, "dynamic": dynamic}
        if node.op == "get_attr":
            value = functools.reduce(getattr, node.target.split("."), module)
            node.replace_all_uses_with(new_constant(node, value.clone() if isinstance(value, Tensor) else value))
        if node.op == "get_attr" or kind_of(node) == "_assert_tensor_metadata":
            graph.erase_node(node)
    return graph


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attention in plain steps, whose tensors can be measured. A row that is wholly masked gives zeros."""
    if enable_gqa:
        key, value = (one.repeat_interleave(query.shape[-3] // one.shape[-3], -3) for one in (key, value))
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is None:
        return scores.softmax(-1) @ value
    is_open = attn_mask if attn_mask.dtype is torch.bool else attn_mask > -torch.inf
    scores = scores if attn_mask.dtype is torch.bool else scores + attn_mask
    weights = torch.where(is_open, scores, torch.finfo(scores.dtype).min).softmax(-1)
    return (weights * is_open.to(weights.dtype)) @ value


def _fold_constants(network: Network) -> None:
    for node in network.nodes:
        is_random = Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if kind_of(node) and not is_random and all("constant" in one.meta for one in node.all_input_nodes):
            node.replace_all_uses_with(new_constant(node, call(node, lambda one: one.meta["constant"])))
            network.graph.erase_node(node)
    network.graph.eliminate_dead_code()


def _as_linear(node: fx.Node) -> None:
    """A product with a constant matrix is a linear layer."""
    kind = kind_of(node)
    if kind not in ("mm", "matmul", "addmm") or node.kwargs:
        return
    *bias, x, matrix = node.args
    weight = constant_of(matrix)
    if not is_activation(x) or weight is None or weight.ndim != 2 or len(node.all_input_nodes[-1].users) > 1:
        return
    if all(getattr(constant_of(one), "shape", None) == weight.shape[1:] for one in bias):
        node.replace_all_uses_with(insert(node, aten.linear.default, x, weight.T, *bias))


def _as_gated(node: fx.Node) -> None:
    if kind_of(node) in _GATES and is_activation(node) and rank_of(node) == 4:
        gate = insert(node, _GATES[kind_of(node)], node.args[0])
        node.replace_all_uses_with(insert(node, aten.mul.Tensor, node.args[0], gate))


def _fold_factor(node: fx.Node) -> None:
    """Fold ``x * scale + shift`` into the layer that makes `x`. A batch norm without such a layer becomes one."""
    found = _factor_of(node) if is_activation(node) else None
    if found is None:
        return
    x, scale, shift = found
    source, by_axis = x, torch.stack(torch.broadcast_tensors(scale, shift))
    by_axis = by_axis.reshape(2, *[1] * (rank_of(x) - by_axis.ndim + 1), *by_axis.shape[1:])
    while kind_of(source) in ("permute", "clone") and len(source.users) == 1:
        if kind_of(source) == "permute":
            order = [axis % rank_of(source) for axis in arguments(source)["dims"]]
            by_axis = by_axis.permute(0, *(1 + order.index(axis) for axis in range(len(order))))
        source = source.all_input_nodes[0]
    layer = Layer.of(source) if len(source.users) == 1 else None
    if layer and by_axis[0].numel() == by_axis.shape[1 + layer.axis]:
        layer.scale_result(by_axis[0].flatten(), by_axis[1].flatten())
        node.replace_all_uses_with(x)
    elif kind_of(node) == "getitem" and rank_of(x) == 4:
        node.replace_all_uses_with(insert_depthwise(node, x, scale.flatten().float(), shift.flatten().float()))
    else:
        return
    sources = node.all_input_nodes
    node.graph.erase_node(node)
    for unread in (one for one in sources if one is not x and not one.users):
        node.graph.erase_node(unread)


def _factor_of(node: fx.Node) -> tuple[fx.Node, Tensor, Tensor] | None:
    """Return x, scale and shift, if the node computes ``x * scale + shift`` with constants."""
    kind = kind_of(node)
    first = node.all_input_nodes[0] if node.all_input_nodes else node
    if kind == "getitem" and kind_of(first) == "_native_batch_norm_legit_no_training" and len(first.users) == 1:
        given = arguments(first)
        if any(constant_of(one) is None for one in first.all_input_nodes[1:]):
            return None
        scale = (given["running_var"].meta["constant"].double() + given["eps"]).rsqrt()
        scale = scale * given["weight"].meta["constant"] if given["weight"] else scale
        shift = -given["running_mean"].meta["constant"] * scale
        shift = shift + given["bias"].meta["constant"] if given["bias"] else shift
        return given["input"], along(scale, 1, rank_of(node)), along(shift, 1, rank_of(node))
    if kind not in ("mul", "add") or len(node.args) != 2 or node.kwargs:
        return None
    x, other = node.args if is_activation(node.args[0]) else node.args[::-1]
    value = torch.tensor(other, dtype=torch.float64) if isinstance(other, int | float) else constant_of(other)
    if value is None or not isinstance(x, fx.Node) or x.meta.get("shape") != node.meta["shape"]:
        return None
    value = value.double()
    return (x, value, torch.zeros_like(value)) if kind == "mul" else (x, torch.ones_like(value), value)
