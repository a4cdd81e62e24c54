"""``results.json``: writing it, and reading what any release wrote."""

import dataclasses
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from .errors import UsageError
from .files import MIB, read_text
from .result import Key, Result, Status

NAME = "results.json"
FORMAT = 1
MAX_SIZE = 256 * MIB
SELECTION = ("the selection of models", "")  # it stands in a report for a run that has no case of its own to blame
ALL_SKIPPED = "nothing was checked: every selected case was skipped. If one is blacklisted, name it alone to run it"
_Data = TypeVar("_Data")


@dataclasses.dataclass(frozen=True)
class Report:
    """One run, or several merged."""

    environment: dict[str, Any]
    results: tuple[Result, ...]
    unfinished: tuple[Key, ...] = ()

    @property
    def checked_nothing(self) -> bool:
        """Whether a whole run has ended with no case, or with only skipped ones. One part of a run may."""
        is_part = self.environment.get("shard") or self.environment.get("xdist_worker")
        return not (is_part or self.unfinished) and all(result.status is Status.SKIPPED for result in self.results)

    @property
    def missing(self) -> list[Result]:
        """A failure for each thing that keeps the results from being complete."""
        keys = list(self.unfinished)
        count = self.environment.get("unfinished")
        if isinstance(count, int) and count > len(keys):  # some files of format 1 have only their number
            keys.append((f"{count - len(keys)} unnamed cases", ""))
        if not keys and self.checked_nothing:
            message = ALL_SKIPPED if self.results else "the results hold no case"
            return [Result(*SELECTION, Status.ERROR, message=message)]
        message = "no result: the run was stopped, is still going, or is not among those merged"
        if "refused" in self.environment:
            message = f"no result: the run was refused: {self.environment['refused']}"
        return [Result(*key, Status.ERROR, message=message) for key in keys]

    def with_missing(self) -> "Report":
        """As every report shows it. A pass from before does not stand in for a case that is unfinished now."""
        by_key = {result.key: result for result in self.results}
        absent = {one.key: one for one in self.missing if not (one.key in by_key and by_key[one.key].failed)}
        return Report(self.environment, (*(r for r in self.results if r.key not in absent), *absent.values()))


def to_json(data: object, indent: int | None = None) -> str:
    text = json.dumps(data, default=vars, indent=indent)
    if "Infinity" in text or "NaN" in text:  # JSON has neither
        finite = json.loads(text, parse_constant=lambda word: -1e300 if word.startswith("-") else 1e300)
        return json.dumps(finite, indent=indent)
    return text


def dumps(report: Report, rows: Iterable[str] | None = None) -> str:
    """One result a line: easy to grep and to diff. `rows` are the results, where they are already encoded."""
    head = f'"format": {FORMAT},\n"environment": {to_json(report.environment, 2)}'
    lines = ",\n".join(map(to_json, report.results) if rows is None else rows)
    return f'{{{head},\n"unfinished": {to_json(report.unfinished)},\n"results": [\n{lines}\n]}}\n'


def read_json(path: Path, limit: int = MAX_SIZE) -> Any:
    try:
        return json.loads(read_text(path, limit))
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply to read") from None
    except ValueError as error:
        raise UsageError(f"{path} is not valid JSON: {error}") from None


def load(path: Path) -> Report:
    """Read a results file, or the one in a folder."""
    path = path / NAME if path.is_dir() else path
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
