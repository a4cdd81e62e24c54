"""What the strict rule has to say, from the numbers of `compare.strict`."""

from collections.abc import Iterator, Sequence

from ...compare import rows
from ...compare.output import Defect, Difference
from ...compare.strict import Outputs, Rerunner, StrictComparison, compare_strictly, no_reruns
from ...compare.tolerance import Rule
from ...core.finding import Finding, FindingKind, Severity
from ...core.sample import Sample
from ..differences import Judgement, figures_of, finding_of, wrong_count

_NEAR = 10  # tolerances, within which a mismatch may still be rounding

ON_A_PROBE = FindingKind("on-a-probe", Severity.CAUSE, "matches on your inputs; differs {input}")
ROUNDING_UNKNOWN = FindingKind(
    "rounding-unknown", Severity.CAUSE, "rounding may be the cause, which could not be checked: {error}"
)
NEAR_MISS = FindingKind(
    "near-miss",
    Severity.CAUSE,
    "the difference is small: it is a slight fault, or rounding that goes further than PyTorch's own",
)
ROWS_IN_ORDER = FindingKind(
    "rows-in-order",
    Severity.CAUSE,
    "{outputs} was compared in order, since its rows could lie along either axis: set `row_axis`",
)
EXCUSED = FindingKind(
    "excused",
    Severity.NOTE,
    "{subject}: {count} of {size} values differ, but rounding or the order of ties moves them as far in PyTorch, "
    "so their tolerance was widened",
)
_UNSTABLE = "PyTorch's own result is unstable {inputs:3}, so that shows nothing"
UNSTABLE_INPUTS = FindingKind("unstable-inputs", Severity.UNCHECKED, _UNSTABLE)
UNSTABLE_PROBES = FindingKind("unstable-probes", Severity.UNCHECKED, _UNSTABLE)
UNDEFINED_ROWS = FindingKind(
    "undefined-rows", Severity.UNCHECKED, "positions with nothing to attend to, whose values are undefined, {inputs:;}"
)
NAN_SPREADS = FindingKind(
    "nan-spreads",
    Severity.UNCHECKED,
    "the other positions too {inputs:;}: there the file makes the undefined ones NaN, which spreads to the rest. "
    "Never give it such an input",
)


def judge(
    names: Sequence[str],
    samples: Sequence[Sample],
    actual: Sequence[Outputs | None],
    rule: Rule,
    rerun: Rerunner = no_reruns,
) -> Judgement:
    """The arguments are those of `compare_strictly`."""
    count = wrong_count(names, (outputs for outputs in actual if outputs is not None))
    if count:
        return Judgement([count])
    comparison = compare_strictly(names, samples, actual, rule, rerun)
    shown = [place for place, outputs in enumerate(actual) if outputs is not None and place not in comparison.unstable]
    probes = tuple(samples[place].words for place in shown if samples[place].is_probe)
    if comparison.failing is None:
        outputs = tuple(difference.figures for difference in comparison.outputs)
        return Judgement(list(_limits_of_pass(comparison, samples)), outputs, probes=probes)

    sample = samples[comparison.failing]
    faults = [finding_of(difference, "" if sample.is_probe else sample.words) for difference in comparison.outputs]
    findings = [ON_A_PROBE(input=sample.words)] if sample.is_probe else []
    findings += filter(None, faults)
    findings += _rounding_as_cause(comparison)
    doubtful = rows.in_doubt(names, sample.expected, rule)
    if doubtful:
        findings.append(ROWS_IN_ORDER(outputs=doubtful))
    return Judgement(findings, tuple(map(figures_of, comparison.outputs, faults)), comparison.failing, probes)


def _limits_of_pass(comparison: StrictComparison, samples: Sequence[Sample]) -> Iterator[Finding]:
    for difference in comparison.outputs:
        if difference.figures.excused:
            yield EXCUSED(difference.figures.name, count=difference.figures.excused, size=difference.expected.size)
    unstable = [samples[place] for place in comparison.unstable]
    by_kind = {
        UNSTABLE_INPUTS: [sample for sample in unstable if not sample.is_probe],
        UNSTABLE_PROBES: [sample for sample in unstable if sample.is_probe],
        UNDEFINED_ROWS: [samples[place] for place in comparison.undefined],
        NAN_SPREADS: [samples[place] for place in comparison.spread],
    }
    for kind, chosen in by_kind.items():
        if chosen:
            yield kind(inputs=[sample.words for sample in chosen])


def _rounding_as_cause(comparison: StrictComparison) -> list[Finding]:
    """Return a word about rounding, where it cannot be ruled out."""
    wrong = [difference for difference in comparison.outputs if difference.defect]
    if any(difference.defect is not Defect.VALUES for difference in wrong):
        return []
    if comparison.doubt:
        return [ROUNDING_UNKNOWN(error=comparison.doubt)]
    return [NEAR_MISS()] if all(map(_is_slight, wrong)) else []


def _is_slight(difference: Difference) -> bool:
    if difference.figures.in_tolerances is None:  # they are integers
        return difference.figures.mismatched * 100 <= difference.expected.size
    return difference.figures.in_tolerances < _NEAR
