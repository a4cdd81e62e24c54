"""One run in one output folder: what is skipped or resumed, what runs, and what is written down."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import filelock

from .. import targets
from ..config.settings import Settings
from ..core import store
from ..core.environment import describe_machine
from ..core.errors import UsageError
from ..core.files import digest, shown
from ..core.job import Job
from ..core.result import Result, Status
from ..reports import write_reports
from ..sources import CATALOGUES
from . import order
from .cache import Cache, read_record, write_record
from .local import Finished, Running, run_locally
from .next_step import with_next_step


@contextlib.contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Hold an output folder against other runs. The lock goes with its process, so it is never stale."""
    lock = filelock.FileLock(folder / ".lock", timeout=0, thread_local=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise UsageError(f"another run is using {shown(folder)}; wait for it, or choose another with --out") from None
    except OSError as error:
        raise UsageError(
            f"cannot use {shown(folder)} for output: {error.strerror}; choose another with --out"
        ) from None
    try:
        yield
    finally:
        lock.release()


class Session:
    """Enter it, then `run` cases. However it is left, finished results are in ``results.json``."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.results: dict[tuple[str, str], Result] = {}
        packages = [*(package for source in CATALOGUES for package in source.packages), *targets.PACKAGES]
        self.environment: dict[str, Any] = {**describe_machine(packages), "is_ci": settings.ci}
        self._cleanup = contextlib.ExitStack()
        self._started = time.time()
        self._next_save = 0.0
        self._saved = False
        self._expected = 0

    def __enter__(self) -> Session:
        self._cleanup.enter_context(claim(self.settings.out))
        self._cleanup.callback(self._finish)
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @property
    def report(self) -> store.Report:
        facts = {
            "seconds": round(time.time() - self._started, 1),
            "unfinished": max(self._expected - len(self.results), 0),
        }
        return store.Report({**self.environment, **facts}, tuple(self.results[key] for key in sorted(self.results)))

    def share(self, jobs: Sequence[Job]) -> Sequence[Job]:
        """This run's shard of a selection, recorded so that a merge can tell which shards are missing."""
        if not self.settings.shard:
            return jobs
        index, count = self.settings.shard
        selection = digest(sorted((*job.case.key, bool(job.skip)) for job in jobs))
        self.environment["shard"] = {"index": index, "count": count, "selection": selection}
        return order.shard(jobs, index, count)

    def run(
        self, jobs: Sequence[Job], on_tick: Callable[[Running], None] = lambda running: None, in_order: bool = False
    ) -> Iterator[Result]:
        """Results as they come. Unless `in_order`, the longest cases start first, so that none ends the run alone."""
        self._expected = len(self.results.keys() | {job.case.key for job in jobs})
        return self._cleanup.enter_context(contextlib.closing(self._run(jobs, on_tick, in_order)))

    def _run(self, jobs: Sequence[Job], on_tick: Callable[[Running], None], in_order: bool) -> Generator[Result]:
        cache, began = Cache(self.environment["packages"]), time.time()
        waiting: list[tuple[float, Job]] = []
        keys: dict[Path, str] = {}
        for job in jobs:
            if job.skip:
                yield self.add(Result(*job.case.key, Status.SKIPPED, message=job.skip))
                continue
            record = read_record(job)
            passed = cache.earlier_pass(job, record)
            if passed and not passed.fingerprint:
                yield self.add(passed)
                continue
            if passed:  # the model is the user's, or downloaded: only building it shows whether it has changed
                job = replace(job, earlier_pass=passed)
            keys[job.folder] = cache.key(job.case)
            waiting.append((record.result.seconds if record else order.estimate(job), job))
        if not in_order:
            waiting.sort(key=lambda pair: -pair[0])
        with contextlib.closing(self._execute([job for _, job in waiting], on_tick)) as finished:
            for done in finished:
                result = self.add(with_next_step(done.job.case, done.result))
                if not result.cached:
                    write_record(done.job, result, keys[done.job.folder], done.code_files, began)
                if time.monotonic() > self._next_save:
                    self._save()
                yield result

    def _execute(self, jobs: Sequence[Job], on_tick: Callable[[Running], None]) -> Generator[Finished]:
        if jobs and self.settings.ray:
            from .cluster import run_on_ray

            yield from run_on_ray(jobs, self.settings, on_tick)
        elif jobs:
            yield from run_locally(jobs, self.settings, on_tick)

    def add(self, result: Result) -> Result:
        self.results[result.key] = result
        return result

    def _save(self) -> None:
        started = time.monotonic()
        store.save(self.report, self.settings.out, keep_previous=not self._saved)
        self._saved = True
        # Saving takes longer as results pile up, so do it for at most a hundredth of the time.
        self._next_save = time.monotonic() + 100 * (time.monotonic() - started)

    def _finish(self) -> None:
        if self.results or "shard" in self.environment:  # an empty shard must not look like a missing one
            self._save()
            write_reports(self.report, self.settings.out)
