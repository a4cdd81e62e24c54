"""The worker's entry for `explain MODEL FILE`. `verdict.layers` finds the layer, and this may blame the runtime."""

from dataclasses import replace

from ..case.pipeline import JobAnswer, measured
from ..case.raw_heads import run_where_it_ends
from ..core.case import Job
from ..core.result import Departure
from ..verdict import run_checks
from ..verdict.evidence import Evidence
from .parts.blame import blame


def explain_file(job: Job) -> JobAnswer:
    return measured(lambda: run_where_it_ends(job, check_and_blame))


def check_and_blame(evidence: Evidence) -> None:
    """The layers are traced without the runtime's optimisations, so a file can fail although each of them is right."""
    run_checks(evidence)
    if evidence.strict is None or evidence.figures.culprit or not evidence.has_fault:
        return
    found = blame(evidence.file.tools, evidence.subject, evidence.file.artifact)
    if found and found.blame == "runtime":
        culprit = replace(found, departure=Departure((), (), is_exact=False, is_confirmed=True))
        evidence.figures = replace(evidence.figures, culprit=culprit)
