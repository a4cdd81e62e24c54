"""How far a float may be from PyTorch's before anybody asks why."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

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
    size = np.abs(np.nan_to_num(metrics.wide(expected), nan=0, posinf=0, neginf=0))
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
