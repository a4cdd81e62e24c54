"""The worker's entry for `convert` and for `rewrite=true`: convert, check, repair what fails, and check again.

A converter may crash on the very model that is to be repaired. So the worker builds the model once, on one thread,
and forks a child for each attempt.
"""

import functools
import signal
from collections.abc import Callable
from dataclasses import replace

import torch

from ..case import process
from ..case.converted import Converted, unchanged
from ..case.pipeline import JobAnswer, build_case, measured, run_case
from ..case.sandbox import Death, Sandbox
from ..case.stages import Stages
from ..case.trials import as_one_trial
from ..core import resources
from ..core.case import Job
from ..core.files import LOG, RECORD, clear
from ..core.finding import FindingKind, Severity
from ..core.model_settings import Weights
from ..core.result import Result, Stage, Status, not_compared, with_failure
from ..model.subject import Subject
from ..model.weights import try_building_again
from ..verdict import run_checks
from .int8 import repaired
from .latency import run_checks_and_time
from .rewrite import Prepare, needs_rewriting, rewritten_file

UNTRAINED = FindingKind(
    "untrained-weights", Severity.NOTE, "its weights are untrained, and so are the file's: give --checkpoint to ship it"
)


def answer_job(job: Job) -> JobAnswer:
    if job.case.procedure.is_hunt:
        return as_one_trial(job, working_file)
    return measured(lambda: working_file(job))


def working_file(job: Job, known: Result | None = None) -> Result:
    """Return the result of the first file that passes, or else of the best one."""
    torch.set_num_threads(1)
    stages = Stages(not_compared(*job.case.key) if known is None else known)
    with stages.until_one_fails(), stages(Stage.BUILD):
        origin, subject = build_case(job, stages)
    if stages.has_failed:
        return stages.result
    assert isinstance(origin, Converted)
    if job.case.is_shipped and _looks_untrained(job, subject):
        stages.add([UNTRAINED()])
    attempt = functools.partial(_attempt, origin, subject, stages.result)
    prepare: Prepare = unchanged
    if origin.tools.options.get("max_rows"):  # a file that passes as it is may have sizes that vary
        result = with_failure(stages.result, Stage.CONVERT, Status.ERROR, "max_rows asks for fixed sizes")
    else:
        result = attempt(unchanged)
    if origin.tools.options.get("rewrite") and needs_rewriting(result) and not result.cached:
        process.extend_time_limit(job.budget)
        result, prepare = rewritten_file(job, subject, result, attempt)
    if job.case.is_shipped and result.failed and origin.tools.quantizes:
        process.extend_time_limit(job.budget)
        search = functools.partial(repaired, job, replace(origin, prepare=prepare), subject, result, job.budget)
        return in_child(job, search)
    return result


def _looks_untrained(job: Job, subject: Subject) -> bool:
    """Somebody who forgot the checkpoint would get a file that passes, and is useless."""
    flat = subject.model.get()
    if subject.weights.kind is not Weights.UNTOUCHED or job.case.recipe.checkpoint or not list(flat.parameters()):
        return False
    return not subject.weights.are_trained or bool(try_building_again(job.case, flat.model).random)


def _attempt(origin: Converted, subject: Subject, built: Result, prepare: Prepare) -> Result:
    job = origin.job if prepare is unchanged else replace(origin.job, shared_export=None)
    clear(job.folder, (RECORD, LOG, "model.py", "trials"))
    is_timed = job.case.is_shipped or (prepare is not unchanged and not job.case.procedure.is_hunt)
    origin = replace(origin, job=job, prepare=prepare)

    def run() -> Result:
        return run_case(
            job, lambda job, stages: (origin, subject), run_checks_and_time if is_timed else run_checks, built
        )

    result = in_child(job, run)
    return replace(result, stage_seconds={**result.stage_seconds, **built.stage_seconds})


def in_child(job: Job, run: Callable[[], Result]) -> Result:
    """The child has the worker's share of the cores, and reports its progress as the worker's."""
    sandbox = Sandbox(threads=process.threads(), is_relayed=True)
    answer = sandbox.call(lambda: replace(run(), peak_memory=resources.peak_memory()), (), None)
    sandbox.stop()
    if isinstance(answer, Death) and answer.was_killed:
        signal.raise_signal(signal.SIGKILL)  # no repair helps, but the pool gives a killed worker a second try, alone
    return answer.as_result(job) if isinstance(answer, Death) else answer
