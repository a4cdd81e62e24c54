"""Chooses the scales of the channels so that rounding makes the least noise in the outputs.

A tensor's step is set by its widest channel, and the noise from a channel grows with the square of that step times the
channel's scale. The sum over all tensors is convex in the logarithms of the scales, so simple steps find its minimum.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from .channels import FIXED, ChannelGroups, only_moves
from .network import Inputs, Network, kind_of
from .noise import Reference, useful_range

# A channel that seldom fires may be far wider on other inputs than on those at hand.
_OF_THE_MEDIAN = 0.3  # no channel is taken to be narrower than this, against the others of its tensor
_OF_THE_WIDEST = 1e-3
_SHARED = 0.05  # of a tensor's mean sensitivity, which each channel is given on top of its own
_POWER = 20  # of the norm that stands for a maximum. It leaves room above the channels that matter little
_STEPS = 300


@dataclass
class Spread:
    """What a tensor's values were, for each of its numbers."""

    high: Tensor
    low: Tensor  # as a magnitude
    halves: Tensor  # the largest magnitude on the even inputs, and on the odd ones
    harm: Tensor  # the noise in the outputs from an error of 1

    @classmethod
    def empty(cls, shape: torch.Size) -> "Spread":
        return cls(torch.zeros(shape), torch.zeros(shape), torch.zeros(2, *shape), torch.zeros(shape))


def spreads(
    network: Network, channels: ChannelGroups, samples: Sequence[Inputs], reference: Reference
) -> dict[fx.Node, Spread]:
    """Measure the tensors that have a scale, and that a file rounds."""
    shapes = {node: own.shape for node, own in channels.numbers.items() if own.any() and _is_rounded(node)}
    shapes |= {one.factor: channels.numbers[one.product].shape for one in channels.excitations}
    found = {node: Spread.empty(shape) for node, shape in shapes.items()}

    def by_number(node: fx.Node, values: Tensor, reduce: Any) -> Tensor:
        axes = [axis for axis, size in enumerate(shapes[node]) if size == 1]
        return (reduce(values, axes, keepdim=True) if axes else values).nan_to_num(0, 0, 0)

    def observe(half: int, node: fx.Node, values: dict[fx.Node, Any]) -> None:
        if node in found and values[node].numel():
            own = found[node]
            high = by_number(node, values[node], torch.amax)
            low = -by_number(node, values[node], torch.amin).clamp(min=useful_range(node)[0])
            own.high, own.low = own.high.maximum(high), own.low.maximum(low)
            own.halves[half] = own.halves[half].maximum(high.maximum(low))

    with torch.no_grad():
        for place, inputs in enumerate(samples):
            network.run(inputs, functools.partial(observe, place % 2))
    for node, value, gradient in reference.gradients(network, found):
        found[node].harm += by_number(node, gradient.mul(value != 0).square_(), torch.sum)  # a zero is held exactly
    return found


def _is_rounded(node: fx.Node) -> bool:
    """What a ReLU drops is never stored, and what is only moved keeps the step that it had."""
    is_fused = all(kind_of(user) == "relu" for user in node.users)
    return not is_fused and (not only_moves(node) or len(node.all_input_nodes) > 1)


def best_scales(channels: ChannelGroups, measured: Mapping[fx.Node, Spread]) -> Tensor:
    """Return the scale of each number."""
    # An excitation's factor is divided by the scale of the product, and multiplied by that of the other factor.
    ratios = {one.factor: (one.product, one.x) for one in channels.excitations}
    rows = []
    for place, (node, spread) in enumerate(item for item in measured.items() if (item[1].high + item[1].low).any()):
        over, under = (
            (channels.numbers[one] for one in ratios[node]) if node in ratios else (channels.numbers[node], None)
        )
        columns = (torch.tensor(place), over, torch.tensor(FIXED) if under is None else under, *_steadied(spread))
        rows.append([column.flatten() for column in torch.broadcast_tensors(*columns)])
    logs = torch.zeros(channels.count, dtype=torch.float64)
    if not rows:
        return logs.exp().float()
    tensor, over, under, high, low, harm = map(torch.cat, zip(*rows, strict=True))

    def total(values: Tensor, index: Tensor, count: int) -> Tensor:
        return torch.zeros(count, dtype=torch.float64).index_add_(0, index, values)

    def end(widths: Tensor) -> tuple[Tensor, Tensor]:
        """Return that end of each entry's tensor, and the part of it that is due to the entry."""
        peak = torch.zeros(len(rows), dtype=torch.float64).scatter_reduce_(0, tensor, widths, "amax")[tensor]
        powers = (widths / peak.clamp(min=1e-300)) ** _POWER
        sums = total(powers, tensor, len(rows))[tensor].clamp(min=1)
        reach = peak * sums ** (1 / _POWER)
        return reach, reach * powers / sums

    for _ in range(_STEPS):
        scale = (logs[over] - logs[under]).exp()
        (top, own_top), (bottom, own_bottom) = end(high / scale), end(low / scale)
        noise = harm * scale**2
        # What an entry gains if its scale shrinks, and what its tensor gains if it grows.
        shrinking = (top + bottom) ** 2 * noise
        growing = (top + bottom) * (own_top + own_bottom) * total(noise, tensor, len(rows))[tensor]
        up = total(growing, over, channels.count) + total(shrinking, under, channels.count)
        down = total(shrinking, over, channels.count) + total(growing, under, channels.count)
        logs += ((up.log() - down.log()) / (_POWER + 2)).nan_to_num(0, 0, 0).clamp(-1, 1) / (2 if ratios else 1)
        logs[FIXED] = 0
    return logs.exp().float()


def _steadied(spread: Spread) -> tuple[Tensor, Tensor, Tensor]:
    """Return its figures, with less trust in the channels that hardly fired or hardly mattered."""
    high, low, harm = spread.high.double(), spread.low.double(), spread.harm.double()
    width = high.maximum(low)
    least = max(_OF_THE_WIDEST * width.max().item(), _OF_THE_MEDIAN * width.median().item())
    high, low = (end.where(width >= least, least * (end.max() > 0)) for end in (high, low))
    width = width.clamp(min=least)
    # As far as the widths differ only by the luck of the inputs, they are drawn towards the widest.
    even, odd = spread.halves.clamp(min=least).log()
    luck = ((even - odd).square().mean() / 2 / width.log().var(correction=0)).nan_to_num(0).clamp(max=1)
    growth = (width.max() / width) ** luck
    high, low, width = high * growth, low * growth, width * growth
    return high, low, harm + (_SHARED * (harm * width**2).mean() + 1e-30) / width**2
