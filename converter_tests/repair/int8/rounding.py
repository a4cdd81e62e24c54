"""Rounds weights so that their errors cancel in each layer's result, and moves what is left on average into its bias.

The columns of a layer are rounded in turn, and each one's error is handed to the later ones whose inputs go with its
own, as in Frantar and others' GPTQ. Every weight goes to one of the two steps beside it, so that the file can still be
checked against its float file.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx
from torch.nn import functional

from .network import Inputs, Layer, Network, arguments

_STEPS = 127  # on each side of zero
_FARTHEST = 0.95  # steps that a weight may move
_PATCHES = 128  # that are taken from each input of a layer
_DAMPING = 0.03  # of the inputs' mean variance. It keeps a few calibration inputs from being fitted
_WIDEST = 5000  # columns, past which the covariance is too large and only the bias is corrected
_BLOCK = 64  # columns, whose errors are handed on together


class _Moments:
    """The mean and the covariance of what a layer's weights are multiplied with, for each of its groups."""

    def __init__(self, layer: Layer) -> None:
        columns = layer.weight[0].numel()
        self._layer = layer
        self._count = 0
        self._centre = torch.zeros(0)  # a first guess of the mean, without which float32 would lose the covariance
        self._sum = torch.zeros(layer.groups, 1, columns)
        self._products = torch.zeros(layer.groups, columns, columns) if columns <= _WIDEST else None

    def add(self, x: Tensor, generator: np.random.Generator) -> None:
        patches = _patches(self._layer, x, generator).nan_to_num(0, 0, 0)
        if not self._count:
            self._centre = patches.mean(1, keepdim=True)
        patches = patches - self._centre
        self._count += patches.shape[1]
        self._sum += patches.sum(1, keepdim=True)
        if self._products is not None:
            self._products.baddbmm_(patches.mT, patches)

    @property
    def mean(self) -> Tensor:
        return self._centre + self._sum / self._count

    @property
    def covariance(self) -> Tensor | None:
        offset = self._sum / self._count
        return None if self._products is None else self._products / self._count - offset.mT @ offset


def _patches(layer: Layer, x: Tensor, generator: np.random.Generator) -> Tensor:
    """Return some of the windows that a layer sees, by group, window and column."""
    kernel = layer.weight.shape[2:]
    x = x.reshape(-1, *x.shape[layer.axis :])
    if kernel:
        given = arguments(layer.node)
        strides, dilations = ((list(given[name]) * len(kernel))[: len(kernel)] for name in ("stride", "dilation"))
        spans = [dilation * (size - 1) + 1 for dilation, size in zip(dilations, kernel, strict=True)]
        named = {"valid": [0], "same": [span // 2 for span in spans]}
        padding = (named.get(str(given["padding"]), given["padding"]) * len(kernel))[: len(kernel)]
        x = functional.pad(x, [size for size in reversed(padding) for _ in range(2)])
        for axis, (span, stride, dilation) in enumerate(zip(spans, strides, dilations, strict=True)):
            x = x.unfold(2 + axis, span, stride)[..., ::dilation]
        x = x.movedim(1, 1 + len(kernel))
    places = x.shape[: 1 + len(kernel)]
    chosen = np.unravel_index(generator.choice(places.numel(), min(_PATCHES, places.numel()), replace=False), places)
    windows = torch.from_numpy(x.numpy()[chosen])
    return windows.reshape(len(windows), layer.groups, -1).transpose(0, 1).contiguous()


@dataclass(frozen=True)
class Rounded:
    weight: Tensor
    correction: Tensor  # to add to the bias


@torch.no_grad()
def rounded_weights(network: Network, samples: Sequence[Inputs]) -> dict[fx.Node, Rounded]:
    layers = (layer for layer in network.layers() if not layer.is_transposed and layer.weight[0].numel() > 1)
    moments = {layer.node: _Moments(layer) for layer in layers}
    generator = np.random.default_rng(0)

    def observe(node: fx.Node, values: dict[fx.Node, Any]) -> None:
        if node in moments and values[node].numel():
            moments[node].add(values[node.all_input_nodes[0]], generator)

    for inputs in samples:
        network.run(inputs, observe)
    return {node: _round_layer(Layer(node), moments.pop(node)) for node in list(moments)}


def _round_layer(layer: Layer, moments: _Moments) -> Rounded:
    weight = layer.weight.reshape(layer.groups, -1, layer.weight[0].numel())
    step = (weight.abs().amax(2, keepdim=True) / _STEPS).clamp(min=torch.finfo().tiny)
    covariance = moments.covariance
    rounded = step * ((weight / step).round() if covariance is None else _round(weight / step, covariance))
    correction = ((weight - rounded) * moments.mean).sum(2).flatten()
    return Rounded(rounded.reshape(layer.weight.shape), correction)


def _round(weight: Tensor, covariance: Tensor) -> Tensor:
    """`weight` is in steps, by group, row and column."""
    variance = covariance.diagonal(dim1=1, dim2=2)
    # The columns whose errors weigh most go first, while there are still others to take them.
    order = variance.mean(0).argsort(descending=True)
    usual = variance.mean(1).clamp(min=torch.finfo().tiny).reshape(-1, 1, 1)
    damped = covariance[:, order][:, :, order] / usual + _DAMPING * torch.eye(len(order))
    # With damped = U @ U.T for an upper triangle U, column j of U says how much of each earlier error column j takes.
    lower, problems = torch.linalg.cholesky_ex(damped.flip(1, 2))
    if problems.any():
        return weight.round()
    upper = lower.flip(1, 2)
    shares = upper / upper.diagonal(dim1=1, dim2=2).unsqueeze(1)
    exact = weight[:, :, order].mT.contiguous()
    lowest, highest = (exact - _FARTHEST).ceil(), (exact + _FARTHEST).floor()
    errors = torch.zeros_like(exact)
    for start in range(0, len(order), _BLOCK):
        block = slice(start, start + _BLOCK)
        wanted = exact[:, block] + shares[:, :start, block].mT @ errors[:, :start]
        for column in range(start, start + wanted.shape[1]):
            chosen = wanted[:, column - start].round().clamp(lowest[:, column], highest[:, column])
            errors[:, column] = exact[:, column] - chosen
            wanted.addcmul_(shares[:, column, block, None], errors[:, column, None])
    return (exact - errors).round().mT[:, :, order.argsort()]
