"""Moves each channel's values to lie evenly about zero, where the layers that read them can take that back exactly.

Channels that lean to different sides waste up to half of their tensor's range, and one with a large mean nearly all.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from .network import Inputs, Layer, Network, arguments, is_activation, kind_of


@torch.no_grad()
def centre(network: Network, samples: Sequence[Inputs]) -> None:
    @functools.cache
    def is_taken_back(node: fx.Node, axis: int) -> bool:
        return all(_has_no_padding(user, axis) or (_is_sum(user) and is_taken_back(user, axis)) for user in node.users)

    layers = {layer.node: layer for layer in network.layers() if is_taken_back(layer.node, layer.axis)}
    ends: dict[fx.Node, Tensor] = {}

    def observe(node: fx.Node, values: dict[fx.Node, Any]) -> None:
        if node in layers and values[node].numel():
            rows = values[node].movedim(layers[node].axis, 0).reshape(len(layers[node].weight), -1)
            own = torch.stack([rows.amax(1), -rows.amin(1)]).nan_to_num(0, 0, 0)
            ends[node] = own.maximum(ends.get(node, own))

    for inputs in samples if layers else ():
        network.run(inputs, observe)
    offsets: dict[fx.Node, Tensor] = {}  # that have been taken from the results
    for node in network.nodes:
        given = [offsets[one] for one in node.all_input_nodes if one in offsets]
        if given and (layer := Layer.of(node)):
            layer.shift_result(layer.response(given[0]))
        elif given:
            offsets[node] = torch.stack(given).sum(0)
        if node in ends:
            offsets[node] = (ends[node][0] - ends[node][1]).double() / 2
            layers[node].shift_result(-offsets[node])


def _has_no_padding(node: fx.Node, axis: int) -> bool:
    """Whether it is a layer that reads channels on that axis, and none of the zeros that an offset would change."""
    layer = Layer.of(node)
    if layer is None or layer.is_transposed or layer.axis != axis:
        return False
    padding = arguments(node).get("padding", "valid")
    return padding == "valid" or not any(padding)


def _is_sum(node: fx.Node) -> bool:
    operands = node.all_input_nodes
    is_plain = kind_of(node) == "add" and len(operands) == len(node.args) == 2 and not node.kwargs
    return is_plain and all(is_activation(one) and one.meta["shape"] == node.meta.get("shape") for one in operands)
