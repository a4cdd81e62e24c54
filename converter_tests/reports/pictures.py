"""Pictures of the user's inputs are files of their own, since results.json is often uploaded.

A worker returns them inside its result, and so did the files of earlier releases.
"""

import base64
import contextlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ..core.errors import UsageError
from ..core.files import MIB, digest, write_bytes
from ..core.ownership import record_as_ours
from ..core.result import Result
from ..core.task import Side, TaskResult

FOLDER = "report-pictures"


def without_pictures(result: Result, parent: Path) -> Result:
    """Move a result's pictures to a folder in `parent`, and name their files instead."""
    folder = parent / FOLDER
    files = []

    def moved(side: Side) -> Side:
        if not side.picture:
            return side
        try:
            data = base64.b64decode(side.picture)
        except ValueError:
            raise UsageError(f"a picture in the result of {result.model} is not valid base64") from None
        file = folder.absolute() / _name(data)
        folder.mkdir(exist_ok=True)
        write_bytes(file, data)
        files.append(file)
        return replace(side, picture="", picture_file=str(file))

    result = _with_sides(result, moved)
    record_as_ours(folder.absolute(), files)
    return result


def with_pictures(result: Result) -> Result:
    """Read back those of a result's pictures that are still there."""
    return _with_sides(result, lambda side: replace(side, picture=picture_of(side)))


def picture_of(side: Side) -> str:
    """Return a JPEG file in base64, or nothing. A file counts only if it is the one that its name was made from."""
    path = Path(side.picture_file)
    with contextlib.suppress(OSError, ValueError):
        if path.is_file() and path.stat().st_size < MIB and _name(data := path.read_bytes()) == path.name:
            return base64.b64encode(data).decode()
    return side.picture


def _name(data: bytes) -> str:
    return f"{digest(data)}.jpg"


def _with_sides(result: Result, change: Callable[[Side], Side]) -> Result:
    def changed(task: TaskResult) -> TaskResult:
        worst = (replace(one, pytorch=change(one.pytorch), converted=change(one.converted)) for one in task.worst)
        return replace(task, worst=tuple(worst))

    return replace(result, tasks=tuple(map(changed, result.tasks)))
