"""Chooses each tensor's range, between rounding too coarsely and clipping too much, by the noise in the outputs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, fx

from .network import Network, kind_of
from .noise import Range, Reference, useful_range

_BINS = 4096
_COARSE = 8  # bins that are taken together for clipping
_MOST_ROOM = 2.0  # times the observed range
_ENDS = 2 ** torch.linspace(1, -2, 25, dtype=torch.float64)  # that are tried, as multiples of the observed ones
# Clipped values lie side by side and err the same way, so they harm more than as much random noise.
_CLIPPING = 3.0
# Other inputs bring larger values. These shares of them are taken to lie 0, 1 and 2 steps further out in the tail.
_FURTHER = (0.8, 0.15, 0.05)
# Behind a saturated gate the gradient is zero, and yet clipping would move the gate. Then all errors count alike.
_LEAST_HARM = 1e-40
_SLIGHT = 0.25  # of the mean tensor's noise. One that makes less is not clipped, and gets more room
_BOUNDED = ("sigmoid", "hardsigmoid", "tanh", "hardtanh", "relu6", "softmax", "_softmax")


@dataclass
class _Histogram:
    """What an error costs at each place of a tensor's observed range."""

    node: fx.Node
    observed: Range
    harm: Tensor = field(default_factory=lambda: torch.zeros(_BINS, dtype=torch.float64))  # of random errors
    slopes: list[Tensor] = field(default_factory=list)  # for each input, the effect of one error on all values there
    peaks: list[Tensor] = field(default_factory=list)  # each input's own ends, as magnitudes

    def add(self, value: Tensor, gradient: Tensor) -> None:
        low, high = self.observed
        bins = value.sub(low).mul_(_BINS / (high - low)).clamp_(0, _BINS - 1).short().flatten()
        # A value's gradient on one input says little about such a value on another, so the mean counts as much.
        harm = gradient.square()
        self.harm += torch.bincount(bins, harm.add_(harm.mean()).flatten(), _BINS)
        self.harm += _LEAST_HARM * torch.bincount(bins, minlength=_BINS).double()
        self.slopes.append(torch.bincount(bins, gradient.mul(value != 0).flatten(), _BINS))  # a zero is held exactly
        self.peaks.append(torch.stack([-value.min().clamp(min=useful_range(self.node)[0]), value.max()]))

    def best(self) -> Range:
        limits = with_room(self.node, self.observed, _MOST_ROOM)
        lows, highs = ((end * _ENDS).clamp(*limits).unique() for end in self.observed)
        under, over = self._clipping(lows, highs, limits)
        ranges = torch.cartesian_prod(lows, highs).reshape(-1, 2)
        low, high = ranges[((under[:, None] + over).flatten() + self._rounding(ranges)).argmin()].tolist()
        return low, high

    def rounding(self, limits: Range) -> float:
        return float(self._rounding(torch.tensor([limits], dtype=torch.float64)))

    def _clipping(self, lows: Tensor, highs: Tensor, limits: Range) -> tuple[Tensor, Tensor]:
        edges = torch.linspace(*self.observed, _BINS // _COARSE + 1, dtype=torch.float64)
        harm = _CLIPPING * self.harm.reshape(-1, _COARSE).sum(1)
        # A step in the tail is the mean factor by which the largest quarter of the inputs' ends exceeds the next.
        top = torch.stack(self.peaks).sort(0, descending=True).values[: len(self.peaks) // 4 + 1].clamp(min=1e-30).log()
        down, up = (top[:-1] - top[-1]).mean(0).nan_to_num(0).exp().clamp(max=_MOST_ROOM)
        under = torch.zeros_like(lows)
        over = torch.zeros_like(highs)
        for steps, share in enumerate(_FURTHER):
            under += share * (lows[:, None] - (edges[:-1] * down**steps).clamp(*limits)).relu().square() @ harm
            over += share * ((edges[1:] * up**steps).clamp(*limits) - highs[:, None]).relu().square() @ harm
        return under, over

    def _rounding(self, ranges: Tensor) -> Tensor:
        """Values that lie within a step of one another all err the same way, which can harm far more than chance."""
        steps = (ranges.diff().float() / 255).clamp(min=1e-30)
        edges = torch.linspace(*self.observed, _BINS + 1)
        middles = (edges[1:] + edges[:-1]) / 2
        effects = ((middles / steps).round_().mul_(steps).sub_(middles)) @ torch.stack(self.slopes).float().T
        return steps.flatten().double().square() / 12 * self.harm.sum() + effects.double().square().sum(1)


def best_ranges(network: Network, observed: Mapping[fx.Node, Range], reference: Reference) -> dict[fx.Node, Range]:
    ranges = {node: _within(own, useful_range(node)) for node, own in observed.items()}
    histograms = {node: _Histogram(node, own) for node, own in ranges.items() if own[1] > own[0]}
    for node, value, gradient in reference.gradients(network, histograms):
        if value.numel():
            histograms[node].add(value, gradient)
    best = {node: own.best() for node, own in histograms.items() if own.peaks}
    slight = _SLIGHT * sum(histograms[node].rounding(own) for node, own in best.items()) / max(len(best), 1)
    for node, own in best.items():
        whole = min(own[0], ranges[node][0]), max(own[1], ranges[node][1])
        wider = (with_room(node, whole, factor) for factor in (_MOST_ROOM, math.sqrt(_MOST_ROOM), 1))
        ranges[node] = next((one for one in wider if histograms[node].rounding(one) <= slight), own)
    return ranges


def with_room(node: fx.Node, limits: Range, factor: float) -> Range:
    """Return a range that holds larger values than were seen, unless the operator itself sets the limits."""
    if kind_of(node) in _BOUNDED or node.op == "placeholder":
        return limits
    return _within((limits[0] * factor, limits[1] * factor), useful_range(node))


def _within(observed: Range, limits: Range) -> Range:
    return max(min(observed[0], 0), limits[0]), min(max(observed[1], 0), limits[1])
