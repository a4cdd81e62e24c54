"""Keeps the record of a case while it runs, so that however it ends there is a result."""

import contextlib
import errno
import time
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from ..core.artifact import Artifact
from ..core.errors import UsageError, describe, fault_of
from ..core.finding import Finding
from ..core.result import FAIL, SUCCESS, Result, Stage, Status, with_failure
from ..core.status import concluded, with_findings
from . import process


class _Stop(Exception):
    """The later stages cannot run, or need not."""


class Stages:
    def __init__(self, result: Result) -> None:
        self.result = result

    @property
    def has_failed(self) -> bool:
        return FAIL in self.result.stages.values()

    def until_one_fails(self) -> contextlib.suppress:
        return contextlib.suppress(_Stop)

    def record(self, **fields: Any) -> None:
        self.result = replace(self.result, **fields)

    def add(self, findings: Iterable[Finding]) -> None:
        self.result = with_findings(self.result, findings)

    def conclude(self, findings: Iterable[Finding]) -> None:
        """Add the last findings, and give the case the status that all of them call for."""
        self.result = concluded(with_findings(self.result, findings))

    def end_if_unchanged(self, earlier_pass: Result | None) -> None:
        """End the case with the earlier pass, if that has the same fingerprint."""
        if earlier_pass is not None and earlier_pass.fingerprint == self.result.fingerprint:
            self.result = earlier_pass
            raise _Stop

    def produced(self, artifact: Artifact) -> Artifact:
        self.record(artifact=str(artifact.path))
        return artifact

    @contextlib.contextmanager
    def __call__(self, stage: Stage, fatal: bool = True) -> Iterator[None]:
        started = time.monotonic()
        if not self.has_failed:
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
            self.result = with_failure(self.result, stage, Status.ERROR, describe(error), fault_of(error))
            disk_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
            self.record(wrong_call=isinstance(error, UsageError) or disk_full)
            if fatal:
                raise _Stop from None
        finally:
            earlier = self.result.stage_seconds.get(stage, 0)
            self.result.stage_seconds[stage] = round(earlier + time.monotonic() - started, 3)
