"""A generated model that is converted by itself: a random graph, or one sample of an operator."""

from dataclasses import replace

from ..core.job import Job
from ..core.result import Stage, Status, Support, Trial, not_compared
from ..model.loading import load_model
from ..worker.pipeline import Answer, measured, run_case
from .support import trial_of, unsupported


def test_graph(job: Job) -> Answer:
    return _as_one_trial(job, "the whole graph")


def test_sample(job: Job) -> Answer:
    return _as_one_trial(job, load_model(job.case).source)


def _as_one_trial(job: Job, call: str) -> Answer:
    known = replace(not_compared(*job.case.key), trials=(Trial(0, call, Support.BROKEN),))
    result, code_files = measured(lambda: run_case(job, known=known))
    if result.wrong_call or result.stage is Stage.BUILD:
        return replace(result, trials=()), code_files
    if result.status is Status.BLIND:
        return replace(unsupported(result, ()), message="left out: its outputs hardly depend on its inputs"), code_files
    trial = trial_of(0, call, result)
    if trial.support is Support.REFUSED:
        return unsupported(result, [trial]), code_files
    return replace(result, trials=(trial,)), code_files
