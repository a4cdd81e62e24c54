"""Runs cases on a Ray cluster whose nodes share no disk with this machine.

On its node each case goes through the same local workers as here, so crashes and timeouts are results like any
other. A case is tried again only when Ray loses it, with its node or to its memory monitor.
"""

import contextlib
import dataclasses
import os
import shutil
import tempfile
import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import Any

from .. import targets
from ..core.case import Job, Running
from ..core.environment import missing_extra
from ..core.errors import PACKAGE, UsageError, describe
from ..core.ownership import make_room
from ..core.result import Result, Stage, Status
from .keeping import Parcel, files_of, moved, pack, unpack
from .local import Finished, memory_of, run_locally
from .settings import Settings

_RETRIES = 3


def run_on_ray(jobs: Sequence[Job], settings: Settings, on_tick: Callable[[Running], None]) -> Generator[Finished]:
    problem = missing_extra("ray", "ray")
    if problem:
        raise UsageError(problem)
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    try:
        ray.init(settings.ray, runtime_env={"py_modules": [str(PACKAGE)]}, log_to_driver=False, logging_level="ERROR")
    except (ConnectionError, ValueError, RuntimeError) as error:
        hint = (
            "" if "://" in settings.ray else "\nHOST:PORT works only on a node. From elsewhere, give ray://HOST:10001"
        )
        raise UsageError(f"cannot reach a Ray cluster at {settings.ray}: {describe(error)}{hint}") from None
    flying: dict[Any, Job] = {}
    try:
        yield from _drive(ray, deque(jobs), flying, settings, on_tick)
    finally:
        for reference in flying:
            ray.cancel(reference, force=True)
        ray.shutdown()


def _drive(
    ray: Any, waiting: deque[Job], flying: dict[Any, Job], settings: Settings, on_tick: Callable[[Running], None]
) -> Generator[Finished]:
    # With any other max_retries, Ray retries without end what its memory monitor kills.
    remote = ray.remote(max_retries=0)(_run_on_node)
    losses: Counter[Path] = Counter()
    parcels: dict[tuple[Path, ...], Any] = {}
    essentials = Settings(timeout=settings.timeout, ci=settings.ci, jobs=1)
    nodes = []
    surveyed = 0.0
    while waiting or flying:
        if time.monotonic() > surveyed + 2:
            nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
            surveyed = time.monotonic()
        workers = [node for node in nodes if node.get("CPU")]
        # A bounded window keeps each wait short however many cases there are.
        window = settings.jobs or max(2 * int(sum(node["CPU"] for node in workers)), 2)
        while waiting and len(flying) < window:
            job = waiting.popleft()
            gpus = int(targets.needs_gpu(job.case.target))
            if gpus and not any(node.get("GPU") for node in nodes):
                raise UsageError(f"{job.case.target.label} needs a GPU, and no node of the cluster has one")
            # A request that no node can meet would wait for ever; let it try on the largest.
            largest = max((int(node.get("memory", 0)) for node in workers), default=0)
            memory = min(memory_of(job), largest)
            files = files_of(job.case, settings.ship)
            if files not in parcels:
                parcels[files] = ray.put(pack(files))
            request = remote.options(num_cpus=1, num_gpus=gpus, memory=memory or None)
            flying[request.remote(job, essentials, parcels[files], os.getcwd())] = job
        on_tick([(job.case, None, None) for job in flying.values()])
        for reference in ray.wait(list(flying), timeout=0.25)[0]:
            job = flying.pop(reference)
            try:
                yield _collect(job, settings.out, *ray.get(reference))
            except ray.exceptions.RayTaskError as error:
                yield _collect(
                    job, settings.out, Result(*job.case.key, Status.ERROR, Stage.BUILD, describe(error.cause)), (), {}
                )
            except ray.exceptions.RayError as error:
                losses[job.folder] += 1
                if losses[job.folder] <= _RETRIES:
                    waiting.append(job)
                else:
                    message = f"Ray lost the case {losses[job.folder]} times: {describe(error)}"
                    yield _collect(job, settings.out, Result(*job.case.key, Status.CRASH, Stage.BUILD, message), (), {})


def _collect(job: Job, out: Path, result: Result, code_files: tuple[str, ...], parcel: Parcel) -> Finished:
    make_room(job.folder, out)
    unpack({name: data for name, data in parcel.items() if Path(name).is_relative_to(job.folder)}, Path("/"))
    if job.case.procedure.is_hunt and not parcel:
        shutil.rmtree(job.folder)
    return Finished(job, result, code_files)


def _run_on_node(
    job: Job, settings: Settings, parcel: Parcel, directory: str
) -> tuple[Result, tuple[str, ...], Parcel]:
    """The caller's files are laid out under a scratch folder as they are under the caller's root."""
    root = Path(tempfile.mkdtemp(prefix="converter-tests-")).resolve()
    try:
        unpack(parcel, root)
        here = moved(job, root)
        (root / directory.lstrip("/")).mkdir(parents=True, exist_ok=True)
        with contextlib.chdir(root / directory.lstrip("/")):
            (done,) = run_locally([here], settings, threads=1)

        def home(text: str) -> str:
            return text.replace(str(root), "")

        result = done.result
        places = {key: home(value) for key in ("artifact", "log", "message") if (value := getattr(result, key))}
        files = [path for path in here.folder.rglob("*") if path.is_file()]
        code_files = tuple(home(file) for file in done.code_files if file.startswith(str(root)))
        changes: dict[str, Any] = places
        if result.failing_input and result.failing_input.file:
            changes["failing_input"] = dataclasses.replace(result.failing_input, file=home(result.failing_input.file))
        return (
            dataclasses.replace(result, **changes),
            code_files,
            {home(str(path)): path.read_bytes() for path in files},
        )
    finally:
        shutil.rmtree(root, ignore_errors=True)
