"""PyTorch's layers as a file's weights are matched with them, and how a factor is put on one of them."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ...model.flat import to_numpy

PATTERN = 8  # channels, whose factors do not resemble another tensor by chance


@dataclass
class Layer:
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


def layers_of(model: torch.nn.Module) -> list[Layer]:
    """Each weight is listed twice, since its output channels may lie along its first axis or its second."""
    weights = [(name, one) for name, one in model.named_parameters() if one.ndim > 1 and one.numel()]
    return [Layer(name.removesuffix(".weight"), weight, axis) for name, weight in weights for axis in (0, 1)]


class Watcher(TorchFunctionMode):
    """Finds each weight's bias, the batch normalisation that follows its layer, and the range of their result."""

    def __init__(self, layers: Iterable[Layer]) -> None:
        super().__init__()
        self._by_weight = defaultdict(list)
        for layer in layers:
            self._by_weight[id(layer.weight)].append(layer)
        self._last_result: Any = None
        self._last_layers: list[Layer] = []
        self._normalised: tuple[Any, Any] = None, None  # the last layer normalisation's result, and its gains
        self._after_a_norm: list[tuple[Layer, torch.Tensor]] = []
        self.multipliers: list[torch.Tensor] = []  # whatever has one value for each channel, and so might be folded

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        given = (one for one in (*args, *kwargs.values()) if isinstance(one, torch.Tensor))
        self.multipliers += [one for one in given if one.ndim and one.numel() == max(one.shape) >= PATTERN]
        if func is functional.layer_norm and kwargs.get("weight") is not None:
            self._normalised = result, kwargs["weight"]
        if func is functional.batch_norm and args[0] is self._last_result and args[2] is not None:
            gain = kwargs.get("weight")
            shift = kwargs.get("bias")
            for layer in self._last_layers:
                layer.folded = to_numpy((1 if gain is None else gain) / (args[2] + kwargs["eps"]).sqrt())
                layer.last = () if gain is None or shift is None else (gain, shift)
        elif len(args) > 1 and id(args[1]) in self._by_weight and isinstance(result, torch.Tensor):
            self._last_result = result
            self._last_layers = self._by_weight[id(args[1])]
            for layer in self._last_layers:
                layer.last = (layer.weight, *(one for one in args[2:3] if isinstance(one, torch.Tensor)))
                if args[0] is self._normalised[0] and self._normalised[1].shape == layer.shape[1:]:
                    self._after_a_norm.append((layer, self._normalised[1]))
        else:
            return result
        for layer in self._last_layers:
            layer.limits = float(result.min()), float(result.max())
        return result

    def with_norms_folded(self) -> list[Layer]:
        """Return the layers that follow a layer normalisation, as they are once a converter has folded it in."""
        return [replace(layer, column_gains=gains) for layer, gains in self._after_a_norm]


class Clipping(TorchFunctionMode):
    """Keeps a layer's output within its usual range, as a file with quantized activations does."""

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self._layer = layer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        uses = any(one is self._layer.last[0] for one in (*args[1:], *(kwargs or {}).values()))
        return result.clamp(*self._layer.limits) if uses and isinstance(result, torch.Tensor) else result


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
    shapes = ([-1 if place == axis or one.ndim == 1 else 1 for place in range(one.ndim)] for one in tensors)
    return _multiplied(tensors, (torch.from_numpy(factors).view(shape) for shape in shapes))


def jittered(model: torch.nn.Module, share: float) -> contextlib.AbstractContextManager[None]:
    """Each weight is off by about this share of itself."""
    weights = [one for one in model.parameters() if one.ndim > 1 and one.is_floating_point()]
    generator = torch.Generator().manual_seed(0)
    return _multiplied(weights, (1 + share * torch.randn(one.shape, generator=generator) for one in weights))
