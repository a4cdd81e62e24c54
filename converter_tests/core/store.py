"""``results.json``: writing it, and reading what any release wrote."""

import dataclasses
import json
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from .errors import UsageError
from .files import MIB, read_text, write_text
from .result import Result

FORMAT = 1
MAX_SIZE = 256 * MIB
_Data = TypeVar("_Data")


@dataclasses.dataclass(frozen=True)
class Report:
    """One run, or several merged."""

    environment: dict[str, Any]
    results: tuple[Result, ...]


def to_json(data: object, indent: int | None = None) -> str:
    return json.dumps(data, default=vars, indent=indent, allow_nan=False)


def dumps(report: Report) -> str:
    """One result a line: easy to grep and to diff."""
    rows = ",\n".join(map(to_json, report.results))
    return f'{{"format": {FORMAT},\n"environment": {to_json(report.environment, 2)},\n"results": [\n{rows}\n]}}\n'


def save(report: Report, folder: Path, keep_previous: bool = True) -> None:
    path = folder / "results.json"
    if keep_previous and path.is_file():
        write_text(folder / "results.previous.json", path.read_text(encoding="utf-8", errors="replace"))
    write_text(path, dumps(report))


def read_json(path: Path, limit: int = MAX_SIZE) -> Any:
    try:
        return json.loads(read_text(path, limit))
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply to read") from None
    except ValueError as error:
        raise UsageError(f"{path} is not valid JSON: {error}") from None


def load(path: Path) -> Report:
    """Read a results file, or the one in a folder."""
    path = path / "results.json" if path.is_dir() else path
    data = read_json(path)
    if not isinstance(data, dict) or "format" not in data:
        raise UsageError(f"{path} is not a results file: it has no 'format'")
    if data["format"] != FORMAT:
        raise UsageError(f"{path} has format {data['format']!r}; this release reads {FORMAT}. Upgrade converter-tests.")
    try:
        return decode(Report, data)
    except ValueError as error:
        raise UsageError(f"{path}: {error}") from None


def decode(kind: type[_Data], data: Any) -> _Data:
    """Build `kind` from JSON data. Unknown keys are ignored; a wrong type is a ValueError that names its place."""
    return msgspec.convert(data, kind)
