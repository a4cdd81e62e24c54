"""The user's files that a case needs on another machine."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from .. import targets
from ..core.case import Case
from ..core.errors import UsageError
from ..core.files import GIB, walk, write_bytes
from ..core.job import Job
from ..sources import EXPORTED, FILE, TORCHSCRIPT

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
