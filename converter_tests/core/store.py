"""``results.json``: writing it, and reading what any release wrote."""

from __future__ import annotations

import dataclasses
import functools
import json
import types
import typing
from enum import Enum
from pathlib import Path
from typing import Any

from .errors import UsageError
from .files import MIB, read_text, write_text
from .result import Result

FORMAT = 1
MAX_SIZE = 256 * MIB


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
        return typing.cast(Report, decode(Report, data, ""))
    except ValueError as error:
        raise UsageError(f"{path}: {error}") from None


@functools.cache
def _fields(kind: type) -> tuple[dict[str, Any], set[str]]:
    missing = dataclasses.MISSING
    required = {f.name for f in dataclasses.fields(kind) if f.default is missing and f.default_factory is missing}
    return typing.get_type_hints(kind), required


def decode(kind: Any, value: Any, where: str) -> Any:
    """Build `kind` from JSON data. Unknown keys are ignored; a wrong type is a ValueError that names its place."""
    if kind is Any or type(value) is kind:
        return value
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return None if value is None else decode(arguments[0], value, where)
    if origin is tuple and isinstance(value, list):
        return tuple(decode(arguments[0], item, f"{where}[{index}]") for index, item in enumerate(value))
    if origin is dict and isinstance(value, dict):
        return {key: decode(arguments[1], item, f"{where}.{key}") for key, item in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        hints, required = _fields(kind)
        if absent := required - value.keys():
            raise ValueError(f"{where.lstrip('.') or 'the file'} has no {min(absent)!r}")
        return kind(**{key: decode(hints[key], item, f"{where}.{key}") for key, item in value.items() if key in hints})
    if origin is None and issubclass(kind, Enum) and value in list(kind):
        return kind(value)
    if kind is float and type(value) is int:
        return float(value)
    raise ValueError(f"{where.lstrip('.')} cannot be {str(value)[:60]!r}")
