"""How sure a loss is that was measured on a sample of inputs.

The inputs are dealt into groups, and the loss is computed again without each group in turn (a jackknife). That works
for any metric, keeps the two sides paired, and needs only each group's sums.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

GROUPS = 20
_CONFIDENCE = 0.95  # of each bound by itself


@dataclass(frozen=True)
class Interval:
    value: float
    low: float
    high: float


def interval(inputs: int, loss_without: Callable[[int | None], float]) -> Interval:
    """`loss_without(group)` leaves out the inputs whose number, modulo `GROUPS`, is that. None leaves out nothing."""
    value = loss_without(None)
    # Inputs on which a file fails outright can be this common, and yet none be among those that were tried.
    unseen = 1 - (1 - _CONFIDENCE) ** (1 / inputs)
    again = [loss_without(group) for group in range(min(inputs, GROUPS))] if inputs > 1 else []
    again = [one for one in again if math.isfinite(one)]
    if len(again) < 2:
        return Interval(value, min(value, 0.0), max(value, 0.0) + unseen)
    reach = float(special.stdtrit(len(again) - 1, _CONFIDENCE) * np.std(again) * math.sqrt(len(again) - 1))
    return Interval(value, value - reach, max(value + reach, 0.0) + unseen)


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
