"""One run in one output folder: what is skipped or resumed, what runs, and what is written down."""

from __future__ import annotations

import contextlib
import os
import shlex
import sys
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from .. import targets
from ..core import store
from ..core.case import Job, Running
from ..core.environment import describe_machine
from ..core.errors import UsageError
from ..core.files import digest, folder_name
from ..core.finding import FindingKind, Severity
from ..core.result import Result, Stage, Status
from ..core.status import with_findings
from ..reports import FILES
from ..reports.pictures import with_pictures, without_pictures
from ..sources import CATALOGUES
from ..targets import onnx2tf_program
from . import order
from .cache import Cache, read_record, write_record
from .keeping import folder_clear_of, named_files, with_lasting_file
from .ledger import Ledger, claim
from .local import Finished, run_locally
from .next_step import with_next_step
from .settings import Settings

# Those whose versions the results name.
PACKAGES = (*(package for source in CATALOGUES for package in source.packages), *targets.PACKAGES)

BLACKLISTED = FindingKind(
    "blacklisted",
    Severity.NOTE,
    "it ran because it was named, though it is {reason}. "
    "A pattern, a whole file and the setting `models` skip what is blacklisted",
)


def machine() -> dict[str, Any]:
    found = describe_machine(PACKAGES)
    return {**found, "packages": found["packages"] | onnx2tf_program.versions()}


def _command() -> str:
    """As it was typed, without the interpreter's path."""
    words = sys.orig_argv[1:] if sys.orig_argv[1:2] == sys.argv[:1] != ["-c"] else sys.orig_argv
    return shlex.join([os.path.basename(words[0]), *words[1:]]) if words else ""


def _with_blacklist_note(job: Job, result: Result) -> Result:
    return with_findings(result, [BLACKLISTED(reason=job.run_despite)]) if job.run_despite else result


def record_refusal(out: Path, reason: str, always: bool = False) -> None:
    """Keep the last run's reports from standing for a run that was refused before it had a session.

    With `always`, reports are written even where there were none.
    """
    if always or any((out / name).exists() for name in (store.NAME, *FILES)):
        # The folder may be in use or unwritable. The refusal itself is what the user must hear.
        with contextlib.suppress(UsageError), Session(Settings(out=out)) as session:
            session.ledger.refuse(reason)


class Session:
    """Enter it before selecting, then `run` cases. However it is left, the output folder says how far it came."""

    def __init__(self, settings: Settings, adding: bool = False) -> None:
        """With `adding`, the results that are already in the folder stay."""
        self.settings = settings
        self.ledger = Ledger(settings.out, {**machine(), "is_ci": settings.ci, "command": _command()})
        self._begin: Callable[[], None] | None = self.ledger.carry_on if adding else self.ledger.begin
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Session:
        with contextlib.ExitStack() as cleanup:
            cleanup.enter_context(claim(self.settings.out))
            cleanup.callback(self.ledger.refresh, now=True)
            if self._begin:
                self._begin()
            self._begin = None
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._cleanup:
            if isinstance(error, UsageError):
                with contextlib.suppress(UsageError):  # the first error says more than a full disk would
                    self.ledger.refuse(str(error))

    def share(self, jobs: Sequence[Job]) -> Sequence[Job]:
        """This run's shard of a selection, recorded so that a merge can tell which shards are missing."""
        if not self.settings.shard or all(job.skip for job in jobs):  # one shard may check nothing, but not all
            return jobs
        index, count = self.settings.shard
        selection = digest(sorted((*job.case.key, bool(job.skip)) for job in jobs))
        self.ledger.environment["shard"] = {"index": index, "count": count, "selection": selection}
        return order.shard(jobs, index, count)

    def run(
        self,
        jobs: Sequence[Job],
        on_tick: Callable[[Running], None] = lambda running: None,
        in_order: bool = False,
        owner: str = "",
    ) -> Iterator[Result]:
        """Results as they come. Unless `in_order`, the longest cases start first, so that none ends the run alone."""

        def tick(running: Running) -> None:
            self.ledger.refresh()
            on_tick(running)

        self.ledger.expect((job.case.key for job in jobs), owner)
        self.ledger.save()
        return self._cleanup.enter_context(contextlib.closing(self._run(jobs, tick, in_order, owner)))

    def _run(
        self, jobs: Sequence[Job], on_tick: Callable[[Running], None], in_order: bool, owner: str
    ) -> Generator[Result]:
        cache = Cache()
        began = time.time()
        named = named_files(job.case for job in jobs)
        waiting: list[tuple[float, Job]] = []
        settled: list[Result] = []
        keys: dict[Path, str] = {}
        for job in jobs:
            if job.skip:
                settled.append(self.ledger.add(Result(*job.case.key, Status.SKIPPED, message=job.skip), owner))
                continue
            if any(other.failed for other in self.ledger.of_others(job.case.key, owner)):
                job = replace(job, folder=job.folder / folder_name(owner or "again"))  # the other failure's files stay
            job = replace(job, folder=folder_clear_of(job.folder, named))
            record = read_record(job)
            passed = cache.earlier_pass(job, record)
            if passed is not None and not passed.fingerprint:
                settled.append(self.ledger.add(_with_blacklist_note(job, passed), owner))
                continue
            if passed is not None:  # only a worker can tell whether such a model has changed, in an emptied folder
                job = replace(job, earlier_pass=with_pictures(passed))
            keys[job.folder] = "" if self.settings.ray else cache.key(job.case)  # it describes this machine
            if record and record.result.stage is Stage.COMPARE:  # a case that stopped sooner never reached its peak
                job = replace(job, measured_memory=record.result.peak_memory or 0)
            waiting.append((record.result.seconds if record else order.estimate(job), job))
        self.ledger.save()
        self.ledger.refresh(now=True)
        yield from settled
        if not in_order:
            waiting.sort(key=lambda pair: -pair[0])
        with contextlib.closing(self._execute([job for _, job in waiting], on_tick)) as finished:
            for done in finished:
                result = with_lasting_file(done.job, done.result, self.settings.out)
                result = without_pictures(result, done.job.folder)
                result = with_next_step(done.job.case, result, self.settings.out)
                shown_result = self.ledger.add(_with_blacklist_note(done.job, result), owner)
                self.ledger.save()
                if not result.cached:
                    write_record(done.job, result, keys[done.job.folder], done.code_files, began)
                yield shown_result
        self.ledger.refresh(now=True)

    def _execute(self, jobs: Sequence[Job], on_tick: Callable[[Running], None]) -> Generator[Finished]:
        if jobs and self.settings.ray:
            from .cluster import run_on_ray

            yield from run_on_ray(jobs, self.settings, on_tick)
        elif jobs:
            yield from run_locally(jobs, self.settings, on_tick)
