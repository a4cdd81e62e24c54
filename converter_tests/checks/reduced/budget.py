"""Each output's noise is within its budget, and is only noise."""

from collections.abc import Iterator
from dataclasses import replace

from ...compare.budget import default_budget
from ...core.finding import Finding, FindingKind, Severity
from ..differences import OUTPUT_DTYPE, OUTPUT_SHAPE, Judgement
from ..evidence import Evidence
from ..file_run import FileRun
from .budget_rule import NOT_FINITE, TOP_CLASS_CLIPPED, TOP_CLASS_LOST, judge_quantized
from .padding import without_padding

PADDING_LEFT_OUT = FindingKind(
    "padding-left-out", Severity.UNCHECKED, "the budget leaves out the padded positions of {outputs}"
)
AVERAGED_RANGES = FindingKind(
    "averaged-ranges", Severity.CAUSE, "ranges were calibrated by their average, which clips; try calibrator=minmax"
)
LEFT_TO_TASK = FindingKind("left-to-task", Severity.UNCHECKED, "what its task's metric does not feel: {noise}")
SYSTEMATIC_ERROR = FindingKind(
    "systematic-error", Severity.BLIND, "{noise}. Its task's metric cannot see that, but an app's thresholds would"
)
_NO_NOISE = {kind.code for kind in (OUTPUT_SHAPE, OUTPUT_DTYPE, NOT_FINITE, TOP_CLASS_LOST, TOP_CLASS_CLIPPED)}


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
    unpadded = without_padding(subject, subject.ordinary, file.ran)
    judgement = judge_quantized(
        subject.names,
        unpadded.expected,
        unpadded.actual,
        budgets,
        subject.rule,
        max_flips=criteria.max_flips if subject.exam and subject.exam.decides else criteria.max_flips or 0,
        words=[sample.words for sample in subject.ordinary],
    )
    judgement = _left_to_tasks(evidence, judgement)
    if not unpadded.outputs:
        return judgement
    return replace(judgement, findings=[*judgement.findings, PADDING_LEFT_OUT(outputs=unpadded.outputs)])


def _left_to_tasks(evidence: Evidence, judgement: Judgement) -> Judgement:
    """Noise fails no output whose task is measured well, unless the user has set its budget."""
    subject = evidence.subject
    if subject.exam is None:
        return judgement
    vouched = {subject.names[place] for place in subject.exam.vouched_for(len(subject.names))}
    vouched = {name for name in vouched if not evidence.case.criteria.has_own_budget(name)}
    unordered = {subject.names[place] for place in subject.exam.unordered}
    findings = []
    for finding in judgement.findings:
        is_noise = finding.code not in _NO_NOISE or (finding.code == OUTPUT_SHAPE.code and finding.subject in unordered)
        if not (finding.subject in vouched and finding.severity is Severity.FAULT and is_noise):
            findings.append(finding)
        elif finding.subject not in unordered:
            kind = SYSTEMATIC_ERROR if finding.data.get("is_the_noise") else LEFT_TO_TASK
            findings.append(kind(finding.subject, noise=finding.message))
    failing = {finding.subject for finding in findings if finding.severity is Severity.FAULT}
    outputs = tuple(
        replace(one, problem="", scatter=(), error_map=(), min_snr_db=None) if one.name in vouched - failing else one
        for one in judgement.outputs
    )
    return replace(judgement, findings=findings, outputs=outputs)
