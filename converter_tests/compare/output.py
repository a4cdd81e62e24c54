"""One output on one input: how far it is from PyTorch's, and whether that is too far."""

from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import numpy as np

from ..core.result import OutputResult
from . import metrics
from .tolerance import WIDEST, Leeway, Rule, Usual, tolerance


class Defect(Enum):
    SHAPE = auto()
    DTYPE = auto()
    VALUES = auto()


@dataclass(frozen=True, eq=False)
class Difference:
    figures: OutputResult
    expected: np.ndarray
    actual: np.ndarray
    defect: Defect | None = None  # None if it matches
    badness: np.ndarray | None = None  # where values differ, each one's error in units of its tolerance

    def with_figures(self, **changes: Any) -> "Difference":
        return replace(self, figures=replace(self.figures, **changes))


def compare_output(
    name: str,
    expected: np.ndarray,
    actual: np.ndarray,
    rule: Rule,
    usually: Usual | None = None,
    probe: bool = False,
    leeway: Leeway | None = None,
) -> Difference:
    figures = OutputResult(name, expected.shape, expected.dtype.name)
    if metrics.kind(expected) == "complex" and actual.dtype.kind == "f" and actual.shape == (*expected.shape, 2):
        actual = np.asarray(actual[..., 0] + 1j * actual[..., 1])  # as formats without complex numbers hold them
    if expected.shape != actual.shape:
        return Difference(figures, expected, actual, Defect.SHAPE)
    if metrics.kind(expected) != metrics.kind(actual):
        return Difference(figures, expected, actual, Defect.DTYPE)
    if not expected.size:
        return Difference(figures, expected, actual)
    compared = np.where(leeway.left_out(actual), expected, actual) if leeway else actual
    if metrics.is_float(expected):
        figures, badness = _floats(figures, expected, compared, rule, usually, probe, leeway)
    else:
        figures, badness = _exact(figures, expected, compared, leeway)
    worst = tuple(map(int, np.unravel_index(np.argmax(badness), expected.shape)))
    figures = replace(figures, worst_index=worst, mismatched=int((badness > 1).sum()), widened=bool(figures.excused))
    if not figures.mismatched:
        return Difference(figures, expected, actual)
    if metrics.is_float(expected):
        figures = replace(figures, nans=int((np.isnan(expected) != np.isnan(compared)).sum()))
    return Difference(figures, expected, actual, Defect.VALUES, badness)


def with_plots(figures: OutputResult, expected: np.ndarray, actual: np.ndarray, badness: np.ndarray) -> OutputResult:
    """Add what the report draws of a mismatch."""
    if metrics.kind(expected) == "string":
        return figures
    return replace(
        figures,
        scatter=metrics.scatter(expected, actual, badness),
        error_map=metrics.error_map(badness),
        map_shape=np.atleast_2d(np.squeeze(badness)).shape[-2:],
    )


def _exact(
    result: OutputResult, expected: np.ndarray, actual: np.ndarray, leeway: Leeway | None
) -> tuple[OutputResult, np.ndarray]:
    differs = np.asarray(expected != actual)
    unexplained = differs & ~leeway.reordered(actual) if leeway else differs
    wrong = unexplained & ~leeway.excuses(actual) if leeway else differs
    unstable = bool(2 * (unexplained.sum() - wrong.sum()) > expected.size > 1)
    result = replace(result, rtol=0.0, atol=0.0, excused=int(differs.sum() - wrong.sum()), unstable=unstable)
    if metrics.kind(expected) != "string":
        result = replace(result, max_error=float(metrics.errors(expected, actual).max()))
    return result, wrong * 2.0


def _floats(
    result: OutputResult,
    expected: np.ndarray,
    actual: np.ndarray,
    rule: Rule,
    usually: Usual | None,
    probe: bool,
    leeway: Leeway | None,
) -> tuple[OutputResult, np.ndarray]:
    """The figures, and each error in units of its tolerance."""
    plain = tolerance(expected, rule, usually, probe)
    error = metrics.errors(expected, actual)
    allowed = plain.allowed
    if leeway:
        reordered = (error > allowed) & leeway.reordered(actual, allowed)
        error = np.where(reordered, 0.0, error)
        if probe or rule.atol is None:
            allowed = leeway.allowed(plain)
        rounded = (error > plain.allowed) & (error <= allowed)
        far = rounded & (error > WIDEST * plain.scale)
        excused = int(rounded.sum() + reordered.sum())
        result = replace(result, excused=excused, unstable=bool(2 * far.sum() > expected.size))
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        badness = np.where((error == 0) | np.isinf(allowed), 0.0, error / allowed)
        in_scales = (error / plain.scale).max()
    worst = np.unravel_index(np.argmax(badness), expected.shape)

    def there(values: np.ndarray) -> float:
        return metrics.finite(np.broadcast_to(values, expected.shape)[worst])

    return replace(
        result,
        max_error=metrics.finite(error.max()),
        relative_error=metrics.finite(in_scales),
        scale=there(plain.scale),
        rtol=plain.rtol,
        atol=metrics.finite(there(plain.atol) + max(there(allowed) - there(plain.allowed), 0.0)),
        tolerance=there(allowed),
        in_tolerances=metrics.finite(badness[worst]),
    ), badness
