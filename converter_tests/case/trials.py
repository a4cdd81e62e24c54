"""Operators and random graphs: many tiny cases, in which a refusal is an answer and not a failure."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ..core.case import Case, Job
from ..core.finding import FindingKind, Severity
from ..core.result import Result, Stage, Status, Support, Trial, not_compared
from ..core.status import with_findings
from ..model.loading import load_model
from .pipeline import JobAnswer, measured, run_case

# From the results of a hunt's samples to the result of its case.

_SHOWN = 3

SAMPLES_REFUSED = FindingKind("samples-refused", Severity.UNCHECKED, "{count} of {total} samples, which were refused")


def trial_of(number: int, call: str, result: Result) -> Trial:
    if result.status is Status.PASS:
        return Trial(number, call, Support.RIGHT)
    support = Support.WRONG if result.status is Status.MISMATCH else Support.BROKEN
    if result.status is Status.ERROR and result.stage in (Stage.CONVERT, Stage.QUANTIZE):
        support = Support.REFUSED
    return Trial(number, call, support, result.message.partition("\n")[0][:300])


def conclude(case: Case, trials: Sequence[Trial], results: Sequence[Result]) -> Result:
    """The first wrong sample gives the case its status and its files, or else the first broken one."""
    for result in results:
        if result.wrong_call:
            return result
    by_support = {kind: [place for place, one in enumerate(trials) if one.support is kind] for kind in Support}
    failing = by_support[Support.WRONG] + by_support[Support.BROKEN]
    refused = by_support[Support.REFUSED]
    if failing:
        lines = [f"{len(failing)} of {len(trials)} samples fail"]
        for place in failing[:_SHOWN]:
            lines += [f"sample {trials[place].number}: {trials[place].call}"]
            lines += [f"  {trials[place].support}: {line}" for line in results[place].message.splitlines()[:1]]
        return replace(results[failing[0]], message="\n".join(lines), trials=tuple(trials))
    if not by_support[Support.RIGHT]:
        return unsupported(not_compared(*case.key), trials)
    right = [results[place] for place in by_support[Support.RIGHT]]
    findings = [SAMPLES_REFUSED(count=len(refused), total=len(trials))] if refused else []
    findings += [one for result in right for one in result.findings if one.severity is Severity.UNCHECKED]
    result = replace(right[0], outputs=(), file_inputs=(), file_outputs=(), findings=(), notes=(), unchecked=())
    return with_findings(replace(result, trials=tuple(trials)), findings)


def unsupported(result: Result, trials: Sequence[Trial]) -> Result:
    message = f"unsupported: {trials[0].message}" if trials else ""
    return replace(result, status=Status.SKIPPED, stage=None, message=message, artifact=None, trials=tuple(trials))


# A generated model that is converted by itself: a random graph, or one sample of an operator.


def as_one_trial(job: Job, run: Callable[..., Result] = run_case) -> JobAnswer:
    call = "the whole graph" if job.case.model.source.numbered else load_model(job.case).source
    known = replace(not_compared(*job.case.key), trials=(Trial(0, call, Support.BROKEN),))
    result, code_files = measured(lambda: run(job, known=known))
    if result.wrong_call or result.stage is Stage.BUILD:
        return replace(result, trials=()), code_files
    if result.status is Status.BLIND:
        return replace(unsupported(result, ()), message="left out: its outputs hardly depend on its inputs"), code_files
    trial = trial_of(0, call, result)
    if trial.support is Support.REFUSED:
        return unsupported(result, [trial]), code_files
    return replace(result, trials=(trial,)), code_files
