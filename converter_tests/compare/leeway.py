"""What PyTorch's own results excuse, value by value, when it computes the same thing with other rounding."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from . import metrics
from .tolerance import Tolerance

WIDENING = 4.0  # times as far as rounding moves a value in PyTorch
PROBE_WIDENING = 16.0  # a probe is our choice, so it gets the benefit of more doubt
STEP_WIDENING = 2.0  # times as far as a value moves when near-ties go the other way
WIDEST = 1e-2  # in units of the output's scale: the most that an output gets as a whole


@dataclass(frozen=True)
class Rerun:
    """PyTorch's outputs for one input once more."""

    outputs: Sequence[np.ndarray]
    steps: bool = False  # near-ties at roundings, comparisons and sorts were decided otherwise
    optional: bool = False  # it only refines the reruns before it, so it cannot excuse a gross error


class Leeway:
    """How far each value of one output moves over the reruns of one input."""

    def __init__(self, expected: np.ndarray, probe: bool) -> None:
        self.expected = expected
        self.changes_shape = False
        self._probe = probe
        self._noise = np.zeros(expected.shape)
        self._jumps = np.zeros(expected.shape)
        self._seen: list[np.ndarray] = []

    def add(self, again: np.ndarray, steps: bool) -> None:
        if again.shape != self.expected.shape:
            self.changes_shape = True
        elif metrics.is_float(self.expected):
            if again.dtype.kind == self.expected.dtype.kind == "f":
                # A mask of finfo(x.dtype).min is another number in float64, but has not moved.
                largest = np.finfo(self.expected.dtype).max
                again = np.where(np.isinf(again), again, np.clip(metrics.wide(again), -largest, largest))
            moved = self._jumps if steps else self._noise
            np.maximum(moved, metrics.errors(self.expected, again), out=moved)
        else:
            self._seen.append(again)

    def allowed(self, plain: Tolerance) -> np.ndarray:
        """The error that each float may have."""
        noise = (PROBE_WIDENING if self._probe else WIDENING) * self._noise
        # Noise that is everywhere may spare a value by chance. The median is not swayed by a few that jump.
        live = noise[(self.expected != 0) & np.isfinite(noise)]
        typical = float(np.median(live)) if live.size else 0.0
        everywhere = typical if self._probe else np.minimum(typical, WIDEST * plain.scale)
        return np.maximum(np.maximum(plain.allowed, everywhere), noise) + STEP_WIDENING * self._jumps

    def excuses(self, actual: np.ndarray) -> np.ndarray:
        """Where PyTorch itself gives this other integer, or gives so many that they must be tied."""
        if not self._seen:
            return np.zeros(actual.shape, bool)
        values = np.sort(np.stack([self.expected, *self._seen]), axis=0)
        distinct = 1 + (values[1:] != values[:-1]).sum(axis=0)
        return np.asarray((values == actual).any(axis=0) | (distinct > 2))
