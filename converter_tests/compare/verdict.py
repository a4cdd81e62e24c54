"""The strict rule: when a converted model's outputs count as PyTorch's, and when the comparison proves nothing."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..result import OutputResult, Status
from . import metrics, rows

RTOL = 1e-4
ATOL = 1e-4  # in units of the output's scale
WIDENING = 4.0  # times PyTorch's own float32 error
WIDEST = 1e-2  # in units of the output's scale

Outputs = Sequence[np.ndarray]  # for one input


@dataclass(frozen=True)
class Rule:
    rtol: float | None = None
    atol: float | None = None  # absolute, and never widened
    unordered: bool = False
    stored: bool = False  # stored test data is not judged for blindness


@dataclass(frozen=True)
class SecondOpinion:
    """PyTorch's outputs once more, for each input, to tell rounding from faults."""

    exact: Sequence[Outputs] = ()  # in float64
    nudged: Sequence[Sequence[Outputs]] = ()  # several times, on inputs changed in their last digits


@dataclass(frozen=True)
class Verdict:
    status: Status
    message: str = ""
    outputs: tuple[OutputResult, ...] = ()
    notes: tuple[str, ...] = ()


def _is_float(array: np.ndarray) -> bool:
    return metrics.kind(array) in ("float", "complex")


def compare_output(
    name: str,
    expected: np.ndarray,
    actual: np.ndarray,
    rule: Rule,
    exact: np.ndarray | None = None,
    nudged: Sequence[np.ndarray] = (),
    plots: bool = True,
) -> OutputResult:
    """One output on one input."""
    result = OutputResult(name, expected.shape, expected.dtype.name)
    if expected.shape != actual.shape:
        return replace(result, problem=f"has shape {actual.shape}, but {expected.shape} is expected")
    if metrics.kind(expected) != metrics.kind(actual):
        return replace(result, problem=f"has dtype {actual.dtype.name}, but {expected.dtype.name} is expected")
    if not expected.size:
        return result
    if _is_float(expected):
        result, badness = _floats(result, expected, actual, rule, exact)
    else:
        wrong = np.asarray(expected != actual)
        for other in (exact, *nudged):
            if other is not None and other.shape == expected.shape and (wrong & (other == actual)).any():
                wrong, result = wrong & (other != actual), replace(result, widened=True)
        badness, result = wrong * 2.0, replace(result, rtol=0.0, atol=0.0)
        if metrics.kind(expected) != "string":
            result = replace(result, max_error=float(metrics.errors(expected, actual).max()))
    worst = tuple(map(int, np.unravel_index(np.argmax(badness), expected.shape)))
    result = replace(result, worst_index=worst, mismatched=int((badness > 1).sum()))
    if not result.mismatched:
        return result
    problem = (
        f"differs in {result.mismatched} of {expected.size} values; worst at {list(worst)}: "
        f"{actual[worst]!s} where {expected[worst]!s} is expected"
    )
    if _is_float(expected):
        off = metrics.errors(np.asarray(expected[worst]), np.asarray(actual[worst]))
        problem += f" (error {off:.3g}; tolerance rtol={result.rtol:g}, atol={result.atol:.3g})"
    if metrics.kind(expected) == "string" or not plots:
        return replace(result, problem=problem)
    if expected.size > 1 and not actual.any():
        problem += ". The converted output is all zeros"
    return replace(
        result,
        problem=problem,
        scatter=metrics.scatter(expected, actual, badness),
        error_map=metrics.error_map(badness),
    )


def _floats(
    result: OutputResult, expected: np.ndarray, actual: np.ndarray, rule: Rule, exact: np.ndarray | None
) -> tuple[OutputResult, np.ndarray]:
    """The figures, and each error in units of its tolerance."""
    scale = metrics.scale_of(expected)
    rtol = RTOL if rule.rtol is None else rule.rtol
    atol = ATOL * scale if rule.atol is None else np.asarray(rule.atol)
    error = metrics.errors(expected, actual)
    relative = rtol * np.abs(np.nan_to_num(metrics.wide(expected), nan=0, posinf=0, neginf=0))
    widened = False
    if exact is not None and exact.shape == expected.shape and rule.atol is None and (error > atol + relative).any():
        own = metrics.errors(exact, expected)
        # Where rtol already covers PyTorch's error, as it does on a mask or a pixel box, that error widens nothing.
        own = np.where(np.isfinite(own) & (WIDENING * own > relative), own, 0.0)
        wider = np.clip(WIDENING * own.max(), atol, WIDEST * scale)
        widened, atol = bool((wider > atol).any()), wider
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        badness = np.where(error == 0, 0.0, error / (atol + relative))
        in_scales = (error / scale).max()
    worst = np.unravel_index(np.argmax(badness), expected.shape)
    return replace(
        result,
        max_error=metrics.finite(error.max()),
        relative_error=metrics.finite(in_scales),
        scale=float(np.broadcast_to(scale, expected.shape)[worst]),
        rtol=rtol,
        atol=float(np.broadcast_to(atol, expected.shape)[worst]),
        widened=widened,
    ), badness


def says_nothing(values: Sequence[np.ndarray]) -> bool:
    return all(not value.size or (_is_float(value) and np.isnan(value).all()) for value in values)


def is_blind(values: Sequence[np.ndarray], rule: Rule, exact: Sequence[np.ndarray | None] = ()) -> bool:
    """Whether one output's values for different inputs would pass as each other. For one input, whether zeros would."""
    if says_nothing(values):
        return True
    exact = exact or [None] * len(values)
    if len(values) == 1:
        return not compare_output("", values[0], np.zeros_like(values[0]), rule, exact[0], plots=False).problem
    # Some file returns a constant and passes as soon as one input's values pass for all the others.
    return any(
        all(
            not compare_output("", expected, _as_rows(expected, constant, rule), rule, precise, plots=False).problem
            for expected, precise in zip(values, exact, strict=True)
            if expected is not constant
        )
        for constant in itertools.islice(values, 3)
    )


def _as_rows(expected: np.ndarray, actual: np.ndarray, rule: Rule) -> np.ndarray:
    return rows.align([""], [expected], [actual])[0] if rule.unordered else actual


def wrong_count(names: Sequence[str], actual: Sequence[Outputs]) -> Verdict | None:
    for outputs in actual:
        if len(outputs) != len(names):
            return Verdict(Status.MISMATCH, f"the converted model has {len(outputs)} outputs, not {len(names)}")
    return None


def judge(
    names: Sequence[str],
    expected: Sequence[Outputs],
    actual: Sequence[Outputs],
    rule: Rule,
    ask: Callable[[], SecondOpinion] = SecondOpinion,
) -> Verdict:
    """`expected` and `actual` hold the outputs for each of several different inputs. `ask` is slow."""
    if verdict := wrong_count(names, actual):
        return verdict
    if rule.unordered:
        actual = [rows.align(names, ours, theirs) for ours, theirs in zip(expected, actual, strict=True)]
    outputs = _compare_all(names, expected, actual, rule, SecondOpinion())
    if any(output.mismatched and not _beyond_doubt(output) for output in outputs):
        outputs = _compare_all(names, expected, actual, rule, ask())
    notes = [
        f"{o.name}: atol widened to {o.atol:.3g}, since PyTorch's own float32 result is that uncertain"
        if o.scale
        else f"{o.name}: differs only where PyTorch's own result is a near-tie"
        for o in outputs
        if o.widened and not o.problem
    ]
    if len(expected) == 1 and not rule.stored:
        notes.append("sensitivity is unchecked: there is one input, and it has no floats to vary")
    return conclude(outputs, notes, len(expected))


def _beyond_doubt(output: OutputResult) -> bool:
    """Whether no widening could excuse the output, so that running float64 would be wasted."""
    if output.max_error is None or not output.scale or not output.scatter:
        return False
    return any(abs(x - y) > 10 * (WIDEST * output.scale + (output.rtol or 0) * abs(x)) for x, y in output.scatter)


def _compare_all(
    names: Sequence[str], expected: Sequence[Outputs], actual: Sequence[Outputs], rule: Rule, opinion: SecondOpinion
) -> list[OutputResult]:
    samples = range(len(expected))
    exact = [rows.align(names, e, x) if rule.unordered else x for e, x in zip(expected, opinion.exact, strict=False)]
    outputs = []
    for index, name in enumerate(names):
        precise = [exact[s][index] if exact else None for s in samples]
        results: list[OutputResult] = []
        for s in samples:
            nudged = [] if rule.unordered else [again[s][index] for again in opinion.nudged]
            result = compare_output(name, expected[s][index], actual[s][index], rule, precise[s], nudged)
            results.append(replace(result, sample=s))
        worst = max(results, key=lambda r: (bool(r.problem), r.widened, r.relative_error or r.max_error or 0.0))
        values = [outputs_for_input[index] for outputs_for_input in expected]
        blind = not rule.stored and is_blind(values, rule, precise if worst.widened else ())
        outputs.append(replace(worst, blind=blind))
    return outputs


def conclude(outputs: Sequence[OutputResult], notes: Sequence[str], inputs: int) -> Verdict:
    """The status that per-output results add up to."""
    wrong = [output for output in outputs if output.problem]
    if wrong:
        lines = [
            f"output '{o.name}' {o.problem}" + (f" [input {o.sample + 1} of {inputs}]" if o.mismatched else "")
            for o in wrong[:3]
        ]
        lines += [f"and {len(wrong) - 3} more outputs"] * (len(wrong) > 3)
        return Verdict(Status.MISMATCH, "\n".join(lines), tuple(outputs), tuple(notes))
    if all(output.blind for output in outputs):
        message = (
            "this comparison could not have failed: every output is empty, NaN, or the same for different inputs "
            "within the tolerance. Use trained weights or --weights conditioned, real inputs, or a tighter tolerance."
        )
        return Verdict(Status.BLIND, message, tuple(outputs), tuple(notes))
    blind = [f"{o.name}: blind, since it does not tell the inputs apart" for o in outputs if o.blind]
    return Verdict(Status.PASS, "", tuple(outputs), (*notes, *blind))
