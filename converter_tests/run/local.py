"""Runs cases in worker processes on this machine, and turns whatever becomes of them into results."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .. import targets
from ..core import resources
from ..core.case import Case, Count, Job, Running, SourceKind
from ..core.errors import Fault
from ..core.files import LOG, MIB, RECORD, clear, digest
from ..core.ownership import make_room, record_case
from ..core.result import Result, Stage, Status, not_compared, with_failure
from .pool import Outcome, Pool, WorkerTask
from .settings import Settings

# Lets the targets of one model that start from the same export make it only once.


class SharedExports:
    """`jobs` has those that share next to each other, so that few exports wait on the disk."""

    def __init__(self, jobs: Sequence[Job], root: Path) -> None:
        groups: dict[object, list[Job]] = {}
        for index, job in enumerate(jobs):
            groups.setdefault(_key(job.case) or index, []).append(job)
        self.jobs = [
            replace(job, shared_export=root / str(key)) if len(group) > 1 else job
            for key, group in groups.items()
            for job in group
        ]
        self._root = root
        self._users = Counter(job.shared_export for job in self.jobs if job.shared_export)

    def __enter__(self) -> SharedExports:
        self.__exit__()  # what a killed run left may be of another version
        return self

    def __exit__(self, *_: object) -> None:
        if self._users:
            shutil.rmtree(self._root, ignore_errors=True)

    def release(self, job: Job) -> None:
        if job.shared_export:
            self._users[job.shared_export] -= 1
            if not self._users[job.shared_export]:
                shutil.rmtree(job.shared_export, ignore_errors=True)


def _key(case: Case) -> str:
    """Equal for cases whose flows start with the same converter and the same options for it."""
    flow = targets.flow_of(case.target)
    # Users' code need not build the same weights in two processes, nor convert them alike.
    if not case.model.in_catalogue or case.procedure.has_samples or case.target.file or not case.procedure.converts:
        return ""
    first = flow.converters[0]
    options = [(key, value) for key, value in case.target.options if key in first.options or key not in flow.options]
    return digest(case.model.name, case.recipe, case.criteria, first.module, options, targets.may_shrink(case))


_NO_ROOM = MIB
_HUNTER = 600 * MIB  # beyond what the workers share
_RUNTIME = 750 * MIB  # TensorFlow, on the generous scale of `memory_for`


@dataclass(frozen=True)
class Finished:
    job: Job
    result: Result
    code_files: tuple[str, ...] = ()


def preload_for(jobs: Sequence[Job]) -> list[str]:
    modules = ["converter_tests.case.pipeline"]
    modules += [f"converter_tests.{job.case.procedure.entry.partition(':')[0]}" for job in jobs]
    modules += [package for job in jobs for package in job.case.model.source.packages]
    for spec in dict.fromkeys(job.case.target for job in jobs):
        modules += targets.flow_of(spec).preload
    return list(dict.fromkeys([*modules, *_late_imports(jobs)]))


def _late_imports(jobs: Sequence[Job]) -> tuple[str, ...]:
    modules: list[str] = []
    for spec in dict.fromkeys(job.case.target for job in jobs):
        flow = targets.flow_of(spec)
        modules += flow.runtime.late_imports(flow.with_defaults(dict(spec.options)))
    return tuple(modules)


def largest_first(tasks: Sequence[WorkerTask], runtimes: tuple[str, ...]) -> list[WorkerTask]:
    """The tasks that set the peak go first, and import their runtime only once the model is converted and freed."""
    near_peak = max((task.memory for task in tasks), default=0) - _RUNTIME
    if not runtimes or near_peak <= resources.memory_for(0):
        return list(tasks)
    large = [replace(task, unwanted=runtimes) for task in tasks if task.memory > near_peak]
    return [*large, *(task for task in tasks if task.memory <= near_peak)]


def memory_of(job: Job) -> int:
    """The bytes to reserve before it starts."""
    if job.case.procedure.is_hunt:
        return _HUNTER
    return resources.with_margin(job.measured_memory) or resources.memory_for(4 * job.case.model.parameters)


def task_for(job: Job, timeout: float, function: str = "", argument: Any = None) -> WorkerTask:
    """Return the task that tests the job, or that calls another function with the job's needs."""
    model = job.case.model
    code = "" if model.source.kind in (SourceKind.CATALOGUE, SourceKind.DATA) else model.location
    if job.case.recipe.decode:
        code += str(job.case.recipe.decode[0])
    if job.case.procedure.forks:
        code += "forks"
    return WorkerTask(
        function or f"converter_tests.{job.case.procedure.entry}",
        argument or job,
        timeout,
        log=job.log,
        memory=memory_of(job),
        user_code=code + job.case.target.file,
        group=job.shared_export,
        gpu=targets.needs_gpu(job.case.target),
        # A user's model may have grown since it was measured, so its worker may still ask for more.
        memory_is_known=bool(job.measured_memory) and job.case.self_contained,
    )


def result_of(job: Job, outcome: Outcome) -> Result:
    """For a task that returned nothing: what it had reported, and how it ended."""
    assert outcome.failure is not None
    stage, result = outcome.progress or (Stage.BUILD, not_compared(*job.case.key))
    message = outcome.detail
    fault = Fault(str(outcome.exit_code)) if outcome.failure is Status.CRASH else None
    words = _last_words(job.log) if outcome.failure is Status.CRASH else ""
    if words:
        message += f"\nits last output: {words}"
    return with_failure(result, stage, outcome.failure, message, fault)


def _last_words(log: Path) -> str:
    with contextlib.suppress(OSError), log.open("rb") as file:
        file.seek(max(log.stat().st_size - 64_000, 0))
        lines = file.read().decode(errors="replace").partition("Fatal Python error")[0].strip().splitlines()
        return lines[-1][-300:] if lines else ""
    return ""


def finish(job: Job, outcome: Outcome) -> Finished:
    result, code_files = (result_of(job, outcome), ()) if outcome.failure else outcome.value
    if result.cached:
        clear(job.folder, (RECORD, LOG))
        record_case(job.folder)
        return Finished(job, result)
    result = replace(result, seconds=round(outcome.seconds, 2), log=str(job.log))
    if result.failed and shutil.disk_usage(job.folder).free < _NO_ROOM:
        clear(job.folder)  # half a file is no evidence, and the results need the room
        message = f"the disk that holds {job.folder} is full; free some space, or choose another with --out"
        result = replace(result, status=Status.ERROR, message=message, wrong_call=True, artifact=None, log=None)
    elif result.failed or job.keeps_files:
        record_case(job.folder)
    elif job.case.procedure.is_hunt:
        shutil.rmtree(job.folder)
        result = replace(result, artifact=None, log=None)
    else:
        clear(job.folder, (RECORD, LOG))
        record_case(job.folder)
        if result.artifact and not os.path.exists(result.artifact):
            result = replace(result, artifact=None)
    return Finished(job, result, code_files)


def run_locally(
    jobs: Sequence[Job],
    settings: Settings,
    on_tick: Callable[[Running], None] = lambda running: None,
    threads: int | None = None,
) -> Iterator[Finished]:
    """Starts the cases in about the order given. Closing the iterator kills what is running."""

    def reuse(outcome: Outcome) -> bool:
        case = outcome.task.argument.case
        if case.procedure.forks:  # it only waits for children of its own
            return case.model.in_catalogue and not case.target.file
        # An exception while tracing can leave torch in a mode of its own, and a bad file can corrupt the heap.
        # Users' code can change anything in a process.
        fresh = settings.ci and not case.procedure.is_hunt
        return not (fresh or outcome.value[0].status is not Status.PASS or outcome.task.user_code)

    def tick(running: Sequence[tuple[WorkerTask, Any, Count]]) -> None:
        on_tick([(task.argument.case, progress[0] if progress else None, count) for task, progress, count in running])

    def start(task: WorkerTask) -> None:
        if task.argument.folder in under_way:  # it was killed, and gets a second try
            record_case(task.argument.folder)
        make_room(task.argument.folder, settings.out)
        under_way.add(task.argument.folder)

    def record_unfinished() -> None:
        for folder in under_way:
            record_case(folder)

    under_way: set[Path] = set()
    workers = min(settings.workers, max(len(jobs), 1))
    with contextlib.ExitStack() as stack:
        stack.callback(record_unfinished)
        exports = stack.enter_context(SharedExports(jobs, settings.out / ".exports"))
        pool = stack.enter_context(Pool(preload_for(jobs), workers, settings.memory, reuse, tick, on_start=start))
        pool.threads = threads or pool.threads
        tasks = [task_for(job, settings.timeout) for job in exports.jobs]
        for task in largest_first(tasks, _late_imports(jobs)) if settings.ci else tasks:
            pool.submit(task)
        for outcome in pool:
            exports.release(outcome.task.argument)
            under_way.remove(outcome.task.argument.folder)
            yield finish(outcome.task.argument, outcome)
