"""What the output folder says about a run. It is written ahead, so a run that is killed never looks finished."""

import contextlib
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import filelock

from ..core import ownership, store
from ..core.errors import UsageError
from ..core.files import shown, write_bytes, write_text
from ..core.finding import FindingKind, Severity
from ..core.result import Key, Result
from ..core.status import with_findings
from ..reports import FILES, set_aside_others, write_reports
from ..reports.pictures import without_pictures

PREVIOUS = "results.previous.json"
_EARLIER = "an earlier run"

PASSED_ELSEWHERE = FindingKind(
    "passed-elsewhere", Severity.NOTE, "another run of this case did not fail, which does not undo this failure"
)


@contextlib.contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Hold an output folder against other commands. The lock goes with its process, so it is never stale."""
    lock = filelock.FileLock(folder / ".lock", timeout=0, thread_local=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise UsageError(f"another run is using {shown(folder)}; wait for it, or choose another with --out") from None
    except OSError as error:
        raise UsageError(
            f"cannot use {shown(folder)} for output: {error.strerror}; choose another with --out"
        ) from None
    try:
        yield
    finally:
        lock.release()


def _read(place: Path) -> store.Report | None:
    with contextlib.suppress(UsageError):
        return store.load(place)
    return None


def keep_previous(folder: Path) -> None:
    """Make the folder's results the previous ones. A run that got no case under way does not push real ones out."""
    ownership.set_aside(_foreign_results(folder), folder)
    earlier = _read(folder)
    if earlier is not None and not all(result.wrong_call for result in earlier.results):
        (folder / store.NAME).replace(folder / PREVIOUS)  # this needs no room, so a full disk leaves no old pass
        if (cleaned := _without_pictures(earlier, folder)) != earlier:
            write_text(folder / PREVIOUS, store.dumps(cleaned))


def replace_results(report: store.Report, folder: Path) -> None:
    """Write results that come from elsewhere."""
    keep_previous(folder)
    write_text(folder / store.NAME, store.dumps(_without_pictures(report, folder)))


def _without_pictures(report: store.Report, folder: Path) -> store.Report:
    return replace(report, results=tuple(without_pictures(result, folder) for result in report.results))


def _foreign_results(folder: Path) -> list[Path]:
    """Return the files that have the names of our results, and that hold something else."""
    return [path for path in (folder / store.NAME, folder / PREVIOUS) if path.exists() and _read(path) is None]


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
        set_aside_others(self._folder)
        ownership.set_aside(_foreign_results(self._folder), self._folder)
        paths = [self._folder / name for name in (*FILES, store.NAME, PREVIOUS, ownership.LIST)]
        self._replaced = {path: path.read_bytes() if path.is_file() else None for path in paths}
        for name in FILES:
            (self._folder / name).unlink(missing_ok=True)
        keep_previous(self._folder)
        self._waiting[""] = {store.SELECTION}
        self.save()

    def carry_on(self) -> None:
        """Add to the last run's results, if there are any."""
        earlier = _read(self._folder)
        if earlier is None or not earlier.results:
            self.begin()
            return
        self.environment = earlier.environment
        self._started = None
        self._waiting[_EARLIER] = set(earlier.unfinished)
        for result in earlier.results:
            self._file(result, _EARLIER)

    def undo(self) -> None:
        """Bring the last run's reports back, when there turns out to be no run."""
        for path, data in self._replaced.items():
            path.unlink(missing_ok=True) if data is None else write_bytes(path, data)
            self._reports_due = None

    def refuse(self, reason: str) -> None:
        """Say in the reports why the cases that have no result will get none."""
        if self._started is not None:  # an addition that is refused says nothing about the run that it would join
            self.environment["refused"] = reason
            self.save()

    def expect(self, keys: Iterable[Key], owner: str = "") -> None:
        """All that the owner has yet to run."""
        self._replaced = {}
        self._waiting.get("", set()).discard(store.SELECTION)
        self._waiting[owner] = set(keys)

    def add(self, result: Result, owner: str = "") -> Result:
        result = replace(result, finished=datetime.now(UTC).isoformat(timespec="milliseconds"))
        for name in (owner, _EARLIER):
            self._waiting.get(name, set()).discard(result.key)
        self._file(result, owner)
        return result

    def _file(self, result: Result, owner: str) -> None:
        result = without_pictures(result, self._folder)
        results = self._by_owner.setdefault(result.key, {})
        results.pop(owner, None)
        results[owner] = result
        counted = max(reversed(results.values()), key=lambda one: (one.failed, not one.wrong_call))
        if counted.failed and not all(one.failed for one in results.values()):
            counted = with_findings(counted, [PASSED_ELSEWHERE()])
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
            self._reports_due = None
            self._pause_until = time.monotonic() + 100 * (time.monotonic() - started)
