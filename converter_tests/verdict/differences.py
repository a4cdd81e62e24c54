"""The findings that any rule makes of outputs that differ."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..compare import metrics
from ..compare.output import Defect, Difference, with_plots
from ..core.finding import Finding, FindingKind, Severity
from ..core.result import OutputResult

OUTPUT_COUNT = FindingKind("output-count", Severity.FAULT, "the converted model has {found} outputs, not {wanted}")
OUTPUT_SHAPE = FindingKind(
    "output-shape", Severity.FAULT, "output '{subject}' has shape {found}, but {wanted} is expected{where}"
)
OUTPUT_DTYPE = FindingKind(
    "output-dtype", Severity.FAULT, "output '{subject}' has dtype {found}, but {wanted} is expected{where}"
)
OUTPUT_VALUES = FindingKind(
    "output-values",
    Severity.FAULT,
    "output '{subject}' differs in {count} of {size} values; worst at {index}: {found} where {wanted} is expected"
    "{detail}{where}",
)


@dataclass(frozen=True)
class Judgement:
    """What a rule says of a file's outputs."""

    findings: Sequence[Finding]
    outputs: tuple[OutputResult, ...] = ()
    failing: int | None = None  # the place of the sample that its faults are about
    probes: tuple[str, ...] = ()  # those that showed something, in words

    @property
    def has_fault(self) -> bool:
        return any(finding.severity is Severity.FAULT for finding in self.findings)


def wrong_count(names: Sequence[str], actual: Iterable[Sequence[np.ndarray]]) -> Finding | None:
    for outputs in actual:
        if len(outputs) != len(names):
            return OUTPUT_COUNT(found=len(outputs), wanted=len(names))
    return None


def finding_of(difference: Difference, input_words: str = "") -> Finding | None:
    """Return the fault of one output on one input, if it has one."""
    figures = difference.figures
    expected = difference.expected
    actual = difference.actual
    where = f" [{input_words}]" if input_words else ""
    if difference.defect is None:
        return None
    if difference.defect is Defect.SHAPE:
        return OUTPUT_SHAPE(figures.name, found=str(actual.shape), wanted=str(expected.shape), where=where)
    if difference.defect is Defect.DTYPE:
        return OUTPUT_DTYPE(figures.name, found=actual.dtype.name, wanted=expected.dtype.name, where=where)
    worst = figures.worst_index or ()
    return OUTPUT_VALUES(
        figures.name,
        count=figures.mismatched,
        size=expected.size,
        index=str(list(worst)),
        found=str(actual[worst]),
        wanted=str(expected[worst]),
        detail=_detail(difference),
        where=where,
    )


def _detail(difference: Difference) -> str:
    figures = difference.figures
    expected = difference.expected
    detail = ""
    if figures.nans:
        detail = f" ({figures.nans} are NaN on one side only)"
    elif metrics.is_float(expected):
        worst = figures.worst_index or ()
        error = metrics.errors(np.asarray(expected[worst]), np.asarray(difference.actual[worst]))
        terms = f"rtol={figures.rtol:g}, atol={figures.atol:.3g}"
        by_terms = (figures.atol or 0) + (figures.rtol or 0) * abs(complex(expected[worst]))
        if (figures.tolerance or 0) < 0.99 * by_terms:
            terms = f"{figures.tolerance:.3g}, since little of the output depends on the input"
        detail = f" (error {error:.3g}; tolerance {terms})"
    if metrics.kind(expected) != "string" and expected.size > 1 and not difference.actual.any():
        detail += ". The converted output is all zeros"
    return detail


def figures_of(difference: Difference, finding: Finding | None) -> OutputResult:
    """Return an output as results hold it: with its problem, and with plots of values that differ."""
    figures = replace(difference.figures, problem=finding.message if finding else "")
    if difference.badness is None:
        return figures
    return with_plots(figures, difference.expected, difference.actual, difference.badness)
