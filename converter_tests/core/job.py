"""A case, and how one run handles it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .case import Case
from .files import LOG, RECORD
from .result import Result, Stage

Count = tuple[int, int] | None  # during a long pass, the inputs that are done and all of them
Running = Sequence[tuple[Case, Stage | None, Count]]


@dataclass(frozen=True)
class Job:
    case: Case
    folder: Path  # for its log, its record and its files
    keep: bool = False
    save_data: bool = False
    low_memory: bool = False
    skip: str = ""  # the blacklist's reason
    run_despite: str = ""  # that reason, where the case runs all the same because its model was named
    resumable: bool = True
    earlier_pass: Result | None = None  # it still holds if the worker arrives at the same fingerprint
    shared_export: Path | None = None  # where this model's other targets leave and find their common export
    measured_memory: int = 0  # its worker's peak when it last ran to the end

    @property
    def keeps_files(self) -> bool:
        """Even if it passes."""
        return self.keep or self.save_data

    @property
    def record(self) -> Path:
        """Its result, for resuming. A hunt's cases are so many that one that passes keeps no folder."""
        if self.case.procedure.is_hunt:
            return self.folder.with_name(f"{self.folder.name}.json")
        return self.folder / RECORD

    @property
    def log(self) -> Path:
        return self.folder / LOG
