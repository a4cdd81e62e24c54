"""Each output's noise is within its budget, and is only noise. That holds whatever its task measures."""

from collections.abc import Iterator
from dataclasses import replace

from ...compare.budget import default_budget
from ...core.finding import Finding, FindingKind, Severity
from ..differences import OUTPUT_DTYPE, Judgement
from ..evidence import Evidence
from ..file_run import FileRun
from .budget_rule import NOT_FINITE, SNR_UNDER_BUDGET, judge_quantized
from .noise import CHANNELS_NOISY, INPUTS_NOISY

PADDING_LEFT_OUT = FindingKind(
    "padding-left-out", Severity.UNCHECKED, "the budget leaves out the padded positions of {outputs}"
)
AVERAGED_RANGES = FindingKind(
    "averaged-ranges", Severity.CAUSE, "ranges were calibrated by their average, which clips; try calibrator=minmax"
)
NOISE_IN_DOUBT = FindingKind(
    "noise-in-doubt",
    Severity.BLIND,
    "{noise}. Its task's metric may not feel that, but an app that reads the values would. "
    "If yours does not, accept the noise with --min-snr",
)
_ONLY_NOISE = (SNR_UNDER_BUDGET.code, CHANNELS_NOISY.code, INPUTS_NOISY.code)
_RUINED = 3.0  # dB. With under twice as much signal as noise, no metric can speak for an output


def applies(evidence: Evidence) -> bool:
    return evidence.judges_reduced


def run(evidence: Evidence) -> Iterator[Finding]:
    judgement = judge_by_budget(evidence, evidence.file)
    evidence.figures.outputs = judgement.outputs
    yield from judgement.findings
    if judgement.has_fault and evidence.file.tools.options.get("calibrator") == "average":
        yield AVERAGED_RANGES()


def judge_by_budget(evidence: Evidence, file: FileRun) -> Judgement:
    subject = evidence.subject
    criteria = evidence.case.criteria
    given = dict(criteria.min_snr)
    default = given.get("", default_budget(file.artifact.precision, file.tools.arithmetic))
    budgets = {name: given.get(name, default) for name in subject.names}
    compared = evidence.padding.left_out(subject.ordinary, file.ran)
    if file is evidence.file:
        compared += evidence.further
    has_task = subject.exam is not None and subject.exam.decides
    judgement = judge_quantized(
        subject.names,
        compared.expected,
        compared.actual,
        budgets,
        subject.rule,
        max_flips=criteria.max_flips if has_task else criteria.max_flips or 0,
        words=compared.words,
        max_loss=criteria.allowed_loss,
    )
    judgement = _in_doubt_where_measured(evidence, _without_chosen_boxes(evidence, judgement))
    # Later checks look inside the file on an output's worst sample, and only the subject's own are still at hand.
    outputs = tuple(one if one.sample < len(subject.ordinary) else replace(one, sample=0) for one in judgement.outputs)
    padded = [PADDING_LEFT_OUT(outputs=sorted(compared.padded))] if compared.padded else []
    return replace(judgement, findings=[*judgement.findings, *padded], outputs=outputs)


def _in_doubt_where_measured(evidence: Evidence, judgement: Judgement) -> Judgement:
    """Plain noise past the default budget never passes. But where a task is measured, it is not surely a fault."""
    exam = evidence.subject.exam
    measured = exam.measured(len(judgement.outputs)) if exam else ()
    names = {
        output.name
        for place, output in enumerate(judgement.outputs)
        if place in measured and (output.snr_db or 0) >= _RUINED
        if not evidence.case.criteria.has_own_budget(output.name)
    }
    findings = [
        NOISE_IN_DOUBT(one.subject, noise=one.message) if one.subject in names and one.code in _ONLY_NOISE else one
        for one in judgement.findings
    ]
    return replace(judgement, findings=findings)


def _without_chosen_boxes(evidence: Evidence, judgement: Judgement) -> Judgement:
    """A file may choose other boxes in another order, so their noise means nothing. Their task pairs them."""
    subject = evidence.subject
    places = subject.exam.unordered if subject.exam and subject.exam.decides else ()
    names = {subject.names[one] for one in places if not evidence.case.criteria.has_own_budget(subject.names[one])}
    findings = [
        one
        for one in judgement.findings
        if one.subject not in names or one.code in (OUTPUT_DTYPE.code, NOT_FINITE.code)
    ]
    excused = names - {one.subject for one in findings}
    outputs = tuple(
        replace(one, problem="", scatter=(), error_map=(), min_snr_db=None) if one.name in excused else one
        for one in judgement.outputs
    )
    return replace(judgement, findings=findings, outputs=outputs)
