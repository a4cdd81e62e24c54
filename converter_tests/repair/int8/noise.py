"""How much noise a file has in its outputs, and how much of that comes from each tensor.

The outputs are summed with random signs, and PyTorch gives the gradient of that sum at every tensor. The square of the
gradient is then, on average, the noise that an error there makes in the outputs. So a few passes measure all layers.
"""

import contextlib
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from ...compare import metrics
from ...compare.parts import Slices, narrow_parts
from ...core.sample import Outputs
from .network import Inputs, Network, is_activation, kind_of

Range = tuple[float, float]
Rounding = Callable[[Tensor], Tensor]

_BEST = 100.0  # dB, past which all is alike
_SATURATED = {"sigmoid": (-7.0, 7.0), "hardsigmoid": (-3.0, 3.0), "tanh": (-4.0, 4.0), "gelu": (-4.0, math.inf)}


@dataclass(frozen=True)
class _Part:
    """An output, or the narrow channels of one, such as scores beside boxes in pixels."""

    place: int
    slices: Slices | None
    power: float  # of what it varies by, for each input

    def of(self, calls: Sequence[Outputs]) -> list[np.ndarray]:
        arrays = [outputs[self.place] for outputs in calls]
        return self.slices.of(arrays) if self.slices else arrays


class Reference:
    """PyTorch's outputs for the inputs that the search measures on. The parts of the outputs count alike."""

    def __init__(self, samples: Sequence[Inputs], expected: Sequence[Outputs], unordered: Collection[int] = ()) -> None:
        """Of the `unordered` outputs, such as chosen boxes, a file may have other rows. Only their values count."""
        self.samples = samples
        self._unordered = unordered
        self._expected = expected = [self._comparable(outputs, outputs) for outputs in expected]
        self._parts = []
        for place in range(len(expected[0])):
            arrays = [metrics.unmasked(outputs[place]) for outputs in expected]
            for slices in (None, *(narrow for narrow, _ in narrow_parts(arrays) if place not in unordered)):
                power = metrics.power(metrics.centred(slices.of(arrays) if slices else arrays)) / len(expected)
                self._parts += [_Part(place, slices, power)] if power else []
        # Integers, such as a mask's classes, count only where there is nothing finer.
        floats = [part for part in self._parts if metrics.is_float(expected[0][part.place])]
        self._parts = floats or self._parts

    def _comparable(self, outputs: Outputs, expected: Outputs) -> Outputs:
        arrays = list(outputs)
        for place in self._unordered:
            largest_first = np.sort(arrays[place], axis=None)[::-1][: expected[place].size]
            arrays[place] = np.pad(largest_first, (0, expected[place].size - largest_first.size))
        return arrays

    def snr(self, actual: Sequence[Outputs]) -> float:
        """Return a file's signal-to-noise ratio in dB.

        The noise is the mean of each input's amplitude. That of their powers would be at the mercy of one odd input.
        """
        actual = list(map(self._comparable, actual, self._expected))
        noises = np.zeros(len(actual))
        for part in self._parts:
            errors = map(metrics.errors_past_masks, part.of(self._expected), part.of(actual))
            noises += [metrics.power([error]) / part.power / len(self._parts) for error in errors]
        return float(np.clip(metrics.decibels(1.0, np.sqrt(noises).mean() ** 2), -_BEST, _BEST))

    def gradients(self, network: Network, nodes: Collection[fx.Node]) -> Iterator[tuple[fx.Node, Tensor, Tensor]]:
        """For each input, yield each of the nodes with its value and its gradient."""
        generator = torch.Generator().manual_seed(0)
        for inputs in self.samples:
            values, gradients = self._backward(network, nodes, inputs, generator)
            is_lost = all(gradient is None for gradient in gradients)  # as behind an argmax. Then all count alike
            for (node, value), gradient in zip(values.items(), gradients, strict=True):
                value = value.detach().nan_to_num()
                if gradient is None:
                    signs = torch.randn(value.shape, generator=generator)
                    gradient = signs * is_lost / value.norm().clamp(min=1e-20)
                yield node, value, gradient.nan_to_num(0, 0, 0)

    @torch.enable_grad()
    def _backward(
        self, network: Network, nodes: Collection[fx.Node], inputs: Inputs, generator: torch.Generator
    ) -> tuple[dict[fx.Node, Tensor], Sequence[Tensor | None]]:
        seen: dict[fx.Node, Tensor] = {}

        def observe(node: fx.Node, values: dict[fx.Node, Any]) -> None:
            if node in nodes and is_activation(node):
                seen[node] = values[node] if values[node].requires_grad else values[node].requires_grad_()

        outputs = network.run(inputs, observe)
        total = torch.zeros(())
        for part in self._parts:
            output = outputs[part.place]
            if part.slices:
                output = output.index_select(part.slices.axis, torch.tensor(part.slices.positions))
            signs = torch.randn(output.shape, generator=generator).sign()
            total = total + (output * signs).sum() / math.sqrt(part.power * len(self._parts))
        with contextlib.suppress(RuntimeError):  # not every operator has a derivative
            return seen, torch.autograd.grad(total, list(seen.values()), allow_unused=True)
        return seen, [None] * len(seen)

    def noise_by_node(self, network: Network, roundings: Mapping[fx.Node, Rounding]) -> dict[fx.Node, float]:
        """Return the power of the noise that rounding each node's result makes, against that of the outputs."""
        sums = dict.fromkeys(roundings, 0.0)
        for node, value, gradient in self.gradients(network, roundings):
            value = value.clamp(*useful_range(node))
            effect = float((gradient * (roundings[node](value) - value)).sum())
            sums[node] += abs(effect) if math.isfinite(effect) else 10 ** (_BEST / 20)
        # The mean magnitude of a normal variable is the root of 2 / pi times its deviation.
        return {node: (total / len(self.samples)) ** 2 * math.pi / 2 for node, total in sums.items()}


def useful_range(node: fx.Node) -> Range:
    """Return the range outside which its readers no longer tell values apart."""
    ends = [_SATURATED.get(kind_of(user), (-math.inf, math.inf)) for user in node.users] or [(-math.inf, math.inf)]
    return max(min(low for low, _ in ends), node.meta.get("floor", -math.inf)), max(high for _, high in ends)


def to_int8(limits: Range) -> Rounding:
    step = max(limits[1] - limits[0], 1e-30) / 255
    return lambda value: (value.clamp(*limits) / step).round() * step


def to_dynamic_int8(value: Tensor) -> Tensor:
    return to_int8((min(float(value.min()), 0), max(float(value.max()), 0)))(value)


def to_float16(value: Tensor) -> Tensor:
    return value.half().float()
