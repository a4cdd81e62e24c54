"""What the output folder says about a run. It is written ahead, so a run that is killed never looks finished."""

import contextlib
import time
from collections.abc import Iterable
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ..core import store
from ..core.errors import UsageError
from ..core.files import write_bytes, write_text
from ..core.result import Key, Result
from ..reports import FILES, write_reports

PREVIOUS = "results.previous.json"
_SELECTING = ("the selection of models", "")
_EARLIER = "an earlier run"


def _read(folder: Path) -> store.Report | None:
    with contextlib.suppress(UsageError):
        return store.load(folder)
    return None


def set_aside(folder: Path) -> None:
    """Keep the folder's results as the previous ones. A run that finished nothing does not push real ones out."""
    if (folder / store.NAME).is_file() and ((earlier := _read(folder)) is None or earlier.results):
        write_bytes(folder / PREVIOUS, (folder / store.NAME).read_bytes())


class Ledger:
    """A case belongs to an owner, which is a suite's name or else empty. Two owners may each run the same case."""

    def __init__(self, folder: Path, environment: dict[str, Any]) -> None:
        self.environment = environment
        self._folder = folder
        self._started: float | None = time.time()
        self._waiting: dict[str, set[Key]] = {}
        self._by_owner: dict[Key, dict[str, Result]] = {}
        self._rows: dict[Key, tuple[Result, str]] = {}  # what counts for each case, and its line of JSON
        self._replaced: dict[Path, bytes | None] = {}
        self._reports_due: float | None = None  # None while they are up to date
        self._pause_until = 0.0

    def begin(self) -> None:
        """Replace the last run's reports. Until `expect` is called, `undo` can bring them back."""
        paths = [self._folder / name for name in (*FILES, store.NAME, PREVIOUS)]
        self._replaced = {path: path.read_bytes() if path.is_file() else None for path in paths}
        for name in FILES:
            (self._folder / name).unlink(missing_ok=True)
        set_aside(self._folder)
        self._waiting[""] = {_SELECTING}
        self.save()

    def carry_on(self) -> None:
        """Add to the last run's results, if there are any."""
        if (earlier := _read(self._folder)) is None or not earlier.results:
            self.begin()
            return
        self.environment, self._started = earlier.environment, None
        self._waiting[_EARLIER] = set(earlier.unfinished)
        for result in earlier.results:
            self._file(result, _EARLIER)

    def undo(self) -> None:
        """After a wrong call, which ran nothing."""
        for path, data in self._replaced.items():
            path.unlink(missing_ok=True) if data is None else write_bytes(path, data)
            self._reports_due = None

    def expect(self, keys: Iterable[Key], owner: str = "") -> None:
        """All that the owner has yet to run."""
        self._replaced = {}
        self._waiting.get("", set()).discard(_SELECTING)
        self._waiting[owner] = set(keys)

    def add(self, result: Result, owner: str = "") -> Result:
        result = replace(result, finished=datetime.now(UTC).isoformat(timespec="milliseconds"))
        for name in (owner, _EARLIER):
            self._waiting.get(name, set()).discard(result.key)
        self._file(result, owner)
        return result

    def _file(self, result: Result, owner: str) -> None:
        results = self._by_owner.setdefault(result.key, {})
        results.pop(owner, None)
        results[owner] = result
        counted = max(reversed(results.values()), key=lambda one: (one.failed, not one.wrong_call))
        if counted.failed and not all(one.failed for one in results.values()):
            note = "another run of this case did not fail, which does not undo this failure"
            counted = replace(counted, notes=tuple(dict.fromkeys((*counted.notes, note))))
        self._rows[result.key] = counted, store.to_json(counted)

    def of_others(self, key: Key, owner: str = "") -> list[Result]:
        return [result for name, result in self._by_owner.get(key, {}).items() if name != owner]

    @property
    def report(self) -> store.Report:
        unfinished = tuple(sorted(set().union(*self._waiting.values())))
        environment = {**self.environment, "unfinished": len(unfinished)}
        if self._started:
            environment["seconds"] = round(time.time() - self._started, 1)
        return store.Report(environment, tuple(self._rows[key][0] for key in sorted(self._rows)), unfinished)

    def save(self) -> None:
        """``results.json`` now, and the other reports when it is their turn."""
        report = self.report
        write_text(self._folder / store.NAME, store.dumps(report, [self._rows[r.key][1] for r in report.results]))
        self._reports_due = self._pause_until
        self.refresh()

    def refresh(self, now: bool = False) -> None:
        """Reports take longer as results pile up, so they get at most a hundredth of the time."""
        started = time.monotonic()
        if self._reports_due is not None and (now or started >= self._reports_due):
            write_reports(self.report, self._folder)
            self._reports_due, self._pause_until = None, time.monotonic() + 100 * (time.monotonic() - started)
