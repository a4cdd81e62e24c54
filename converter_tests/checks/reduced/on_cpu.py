"""A quantized file that ran on a GPU or in float16 must also meet its own budget on the CPU in float32."""

from ...core.arithmetic import Arithmetic
from ...core.finding import FindingKind, Severity
from ..evidence import Evidence, Figures, Observations
from .budget import judge_by_budget

MISSES_ON_CPU = FindingKind("misses-budget-on-cpu", Severity.FAULT, "it misses its budget on the CPU in float32")
MEETS_ON_CPU = FindingKind("meets-budget-on-cpu", Severity.CAUSE, "the same file meets its budget on the CPU")


def check_budget_on_cpu(evidence: Evidence) -> Observations:
    if not evidence.judges_quantized or evidence.on_cpu is None:
        return
    judgement = judge_by_budget(evidence, evidence.on_cpu)
    if judgement.has_fault:
        if not evidence.has_fault:
            yield Figures(outputs=judgement.outputs)
            yield from judgement.findings
        yield MISSES_ON_CPU()
    elif any(output.problem for output in judgement.outputs):  # it is in doubt there
        if not any(output.problem for output in evidence.figures.outputs):
            yield from judgement.findings
    elif evidence.has_fault and evidence.file.tools.arithmetic is Arithmetic.FLOAT32:
        yield MEETS_ON_CPU()
