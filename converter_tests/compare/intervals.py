"""How sure a loss is that was measured on a sample of inputs.

The inputs are dealt into groups, and the loss is computed again without each group in turn (a jackknife). That works
for any metric, keeps the two sides paired, and needs only each group's sums.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np
import scipy
from numpy.typing import ArrayLike

GROUPS = 20
_CONFIDENCE = 0.95  # of each bound by itself
_DEVIATIONS = NormalDist().inv_cdf(_CONFIDENCE)  # standard deviations in a margin
# An estimate without labels may be off by this share of itself, and by this much more, however many inputs it has.
_BIAS = 0.6
_LEAST_BIAS = 0.003
_LARGE = 0.25  # for a loss this large, that share is only half as much
_LABELS_VARY = 2.0  # a loss on labels varies this many times as much as the estimate without them
_MOST_INPUTS = 100_000

Loss = Callable[
    [int | None], float
]  # it leaves out the inputs whose number, modulo `GROUPS`, is that. None is no group


@dataclass(frozen=True)
class Interval:
    """A loss with its margins."""

    value: float
    inputs: int
    chance: float  # the margin on each side that comes from having only so many inputs
    chance_of_labels: float  # the same, if nothing but labels told the loss
    below: float = 0.0  # the margins that come from having no labels, which no number of inputs narrows
    above: float = 0.0

    @property
    def low(self) -> float:
        return self.value - math.hypot(self.chance, self.below)

    @property
    def high(self) -> float:
        return self.value + math.hypot(self.chance, self.above)

    def inputs_to_clear(self, line: float, with_labels: bool) -> int | None:
        """Return about how many inputs would put the whole interval on one side of the line, if any number would."""
        bias = 0.0 if with_labels else self.below if line < self.value else self.above
        room = (line - self.value) ** 2 - bias**2
        chance = self.chance_of_labels if with_labels else self.chance
        if room <= 0:
            return None
        needed = self.inputs * max(chance**2 / room, 1.5)
        step = 10 ** math.floor(math.log10(needed))
        return step * math.ceil(needed / step) if needed <= _MOST_INPUTS else None


def unseen_share(inputs: int) -> float:
    """Inputs of some kind can be this common, and yet none be among those that were tried."""
    return float(1 - (1 - _CONFIDENCE) ** (1 / inputs))


def interval(inputs: int, loss: Loss) -> Interval:
    """Return a loss that was measured on labels."""
    value = loss(None)
    again = [loss(group) for group in range(min(inputs, GROUPS))] if inputs > 1 else []
    again = [one for one in again if math.isfinite(one)]
    if len(again) < 2:
        return Interval(value, inputs, abs(value), abs(value))
    chance = float(scipy.special.stdtrit(len(again) - 1, _CONFIDENCE) * np.std(again) * math.sqrt(len(again) - 1))
    return Interval(value, inputs, chance, chance)


def estimated(inputs: int, loss: Loss) -> Interval:
    """Return a loss that was measured on a stand-in for labels."""
    found = interval(inputs, loss)
    size = abs(found.value)
    bias = _BIAS * size / (1 + size / _LARGE) + _LEAST_BIAS * bool(size)
    return replace(found, chance_of_labels=_LABELS_VARY * found.chance, below=bias, above=bias)


def narrowed(inputs: int, on_labels: Loss, estimate: Loss) -> Interval:
    """Return a loss from both, each weighted by how far it can be trusted.

    The estimate is steady but biased, and the labels are unbiased but vary. With many inputs only the labels count.
    """
    on_labels, estimate = functools.cache(on_labels), functools.cache(estimate)
    alone = interval(inputs, on_labels)
    gap = interval(inputs, lambda without: on_labels(without) - estimate(without))
    if not (math.isfinite(gap.value) and gap.chance):
        return alone
    proven = _DEVIATIONS**2 * (gap.value**2 - gap.chance**2)  # where the labels contradict the estimate
    bias_squared = max(estimated(inputs, estimate).above ** 2, _LEAST_BIAS**2, proven)
    trust = bias_squared / (bias_squared + gap.chance**2)
    blend = interval(inputs, lambda without: trust * on_labels(without) + (1 - trust) * estimate(without))
    chance = math.hypot(blend.chance, (1 - trust) * math.sqrt(bias_squared))
    return replace(blend, chance=chance, chance_of_labels=alone.chance)


class Tally:
    """Sums of some numbers for each input, kept by group."""

    def __init__(self) -> None:
        self.inputs = 0
        self._sums: dict[int, np.ndarray] = {}

    def add(self, numbers: ArrayLike) -> None:
        group = self.inputs % GROUPS
        self._sums[group] = self._sums.get(group, 0.0) + np.asarray(numbers, np.float64)
        self.inputs += 1

    def total(self, without: int | None = None) -> np.ndarray:
        return np.asarray(np.sum([sums for group, sums in self._sums.items() if group != without], axis=0))


def ratio(part: float, whole: float) -> float:
    """NaN where there is no whole."""
    return float(part / whole) if whole else math.nan
