"""What PyTorch's own results excuse, value by value, when it computes the same thing in another valid way."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from . import metrics
from .tolerance import Rule, Tolerance, tolerance

WIDENING = 4.0  # times as far as rounding moves a value in PyTorch
PROBE_WIDENING = 16.0  # a probe is our choice, so it gets the benefit of more doubt
STEP_WIDENING = 2.0  # times as far as a value moves when near-ties go the other way
WIDEST = 1e-2  # in units of the output's scale: the most that an output gets as a whole


class RerunKind(Enum):
    """How a rerun differs from PyTorch's first answer."""

    ROUNDING = auto()  # it has another precision, or sums in another order
    STEPS = auto()  # near-ties at roundings, comparisons and sorts are decided otherwise
    TIE_ORDER = auto()  # equal keys are sorted in another order. The whole answer is as right as the first
    UNDEFINED = auto()  # what PyTorch leaves undefined is arbitrary, so any value that differs is undefined too
    UNDEFINED_AS_NAN = auto()  # what PyTorch leaves undefined is NaN, which spreads further than a number does


@dataclass(frozen=True)
class Rerun:
    """PyTorch's outputs for one input once more."""

    outputs: Sequence[np.ndarray]
    kind: RerunKind = RerunKind.ROUNDING
    optional: bool = False  # it only refines the reruns before it, so it cannot excuse a gross error


class Leeway:
    """How far each value of one output moves over the reruns of one input."""

    def __init__(self, expected: np.ndarray, probe: bool) -> None:
        self.expected = expected
        self.changes_shape = False
        self.undefined = np.zeros(expected.shape, bool)
        self._probe = probe
        self._reached_by_nan = np.zeros(expected.shape, bool)
        self._noise = np.zeros(expected.shape)
        self._jumps = np.zeros(expected.shape)
        self._orders: list[np.ndarray] = []  # the answers for other orders of ties
        self._integers: list[np.ndarray] = []  # the answers for other rounding, if they are not floats

    def add(self, again: np.ndarray, kind: RerunKind) -> None:
        if again.shape != self.expected.shape:
            self.changes_shape = True
        elif kind is RerunKind.TIE_ORDER:
            self._orders.append(again)
        elif kind is RerunKind.UNDEFINED:
            self.undefined |= metrics.errors(self.expected, again) > 0
        elif kind is RerunKind.UNDEFINED_AS_NAN:
            self._reached_by_nan |= metrics.errors(self.expected, again) > 0
        elif metrics.is_float(self.expected):
            self._add_floats(again, self._jumps if kind is RerunKind.STEPS else self._noise)
        else:
            self._integers.append(np.where(self.has_seen(again), self.expected, again))

    def _add_floats(self, again: np.ndarray, moved: np.ndarray) -> None:
        if again.dtype.kind == self.expected.dtype.kind == "f":
            # A mask of finfo(x.dtype).min is another number in float64, but has not moved.
            largest = np.finfo(self.expected.dtype).max
            again = np.where(np.isinf(again), again, np.clip(metrics.wide(again), -largest, largest))
        errors = metrics.errors(self.expected, again)
        if self._orders:  # a move to where another order of ties leads is allowed for exactly, and widens nothing
            allowed = tolerance(self.expected, Rule()).allowed
            errors = np.where((errors > allowed) & self.has_seen(again, allowed), 0.0, errors)
        np.maximum(moved, errors, out=moved)

    def has_seen(self, values: np.ndarray, allowed: np.ndarray | None = None) -> np.ndarray:
        """Return where some order of ties gives these values, exactly or within what is allowed."""
        seen = np.zeros(values.shape, bool)
        for order in self._orders:
            seen |= order == values if allowed is None else metrics.errors(order, values) <= allowed
        return seen

    def reordered(self, actual: np.ndarray, allowed: np.ndarray | None = None) -> np.ndarray:
        """Return where another order of ties explains the file's values.

        Each value alone may come from some order although no one order gives them all, as when an index is repeated.
        So what all the orders have in common must hold too: the same values overall, or as many different ones.
        """
        seen = self.has_seen(actual, allowed)
        if not self._orders:
            return seen
        orders = np.stack([self.expected, *self._orders])
        varies = (orders != orders[0]).any(axis=0)
        orders = orders[:, varies]
        if not orders.size or not (seen | (actual == self.expected))[varies].all():
            return seen
        nearest = metrics.errors(orders, np.broadcast_to(actual[varies], orders.shape)).argmin(axis=0)
        of_file = np.sort(orders[nearest, np.arange(len(nearest))])  # the file's values, without its rounding
        orders = np.sort(orders, axis=1)
        has_other_values = (orders == orders[0]).all() and not np.array_equal(of_file, orders[0])
        counts = {len(np.unique(order)) for order in orders}
        has_repeats = len(counts) == 1 and len(np.unique(of_file)) < min(counts)
        return np.zeros_like(seen) if has_other_values or has_repeats else seen

    def spread(self, actual: np.ndarray) -> np.ndarray:
        """Return where PyTorch defines a value, and the file has lost it to an undefined one that is NaN there."""
        lost = np.isnan(actual) if metrics.is_float(actual) else actual != self.expected
        return np.asarray(self._reached_by_nan & ~self.undefined & lost)

    def left_out(self, actual: np.ndarray) -> np.ndarray:
        """Return the values that are not compared."""
        return np.asarray(self.undefined | self.spread(actual))

    def allowed(self, plain: Tolerance) -> np.ndarray:
        """Return the error that each float may have."""
        noise = (PROBE_WIDENING if self._probe else WIDENING) * self._noise
        # Noise that is everywhere may spare a value by chance. The median is not swayed by a few that jump.
        live = noise[(self.expected != 0) & np.isfinite(noise)]
        typical = float(np.median(live)) if live.size else 0.0
        everywhere = typical if self._probe else np.minimum(typical, WIDEST * plain.scale)
        return np.maximum(np.maximum(plain.allowed, everywhere), noise) + STEP_WIDENING * self._jumps

    def excuses(self, actual: np.ndarray) -> np.ndarray:
        """Return where PyTorch itself gives this other integer, or gives so many that they must be nearly tied."""
        values = np.sort(np.stack([self.expected, *self._integers]), axis=0)
        distinct = 1 + (values[1:] != values[:-1]).sum(axis=0)
        return np.asarray((values == actual).any(axis=0) | (distinct > 2))
