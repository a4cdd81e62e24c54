"""PyTorch's layers as a file's weights are matched with them, and how a factor is put on one of them."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from ..core.recording import Operation, intercept, record
from .flat import Flat, Tensors, to_numpy

PATTERN = 8  # channels, whose factors do not resemble another tensor by chance


@dataclass
class WeightedLayer:
    name: str
    weight: torch.Tensor
    axis: int  # of its output channels
    folded: np.ndarray | None = None  # the factors of the batch normalisation that follows it
    last: tuple[torch.Tensor, ...] = ()  # the parameters that together scale its output, after that normalisation
    limits: tuple[float, float] = (-math.inf, math.inf)  # of that output
    column_gains: torch.Tensor | None = None  # of the layer normalisation before it, where they count as folded in

    @property
    def shape(self) -> tuple[int, int]:
        return self.weight.shape[self.axis], self.weight.numel() // self.weight.shape[self.axis]

    def rows(self, count: int | None = None) -> np.ndarray:
        rows = self.weight.movedim(self.axis, 0)[:count].flatten(1).float()
        return to_numpy(rows if self.column_gains is None else rows * self.column_gains)


def record_layers(flat: Flat, inputs: Tensors) -> tuple[list[WeightedLayer], list[torch.Tensor]]:
    """Return the layers as one call shows them, and whatever has one value for each channel, and so might be folded.

    Each weight is listed twice, since its output channels may lie along its first axis or its second. One that follows
    a layer normalisation is listed again, as it is once a converter has folded that in.
    """
    by_weight = {
        id(weight): [WeightedLayer(name.removesuffix(".weight"), weight, axis) for axis in (0, 1)]
        for name, weight in flat.model.named_parameters()
        if weight.ndim > 1 and weight.numel()
    }
    multipliers: list[torch.Tensor] = []
    after_a_norm: list[tuple[WeightedLayer, torch.Tensor]] = []
    last_layers: list[WeightedLayer] = []
    last_result: Any = None
    normalised: Any = None  # the last layer normalisation's result
    gains: Any = None  # and its weights

    def observe(operation: Operation, result: Any) -> None:
        nonlocal last_layers, last_result, normalised, gains
        func, args, kwargs = operation.func, operation.args, operation.kwargs
        given = (value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor))
        multipliers.extend(tensor for tensor in given if tensor.ndim and tensor.numel() == max(tensor.shape) >= PATTERN)
        if func is functional.layer_norm and kwargs.get("weight") is not None:
            normalised, gains = result, kwargs["weight"]
        if func is functional.batch_norm and args[0] is last_result and args[2] is not None:
            gain = kwargs.get("weight")
            shift = kwargs.get("bias")
            for layer in last_layers:
                layer.folded = to_numpy((1 if gain is None else gain) / (args[2] + kwargs["eps"]).sqrt())
                layer.last = () if gain is None or shift is None else (gain, shift)
        elif len(args) > 1 and id(args[1]) in by_weight and isinstance(result, torch.Tensor):
            last_result, last_layers = result, by_weight[id(args[1])]
            for layer in last_layers:
                layer.last = (layer.weight, *(bias for bias in args[2:3] if isinstance(bias, torch.Tensor)))
                if args[0] is normalised and gains.shape == layer.shape[1:]:
                    after_a_norm.append((layer, gains))
        else:
            return
        for layer in last_layers:
            layer.limits = float(result.min()), float(result.max())

    flat.evaluate(inputs, mode=lambda: record(observe, functions=True))
    layers = [layer for pair in by_weight.values() for layer in pair]
    return [*layers, *(replace(layer, column_gains=folded) for layer, folded in after_a_norm)], multipliers


def clipping(layer: WeightedLayer) -> contextlib.AbstractContextManager[Any]:
    """Keep a layer's output within its usual range, as a file with quantized activations does."""

    def clip(operation: Operation) -> Any:
        result = operation.run()
        uses = any(value is layer.last[0] for value in (*operation.args[1:], *operation.kwargs.values()))
        return result.clamp(*layer.limits) if uses and isinstance(result, torch.Tensor) else result

    return intercept(clip, functions=True)


@contextlib.contextmanager
def _multiplied(tensors: Sequence[torch.Tensor], factors: Iterable[torch.Tensor]) -> Iterator[None]:
    saved = [tensor.data for tensor in tensors]
    try:
        for tensor, factor in zip(tensors, factors, strict=True):
            tensor.data = tensor.data * factor.to(tensor.dtype)
        yield
    finally:
        for tensor, data in zip(tensors, saved, strict=True):
            tensor.data = data


def scaled(tensors: Sequence[torch.Tensor], axis: int, factors: np.ndarray) -> contextlib.AbstractContextManager[None]:
    shapes = ([-1 if place == axis or tensor.ndim == 1 else 1 for place in range(tensor.ndim)] for tensor in tensors)
    return _multiplied(tensors, (torch.from_numpy(factors).view(shape) for shape in shapes))


def jittered(model: torch.nn.Module, share: float) -> contextlib.AbstractContextManager[None]:
    """Each weight is off by about this share of itself."""
    weights = [tensor for tensor in model.parameters() if tensor.ndim > 1 and tensor.is_floating_point()]
    generator = torch.Generator().manual_seed(0)
    return _multiplied(weights, (1 + share * torch.randn(tensor.shape, generator=generator) for tensor in weights))
