"""One output on one input: its figures, and its problem in words."""

from dataclasses import replace

import numpy as np

from ..core.result import OutputResult
from . import metrics
from .leeway import WIDEST, Leeway
from .tolerance import Rule, Usual, tolerance


def compare_output(
    name: str,
    expected: np.ndarray,
    actual: np.ndarray,
    rule: Rule,
    usually: Usual | None = None,
    probe: bool = False,
    leeway: Leeway | None = None,
    plots: bool = True,
) -> OutputResult:
    result = OutputResult(name, expected.shape, expected.dtype.name)
    if metrics.kind(expected) == "complex" and actual.dtype.kind == "f" and actual.shape == (*expected.shape, 2):
        actual = np.asarray(actual[..., 0] + 1j * actual[..., 1])  # as formats without complex numbers hold them
    if expected.shape != actual.shape:
        return replace(result, problem=f"has shape {actual.shape}, but {expected.shape} is expected")
    if metrics.kind(expected) != metrics.kind(actual):
        return replace(result, problem=f"has dtype {actual.dtype.name}, but {expected.dtype.name} is expected")
    if not expected.size:
        return result
    if metrics.is_float(expected):
        result, badness = _floats(result, expected, actual, rule, usually, probe, leeway)
    else:
        result, badness = _exact(result, expected, actual, leeway)
    worst = tuple(map(int, np.unravel_index(np.argmax(badness), expected.shape)))
    result = replace(result, worst_index=worst, mismatched=int((badness > 1).sum()), widened=bool(result.excused))
    if not result.mismatched:
        return result
    problem = (
        f"differs in {result.mismatched} of {expected.size} values; worst at {list(worst)}: "
        f"{actual[worst]!s} where {expected[worst]!s} is expected"
    )
    if metrics.is_float(expected):
        off = metrics.errors(np.asarray(expected[worst]), np.asarray(actual[worst]))
        terms = f"rtol={result.rtol:g}, atol={result.atol:.3g}"
        if (result.tolerance or 0) < 0.99 * ((result.atol or 0) + (result.rtol or 0) * abs(complex(expected[worst]))):
            terms = f"{result.tolerance:.3g}, since little of the output depends on the input"
        result = replace(result, nans=int((np.isnan(expected) != np.isnan(actual)).sum()))
        nans = f"{result.nans} are NaN on one side only"
        problem += f" ({nans})" if result.nans else f" (error {off:.3g}; tolerance {terms})"
    if metrics.kind(expected) == "string" or not plots:
        return replace(result, problem=problem)
    if expected.size > 1 and not actual.any():
        problem += ". The converted output is all zeros"
    return replace(
        result,
        problem=problem,
        scatter=metrics.scatter(expected, actual, badness),
        error_map=metrics.error_map(badness),
        map_shape=np.atleast_2d(np.squeeze(badness)).shape[-2:],
    )


def _exact(
    result: OutputResult, expected: np.ndarray, actual: np.ndarray, leeway: Leeway | None
) -> tuple[OutputResult, np.ndarray]:
    differs = np.asarray(expected != actual)
    wrong = differs & ~leeway.excuses(actual) if leeway else differs
    result = replace(result, rtol=0.0, atol=0.0, excused=int(differs.sum() - wrong.sum()))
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
    plain, error = tolerance(expected, rule, usually, probe), metrics.errors(expected, actual)
    allowed = plain.allowed
    if leeway and (probe or rule.atol is None):
        allowed = leeway.allowed(plain)
        excused = (error > plain.allowed) & (error <= allowed)
        far = excused & (error > WIDEST * plain.scale)
        result = replace(result, excused=int(excused.sum()), unstable=bool(2 * far.sum() > expected.size))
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
