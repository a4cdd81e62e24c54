"""Each output's noise is within its budget, and is only noise. That holds whatever its task measures."""

from dataclasses import replace

from ...compare.budget import default_budget
from ...core.finding import FindingKind, Severity
from ...core.model_settings import Criteria
from ...model.subject import Subject
from ...targets.toolchain import Toolchain
from ..differences import Judgement
from ..evidence import Evidence, Figures, Observations
from ..file_run import FileRun
from .budget_rule import Standard, judge_quantized

PADDING_LEFT_OUT = FindingKind(
    "padding-left-out", Severity.UNCHECKED, "the budget leaves out the padded positions of {outputs}"
)
AVERAGED_RANGES = FindingKind(
    "averaged-ranges", Severity.CAUSE, "ranges were calibrated by their average, which clips; try calibrator=minmax"
)


def check_budget(evidence: Evidence) -> Observations:
    if not evidence.judges_reduced:
        return
    judgement = judge_by_budget(evidence, evidence.file)
    yield Figures(outputs=judgement.outputs)
    yield from judgement.findings
    if judgement.has_fault and evidence.file.tools.options.get("calibrator") == "average":
        yield AVERAGED_RANGES()


def standards_for(subject: Subject, criteria: Criteria, tools: Toolchain) -> dict[str, Standard]:
    """Return each output's standard, by name. An output with a budget of the user's is held to just that."""
    given = dict(criteria.min_snr)
    default = given.get("", default_budget(tools.precision, tools.arithmetic))
    exam = subject.exam if subject.exam and subject.exam.decides else None
    measured = exam.measured(len(subject.names)) if exam else ()
    unordered = exam.unordered if exam else ()
    return {
        name: Standard(
            given.get(name, default),
            max_flips=criteria.max_flips if exam else criteria.max_flips or 0,
            max_noisy=criteria.allowed_loss,
            has_metric=place in measured and not criteria.has_own_budget(name),
            is_unordered=place in unordered and not criteria.has_own_budget(name),
        )
        for place, name in enumerate(subject.names)
    }


def judge_by_budget(evidence: Evidence, file: FileRun) -> Judgement:
    subject = evidence.subject
    compared = evidence.padding.left_out(subject.ordinary, file.ran)
    if file is evidence.file:
        compared += evidence.further
    tools = replace(file.tools, precision=file.artifact.precision)
    standards = standards_for(subject, evidence.case.criteria, tools)
    judgement = judge_quantized(standards, compared.expected, compared.actual, subject.rule, compared.words)
    # Later checks look inside the file on an output's worst sample, and only the subject's own are still at hand.
    outputs = tuple(one if one.sample < len(subject.ordinary) else replace(one, sample=0) for one in judgement.outputs)
    padded = [PADDING_LEFT_OUT(outputs=sorted(compared.padded))] if compared.padded else []
    return replace(judgement, findings=[*judgement.findings, *padded], outputs=outputs)
