"""Keeps the record of a case while it runs, so that however it ends there is a result."""

import contextlib
import errno
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from ..compare.verdict import Verdict
from ..core.artifact import Artifact
from ..core.case import Case
from ..core.errors import Fault, UsageError, describe, fault_of
from ..core.result import FAIL, SUCCESS, Result, Stage, Status, not_compared, with_failure
from . import process


class _Stop(Exception):
    """A stage failed, and the later ones cannot run."""


class Stages:
    def __init__(self, case: Case) -> None:
        self.result = not_compared(*case.key)

    @property
    def _has_failed(self) -> bool:
        return FAIL in self.result.stages.values()

    def run(self, steps: Callable[[], None]) -> Result:
        with contextlib.suppress(_Stop):
            steps()
        return self.result

    def record(self, **fields: Any) -> None:
        self.result = replace(self.result, **fields)

    def note(self, *notes: str) -> None:
        self.record(notes=tuple(dict.fromkeys((*self.result.notes, *notes))))

    def unchecked(self, *notes: str) -> None:
        """Notes on what the comparison cannot see, which every front end shows on a pass."""
        self.note(*notes)
        self.record(unchecked=tuple(dict.fromkeys((*self.result.unchecked, *notes))))

    def produced(self, artifact: Artifact) -> Artifact:
        self.record(artifact=str(artifact.path))
        return artifact

    @contextlib.contextmanager
    def __call__(self, stage: Stage, fatal: bool = True) -> Iterator[None]:
        started = time.monotonic()
        if not self._has_failed:
            self.record(stage=stage)
        process.report((stage, self.result))
        try:
            yield
            self.result.stages.setdefault(stage, SUCCESS)
        except BaseException as error:  # sys.exit() in a model or a converter included
            if isinstance(error, KeyboardInterrupt):
                raise
            with contextlib.suppress(OSError, ValueError):
                traceback.print_exc()
            self.fail(stage, Status.ERROR, describe(error), fault_of(error))
            disk_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
            self.record(wrong_call=isinstance(error, UsageError) or disk_full)
            if fatal:
                raise _Stop from None
        finally:
            self.result.stage_seconds[stage] = round(time.monotonic() - started, 3)

    def fail(self, stage: Stage, status: Status, message: str, fault: Fault | None = None) -> None:
        self.result = with_failure(self.result, stage, status, message, fault)

    def judged(self, verdict: Verdict) -> None:
        self.record(outputs=verdict.outputs, probes=verdict.probes)
        self.note(*verdict.notes)
        self.unchecked(*verdict.unchecked)
        if verdict.status is not Status.PASS:
            stage = Stage.RUN if verdict.status is Status.ERROR else Stage.COMPARE
            self.fail(stage, verdict.status, verdict.message, verdict.fault)
        elif self._has_failed:
            self.note("the file was still run, and its outputs match")
        else:
            self.record(status=Status.PASS, message="")
