"""The audit that keeps the blacklist true."""

from collections.abc import Sequence
from dataclasses import replace

from ..core.case import Job, ModelRef
from ..core.environment import missing_extra
from ..core.errors import some
from ..core.result import Result, Stage, Status
from ..sources import CATALOGUES
from .blacklist import Entry
from .catalogue import Catalogue


def unmatched(entries: Sequence[Entry], catalogue: Catalogue, selected: Sequence[ModelRef]) -> list[str]:
    """The entries that match no model at all. Those for a source that is not installed are passed over."""
    idle = [entry for entry in entries if not any(map(entry.names, selected))]
    for source in CATALOGUES:
        if missing_extra(source.extra, *source.packages):
            idle = [entry for entry in idle if not entry.pattern.pattern.startswith(f"{source.name}/")]
        elif idle:
            models = catalogue.models_of(source)
            idle = [entry for entry in idle if not any(map(entry.names, models))]
    return [f"{entry} matches no model" for entry in idle]


def hidden_jobs(entries: Sequence[Entry], jobs: Sequence[Job]) -> list[Job]:
    """The jobs that the entries skip, ready to run."""

    def ready(job: Job) -> Job:
        case = job.case
        stages = {entry.stage for entry in entries if entry.covers(case.model, case.target) and not entry.flaky}
        # Probes cannot change whether a model converts, and if it does, its entry is untrue whatever they show.
        if stages == {Stage.CONVERT}:
            case = replace(case, recipe=replace(case.recipe, probes=False))
        return replace(job, case=case, skip="", resumable=False)

    return [ready(job) for job in jobs if job.skip]


def audit(entries: Sequence[Entry], jobs: Sequence[Job], results: Sequence[Result]) -> list[str]:
    """What is untrue in the entries, given the results of the cases that they skip."""
    by_case = {result.key: result for result in results}
    findings = []
    for entry in entries:
        keys = [job.case.key for job in jobs if entry.covers(job.case.model, job.case.target)]
        covered = [by_case[key] for key in keys if key in by_case]
        passing = [f"{r.model} on {r.target}" for r in covered if r.status is Status.PASS]
        if passing and not entry.flaky:
            findings.append(f"{entry} hides what passes: {some(passing)}")
        moved = [r for r in covered if r.failed and entry.stage not in (None, r.stage)]
        if moved:
            stages = some(f"{r.model} fails at {r.stage} on {r.target}" for r in moved)
            findings.append(f"{entry} states stage {entry.stage}, but {stages}")
    return findings
