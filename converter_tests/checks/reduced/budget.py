"""Each output's noise is within its budget, and is only noise."""

from collections.abc import Iterator
from dataclasses import replace

from ...compare.budget import default_budget
from ...core.finding import Finding, FindingKind, Severity
from ..differences import Judgement
from ..evidence import Evidence
from ..file_run import FileRun
from .budget_rule import judge_quantized
from .padding import without_padding

PADDING_LEFT_OUT = FindingKind(
    "padding-left-out", Severity.UNCHECKED, "the budget leaves out the padded positions of {outputs}"
)
AVERAGED_RANGES = FindingKind(
    "averaged-ranges", Severity.CAUSE, "ranges were calibrated by their average, which clips; try calibrator=minmax"
)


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
        max_flips=criteria.max_flips,
        words=[sample.words for sample in subject.ordinary],
        labelled=bool(subject.labels),
    )
    if not unpadded.outputs:
        return judgement
    return replace(judgement, findings=[*judgement.findings, PADDING_LEFT_OUT(outputs=unpadded.outputs)])
