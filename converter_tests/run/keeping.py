"""The user's files: those that a case reads, on this machine or another, and those that it leaves to keep."""

import itertools
import os
import shutil
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from .. import targets
from ..core.case import Case, Job
from ..core.errors import UsageError
from ..core.files import GIB, contents_digest, copy_whole, folder_name, walk, write_bytes, written_whole
from ..core.model_settings import Weights
from ..core.ownership import case_files
from ..core.result import Result, Status
from ..sources import EXPORTED, FILE, LIVE, TORCHSCRIPT

MAX_BYTES = 4 * GIB
Parcel = dict[str, bytes]  # by absolute path


def files_of(case: Case, extra: Sequence[Path]) -> tuple[Path, ...]:
    """What importing the model read, the Python files beside those, and every file that a setting names."""
    code = [Path(file) for file in (*case.model.code_files, case.target.file) if file]
    # A function may import a neighbour only when it is called.
    neighbours = [file for folder in {file.parent for file in code} for file in folder.glob("*.py")]
    named = [*case.recipe.paths(), *targets.flow_of(case.target).option_files(dict(case.target.options)).values()]
    return tuple(sorted({*code, *neighbours, *named, *extra}))


def pack(paths: Sequence[Path]) -> Parcel:
    files = [Path(file) for path in paths for file in (walk(str(path), hidden=True) if path.is_dir() else [path])]
    if sum(file.stat().st_size for file in files) > MAX_BYTES:
        raise UsageError(f"the files to ship for one model are past the limit of {MAX_BYTES // GIB} GiB")
    return {os.path.abspath(file): file.read_bytes() for file in files}


def unpack(parcel: Parcel, root: Path) -> None:
    for name, data in parcel.items():
        path = _under(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_bytes(path, data)


def _under(root: Path, path: Path | str) -> Path:
    return root / os.path.abspath(path).lstrip("/")


def moved(job: Job, root: Path) -> Job:
    """The job with every path that it holds moved under `root`."""

    def move(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(move, value))
        return _under(root, value) if isinstance(value, Path) else value

    model = job.case.model
    target = job.case.target
    if model.source in (FILE, EXPORTED, TORCHSCRIPT):
        model = replace(model, location=str(_under(root, model.location)))
    files = targets.flow_of(target).option_files(dict(target.options))
    options = tuple((key, str(_under(root, value)) if key in files else value) for key, value in target.options)
    target = replace(target, options=options, file=target.file and str(_under(root, target.file)))
    recipe = replace(job.case.recipe, **{key: move(value) for key, value in vars(job.case.recipe).items()})
    case = replace(job.case, model=model, target=target, recipe=recipe)
    return replace(job, case=case, folder=_under(root, job.folder))


# Protects what the user needs from the emptying of a case's folder: the files to keep, and the files to read.

KEPT = "kept"  # the folder, in the output folder, that no command removes anything from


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
    has_data = any(finding.code == "data-saved" for finding in result.findings)  # so the file and its data are whole
    is_wanted = has_data or (job.keeps_files and result.status is Status.PASS and not job.case.is_shipped)
    artifact = Path(result.artifact or "")
    # A live module's folder is never used twice.
    if not (is_wanted and artifact.is_relative_to(job.folder)) or job.case.model.source == LIVE:
        return result
    folder = keep(job.folder, _name(job, result), out)
    return replace(result, artifact=str(folder / artifact.relative_to(job.folder)))


def with_lasting_answer(job: Job, result: Result, out: Path) -> Result:
    """Move the reproducer or the repaired file that `explain` has made likewise."""

    def moved(folder: Path, label: str) -> Path:
        kept = keep(folder, f"{_name(job, result)}-{label}", out)
        shutil.rmtree(folder)
        return kept

    culprit = result.culprit
    if culprit and culprit.reproducer:
        culprit = replace(culprit, reproducer=str(moved(Path(culprit.reproducer), "reproducer")))
    if culprit and culprit.repair and culprit.repair.file:
        file = Path(culprit.repair.file)
        folder = moved(file.parent, "fixed" if culprit.fixed_file else "best")
        repair = replace(culprit.repair, file=str(folder / file.name))
        culprit = replace(culprit, repair=repair, fixed_file=culprit.fixed_file and repair.file)
    elif culprit and culprit.fixed_file:
        file = Path(culprit.fixed_file)
        culprit = replace(culprit, fixed_file=str(moved(file.parent, "fixed") / file.name))
    return replace(result, culprit=culprit)


def keep(source: Path, name: str, out: Path) -> Path:
    """Copy a folder into `kept/`, whole or not at all, and return the copy."""
    # It is named after all its files, since an ONNX file's weights may lie beside it.
    contents = _contents(source)
    usual = out / KEPT / f"{name}-{contents}"
    # The user may have changed an earlier copy.
    folder = next(one for one in _numbered(usual) if not one.exists() or _contents(one) == contents)
    if not folder.exists():
        with written_whole(folder) as draft:
            for file in case_files(source):
                copy_whole(file, draft / file.relative_to(source))
    return folder


def _name(job: Job, result: Result) -> str:
    return folder_name(job.case.model.short_name.lower()) + "-conditioned" * (result.weights == Weights.CONDITIONED)


def is_intact(artifact: Path) -> bool:
    """Whether a kept file, and all that was kept with it, is still as it was."""
    return artifact.is_file() and _contents(artifact.parent) in artifact.parent.name


def _contents(folder: Path) -> str:
    return contents_digest(case_files(folder))[:12]
