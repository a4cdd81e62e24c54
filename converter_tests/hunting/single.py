"""A generated model that is converted by itself: a random graph, or one sample of an operator."""

from dataclasses import replace

from ..core.job import Job
from ..core.result import Stage, Status, Support, Trial
from ..model.loading import load_model
from ..worker.pipeline import Answer, answer, convert_and_compare
from ..worker.stages import Stages
from .support import trial_of, unsupported


def test_graph(job: Job) -> Answer:
    return _as_one_trial(job, "the whole graph")


def test_sample(job: Job) -> Answer:
    return _as_one_trial(job, load_model(job.case).source)


def _as_one_trial(job: Job, call: str) -> Answer:
    def steps(stages: Stages) -> None:
        stages.record(trials=(Trial(0, call, Support.BROKEN),))  # for a crash, which leaves only what was reported
        convert_and_compare(job, stages)

    result, code_files = answer(job, steps)
    if result.wrong_call or result.stage is Stage.BUILD:
        return replace(result, trials=()), code_files
    if result.status is Status.BLIND:
        return replace(unsupported(result, ()), message="left out: its outputs hardly depend on its inputs"), code_files
    trial = trial_of(0, call, result)
    if trial.support is Support.REFUSED:
        return unsupported(result, [trial]), code_files
    return replace(result, trials=(trial,)), code_files
