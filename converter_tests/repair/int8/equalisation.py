"""Gives every channel the whole range of its tensor, by an exact rewrite.

One scale serves all the channels of a quantized tensor, so a narrow channel is left with a few values. Here each
channel is divided by a scale in the layer that makes it, and multiplied by that again in the layers that read it.
"""

import functools
from collections.abc import Collection, Sequence

import torch
from torch import Tensor, fx

from .centring import centre
from .channels import FIXED, ChannelGroups, Gate, find_channels, find_gates
from .network import (
    Inputs,
    Layer,
    ModelOperator,
    Network,
    arguments,
    aten,
    call,
    constant_of,
    insert,
    insert_depthwise,
    is_activation,
    kind_of,
    new_constant,
    rank_of,
    set_constant,
)
from .noise import Reference
from .scales import best_scales, spreads

_SHUT = 0.007  # a gated activation that stays under this counts as 0
_LEVELS = 127  # that a quantized constant of positive values has at the least


def equalised(original: Network, samples: Sequence[Inputs], reference: Reference, is_rough: bool = False) -> Network:
    """A rough one has only scales that are powers of two, which do not even change how floats are rounded."""
    network = original.copy()
    centre(network, () if is_rough else samples)
    network.graph.eliminate_dead_code()
    channels = find_channels(network)
    note_floors(network)
    measured = spreads(network, channels, samples, reference)
    scales = _snapped(best_scales(channels, measured), channels)
    scales = 2 ** scales.log2().round() if is_rough else scales
    of_node = {node: scales[numbers] for node, numbers in channels.numbers.items()}
    for excitation in channels.excitations:
        x, factor, product = excitation.x, excitation.factor, excitation.product
        ratios = _vector(of_node[x] / of_node[product], product, 1)
        product.replace_input_with(factor, insert_depthwise(product, factor, ratios, torch.zeros_like(ratios)))
    for gate in channels.gates:
        _restore_for_gate(gate, of_node)
        if "floor" in gate.x.meta and gate.x in measured:
            gate.x.meta["floor"] = -float((measured[gate.x].low / of_node[gate.x]).max())
        elif "floor" in gate.x.meta:
            gate.x.meta["floor"] /= float(of_node[gate.x].min())
    for layer in channels.layers:
        layer.scale_input(_vector(of_node[layer.input], layer.input, layer.axis))
        layer.scale_result(1 / _vector(of_node[layer.node], layer.node, layer.axis).double())
        del layer.node.meta["precise"]  # no later change needs its memory
    for norm in channels.norms:
        _scale_norm(norm, of_node)
    for node, constant, numbers in channels.constants:
        node.replace_input_with(constant, new_constant(node, constant.meta["constant"] / scales[numbers]))
    for norm in channels.norms:
        _keep_apart(norm)
    network.graph.eliminate_dead_code()
    return network


def note_floors(network: Network) -> None:
    """Note on the input of each gated activation the value under which it is shut, so that none need be held."""
    grid = torch.arange(-16, 0.25, 0.25)
    for gate in find_gates(network):
        opening = functools.reduce(lambda value, step: call(step, lambda _: value), gate.steps, grid)
        shut = int(((grid * opening).abs() < _SHUT).cumprod(0).sum())
        if shut and set(gate.x.users) == {gate.steps[0], gate.product}:
            gate.x.meta["floor"] = float(grid[shut - 1])


def _snapped(scales: Tensor, channels: ChannelGroups) -> Tensor:
    """In front of a layer norm, scales are undone by a product, whose factors must survive being quantized."""
    scales = scales.clone()
    for norm in channels.norms:
        numbers = channels.numbers[norm.all_input_nodes[0]]
        step = scales[numbers].max() / _LEVELS
        scales[numbers] = (scales[numbers] / step - 1e-3).ceil().clamp(min=1) * step
    scales[FIXED] = 1
    return scales


def _vector(scale: Tensor, node: fx.Node, axis: int) -> Tensor:
    """Return a node's scale for each position along the one axis on which it varies."""
    rows = scale.movedim(axis, 0).reshape(scale.shape[axis], -1)
    return rows[:, 0].expand(node.meta["shape"][axis])


def _restore_for_gate(gate: Gate, of_node: dict[fx.Node, Tensor]) -> None:
    entry = gate.steps[0]
    scale = of_node[gate.x]
    if scale.numel() > scale.shape[1]:  # it varies along another axis than the channels'
        entry.replace_input_with(gate.x, insert(entry, aten.mul.Tensor, gate.x, scale))
        return
    is_hard = [kind_of(step) for step in gate.steps] == ["hardsigmoid"]
    if is_hard and Layer.of(gate.x) and len(gate.x.users) == 2:
        # x * hardsigmoid(x) is x / 6 * relu6(x + 3), and all of that but the product is fused into convolutions.
        of_node[gate.x] = scale * 6
        factors = _vector(scale * 6, gate.x, 1)
        restored = insert_depthwise(entry, gate.x, factors, torch.full_like(factors, 3))
        entry.replace_all_uses_with(insert(entry, aten.hardtanh.default, restored, 0.0, 6.0))
    elif (scale != 1).any():
        factors = _vector(scale, gate.x, 1)
        entry.replace_input_with(gate.x, insert_depthwise(entry, gate.x, factors, torch.zeros_like(factors)))


def _scale_norm(norm: fx.Node, of_node: dict[fx.Node, Tensor]) -> None:
    x = norm.all_input_nodes[0]
    if (of_node[x] != 1).any():
        restored = insert(norm, aten.mul.Tensor, x, _vector(of_node[x], x, -1))
        norm.update_arg(0, restored)
        if layer := _only_maker(x):  # a converter folds the product into it, which must not become part of the norm
            restored.meta["origin"] = layer.node.meta["origin"]
    for position, name in ((2, "weight"), (3, "bias")):
        if (value := constant_of(arguments(norm)[name])) is not None:
            set_constant(norm, position, value / _vector(of_node[norm], norm, -1))


def _keep_apart(norm: fx.Node) -> None:
    """A converter would fold a norm's weights into the layers that read it, and so undo the scales between them.

    So the norm computes half of its result, and adds that to itself, which no converter folds.
    """
    readers = list(norm.users)
    given = arguments(norm)
    constants = {place: constant_of(given[name]) for place, name in ((2, "weight"), (3, "bias")) if given[name]}
    if not (any(map(Layer.of, readers)) and given["weight"]) or any(value is None for value in constants.values()):
        return
    for position, value in constants.items():
        set_constant(norm, position, torch.as_tensor(value) / 2)
    with norm.graph.inserting_after(norm):
        whole = norm.graph.call_function(aten.add.Tensor, (norm, norm))
    whole.meta = dict(norm.meta)
    for reader in readers:
        reader.replace_input_with(norm, whole)


def _only_maker(node: fx.Node) -> Layer | None:
    """Return the layer whose result this is, in whatever order of axes, if nothing else reads that."""
    while kind_of(node) in ("permute", "clone") and len(node.users) == 1:
        node = node.all_input_nodes[0]
    return Layer.of(node) if len(node.users) == 1 else None


def without_leaky_relus(original: Network, origins: Collection[ModelOperator]) -> Network:
    """Write those leaky ReLUs and PReLUs as ``maximum(x, slope * x)``, for a quantizer that leaves them in float."""
    network = original.copy()
    for node in network.nodes:
        kind = kind_of(node)
        if kind not in ("leaky_relu", "prelu") or not is_activation(node) or node.meta["origin"] not in origins:
            continue
        given = arguments(node)
        slopes = constant_of(given["weight"]) if kind == "prelu" else torch.tensor([given["negative_slope"]])
        if slopes is not None and slopes.max() <= 1 and rank_of(node) == 4:
            slopes = slopes.float().flatten().expand(node.meta["shape"][1])
            lowered = insert_depthwise(node, given["self"], slopes, torch.zeros_like(slopes))
            node.replace_all_uses_with(insert(node, aten.maximum.default, given["self"], lowered))
    network.graph.eliminate_dead_code()
    return network
