"""Each case's own record, and whether a recorded pass still holds."""

import contextlib
import functools
import os
import platform
from dataclasses import dataclass, replace
from pathlib import Path

from .. import targets
from ..core import store
from ..core.case import Case, Job, SourceKind
from ..core.environment import cpu_name, installed_stamp, package_stamp, stamp, variables_stamp
from ..core.errors import PACKAGE, UsageError
from ..core.files import MIB, digest, write_text
from ..core.result import Result, Status
from .keeping import is_intact


@dataclass(frozen=True)
class Record:
    result: Result
    key: str = ""  # of everything known before the case runs
    code_files: tuple[str, ...] = ()  # the user's code that it turned out to load
    code_stamp: str = ""
    has_data: bool = False


def read_record(job: Job) -> Record | None:
    with contextlib.suppress(UsageError, ValueError):
        return store.decode(Record, store.read_json(job.record, 16 * MIB))
    return None


class Cache:
    """Looks at each package and file once, so make one for each run, before its cases start."""

    def __init__(self) -> None:
        self._package = functools.cache(package_stamp)
        self._file = functools.cache(lambda path: stamp([path]))
        machine = platform.python_version(), platform.machine(), cpu_name()
        self._everywhere = digest(stamp([PACKAGE]), variables_stamp(), machine)
        self._installed = installed_stamp()

    def key(self, case: Case) -> str:
        flow = targets.flow_of(case.target)
        packages = [*flow.packages, *case.model.source.packages]
        files = [*case.recipe.paths(), *case.model.code_files, *flow.option_files(dict(case.target.options)).values()]
        files += [file for tool in flow.tools for file in tool.files()]
        if case.model.source.kind is SourceKind.DATA:
            files.append(case.model.location)
        return digest(
            self._everywhere,
            self._installed,
            [self._package(name) for name in packages],
            [self._file(path) for path in files],
            (case.model.name, case.model.location, case.model.problem),
            (case.target.label, case.recipe, case.criteria, case.existing),
        )

    def earlier_pass(self, job: Job, record: Record | None) -> Result | None:
        """The recorded pass, if nothing that can be seen without building the model has changed since."""
        if not (job.resumable and record and record.result.status is Status.PASS and record.key == self.key(job.case)):
            return None
        if record.result.gpu:  # the adapter or its driver may have changed, and nothing here would tell
            return None
        if record.code_stamp != stamp(record.code_files) or (job.save_data and not record.has_data):
            return None
        artifact = record.result.artifact
        there = bool(artifact and os.path.isfile(artifact))
        if job.keeps_files and not (there and is_intact(Path(str(artifact)))):
            return None
        return replace(record.result, cached=True, artifact=artifact if there else None)


def write_record(job: Job, result: Result, key: str, code_files: tuple[str, ...] = (), since: float = 0) -> None:
    """`since` is when the run began: code edited after that may not be the code that ran."""
    if any(not os.path.exists(path) or os.stat(path).st_ctime > since for path in code_files):
        key = ""
    record = Record(result, key, code_files, stamp(code_files), job.save_data)
    write_text(job.record, store.to_json(record, indent=1))
