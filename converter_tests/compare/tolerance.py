"""How far a float may be from PyTorch's before anybody asks why."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from . import metrics

RTOL = 1e-4
ATOL = 1e-4  # in units of the output's scale
OF_VARYING = 3e-3  # the most that is allowed, in units of the part of the output that depends on the input
# For an operator's sample, whose inputs are of order 1 and whose output may be a single tiny value with no scale of its
# own. This is four steps of float32 at 1, which covers log(1 + x) in place of log1p(x), or sin(pi) in place of 0.
SAMPLE_FLOOR = 5e-7
_LENT = 10  # times a probe's own scale, or 1: the most that it gets from a louder first input
_FINEST = 8  # steps of the output's own float type: no offset tightens a tolerance further


@dataclass(frozen=True)
class Rule:
    rtol: float | None = None
    atol: float | None = None  # absolute, and never widened on an ordinary input
    unordered: bool = False
    needs_variation: bool = (
        True  # an output that does not tell the inputs apart is blind. An operator's may be constant
    )
    row_axes: tuple[tuple[str, int], ...] = ()  # as the model declares them, by output; "" for all the others
    floor: float = 0.0  # an error that is always allowed, unless `atol` is given


@dataclass(frozen=True)
class Usual:
    """What one output is like over all the inputs."""

    first: np.ndarray  # its value on the first input
    scale: np.ndarray  # of that value
    varying: float  # the RMS of the part that depends on the input; 0 where that is unknown


@dataclass(frozen=True)
class Tolerance:
    """For one output on one input. Each array broadcasts against the output."""

    scale: np.ndarray
    rtol: float
    atol: np.ndarray
    allowed: np.ndarray  # the error that each value may have


def usual(ordinary: Sequence[np.ndarray], probed: Sequence[np.ndarray] = ()) -> Usual | None:
    """From one output's values on the ordinary inputs and on the probes. None unless they are floats."""
    first = ordinary[0]
    if not metrics.is_float(first):
        return None
    varying = max((_distance(first, later) for later in ordinary[1:8]), default=0.0)
    if probed:  # The ordinary inputs may be much alike, as the frames of a video are.
        varying = max(varying, float(np.median([_distance(first, later) for later in probed[:8]])))
    return Usual(first, metrics.scale_of(first), varying / math.sqrt(2))


def _distance(first: np.ndarray, later: np.ndarray) -> float:
    """The RMS of a difference, from an even sample of the values."""
    if first.shape != later.shape or not first.size:
        return 0.0
    step = first.size // 50_000 + 1
    apart = metrics.errors(first.ravel()[::step], later.ravel()[::step])
    return float(np.sqrt(np.mean(np.square(np.where(apart < 1e100, apart, 0.0)))))


def tolerance(expected: np.ndarray, rule: Rule, usually: Usual | None = None, probe: bool = False) -> Tolerance:
    scale = usually.scale if usually and usually.first is expected else metrics.scale_of(expected)
    growth = 1.0
    if probe and usually:
        # Runtimes approximate functions to an absolute error, so an output near zero has no scale of its own.
        floor = usually.scale if usually.first.shape == expected.shape else usually.scale.min()
        floor = np.minimum(floor, _LENT * np.maximum(scale, 1))
        scale = np.maximum(scale, floor) if expected.any() else np.asarray(floor)
        growth = max(1.0, float(scale.max() / usually.scale.max()))
    step = metrics.resolution(expected)
    rtol = max(RTOL, step) if rule.rtol is None else rule.rtol
    atol = np.asarray(ATOL * scale if rule.atol is None else rule.atol * growth)
    size = np.abs(metrics.wide(metrics.zeroed(expected, np.isfinite(expected))))
    allowed = atol + rtol * size
    if usually and rule.rtol is None and rule.atol is None and not rule.unordered:
        # A large constant offset must not hide the part that varies.
        finest = _FINEST * step * (size + scale)
        if usually.varying > 10 * _FINEST * step * float(usually.scale.min()):
            varying = max(usually.varying, _distance(usually.first, expected)) if probe else usually.varying
            if usually.first.shape == expected.shape:
                allowed = np.minimum(allowed, np.maximum(OF_VARYING * varying, finest))
    if rule.floor and rule.atol is None:
        atol = np.maximum(atol, rule.floor)
        allowed = np.maximum(allowed, rule.floor)
    return Tolerance(scale, rtol, atol, np.asarray(allowed))


# What PyTorch's own results excuse, value by value, when it computes the same thing in another valid way.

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


@dataclass(frozen=True)
class Reach:
    """It stands among the reruns: those that follow cannot excuse an error that is larger than this."""

    tolerances: float
    share: float = 0.0  # of the values, which the error must exceed too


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
