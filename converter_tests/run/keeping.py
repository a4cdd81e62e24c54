"""Protects what the user needs from the emptying of a case's folder: the files to keep, and the files to read."""

import itertools
import os
import shutil
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path

from ..core.case import Case
from ..core.errors import UsageError
from ..core.files import contents_digest, folder_name, shown
from ..core.job import Job
from ..core.model_settings import Weights
from ..core.ownership import case_files
from ..core.result import Result, Status
from ..sources import LIVE
from .shipping import files_of


def named_files(cases: Iterable[Case]) -> set[Path]:
    """Return every file and folder that these cases were told to read."""
    named: set[Path] = set()
    for case in cases:
        named.update(files_of(case, extra=[case.existing.path] if case.existing else []))
        if os.path.isabs(case.model.location):
            named.add(Path(case.model.location))
    return {form for path in named for form in (path, path.resolve())}


def folder_clear_of(folder: Path, named: Collection[Path]) -> Path:
    """Return a case's folder, or one beside it if emptying that would take away a file that the run must read."""

    def is_needed(candidate: Path) -> bool:
        if not candidate.exists():
            return False
        real = candidate.resolve()
        holds_inputs = any(candidate.glob("*.npz"))
        return any(path.is_relative_to(real) or (holds_inputs and real.is_relative_to(path)) for path in named)

    return next(candidate for candidate in _numbered(folder) if not is_needed(candidate))


def _numbered(folder: Path) -> Iterable[Path]:
    """The folder, and then others beside it. No case's own folder has a plus in its name."""
    others = (folder.with_name(f"{folder.name}+{number}") for number in itertools.count(2))
    return itertools.chain([folder], others)


def with_lasting_file(job: Job, result: Result, out: Path) -> Result:
    """Put what --keep or --save-data asks for where no later run touches it, and point the result there."""
    is_wanted = job.save_data or (job.keep and result.status is Status.PASS)
    artifact = Path(result.artifact or "")
    # A live module's folder is never used twice.
    if not (is_wanted and artifact.is_relative_to(job.folder)) or job.case.model.source == LIVE:
        return result
    # It is named after all its files, since an ONNX file's weights may lie beside it.
    contents = _contents(job.folder)
    kind = "conditioned-" if result.weights == Weights.CONDITIONED else ""
    usual = out / "kept" / f"{folder_name(job.case.model.short_name.lower())}-{kind}{contents}"
    # The user may have changed an earlier copy.
    folder = next(one for one in _numbered(usual) if not one.exists() or _contents(one) == contents)
    try:
        if not folder.exists():
            for file in case_files(job.folder):
                copy = folder / file.relative_to(job.folder)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy)
    except OSError as error:
        raise UsageError(f"cannot copy {shown(artifact)} to {shown(folder)}: {error}") from None
    return replace(result, artifact=str(folder / artifact.relative_to(job.folder)))


def is_intact(artifact: Path) -> bool:
    """Whether a kept file, and all that was kept with it, is still as it was."""
    return artifact.is_file() and _contents(artifact.parent) in artifact.parent.name


def _contents(folder: Path) -> str:
    return contents_digest(case_files(folder))[:12]
