"""Where a float file fails the strict rule on a GPU, this says whether the file or the GPU is at fault."""

import traceback

from ...core.errors import describe
from ...core.finding import FindingKind, Severity
from ...core.result import Status
from ...core.verdict import verdict
from ..evidence import Evidence, Observations
from ..file_run import open_and_run
from .outputs import judge_file

RIGHT_ON_CPU = FindingKind("right-on-cpu", Severity.CAUSE, "the same file is right on the CPU")
WRONG_ON_CPU = FindingKind("wrong-on-cpu", Severity.CAUSE, "the same file is wrong on the CPU too")
FAILS_ON_CPU = FindingKind("fails-on-cpu", Severity.CAUSE, "the same file fails on the CPU: {error}")


def check_gpu_against_cpu(evidence: Evidence) -> Observations:
    strict = evidence.strict
    if strict is None or strict.tools.on_cpu == strict.tools or verdict(evidence.findings) is not Status.MISMATCH:
        return
    try:
        on_cpu = open_and_run(strict.tools.on_cpu, strict.artifact, evidence.subject)
    except Exception as error:
        traceback.print_exc()
        yield FAILS_ON_CPU(error=describe(error))
    else:
        yield WRONG_ON_CPU() if judge_file(evidence.subject, on_cpu).has_fault else RIGHT_ON_CPU()
