"""Progress as plain lines, for logs and unittest."""

import contextlib
import sys
import time
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path

from ..core.case import Case, Count, Running
from ..core.files import shown
from ..core.result import Result, Stage, Status
from ..core.text import printable
from .messages import named_figure, outcome

_QUIET_SECONDS = 60
_QUIET_WHILE_COUNTING = 10


def activity(stage: Stage | None, count: Count) -> str:
    if not count:
        return stage or "starting"
    number, done, total, seconds_left = count
    return f"{stage}, round {number}: {done} of {total} inputs, {timedelta(seconds=round(seconds_left))} left in it"


def say(text: str) -> None:
    """A run goes on when nobody is reading."""
    with contextlib.suppress(OSError, ValueError):
        print(printable(text), file=sys.stderr, flush=True)


def header(cases: Sequence[Case], out: Path, ci: bool) -> str:
    specs = dict.fromkeys(case.target for case in cases)
    names = [s.label + (" (for tflite)" if s.typed.lower().partition(":")[0] == "tflite" else "") for s in specs]
    count = f"{len(cases)} case{'s' * (len(cases) != 1)}"
    return printable(f"converter-tests: {count} on {', '.join(names)}{', IS_CI' * ci}; output in {shown(out)}")


class ProgressLines:
    """One line as each case ends, and one a minute while none does."""

    def __init__(self, total: int, only_work: bool = False) -> None:
        self._total = total
        self._only_work = only_work
        self.mid_line = False  # unittest leaves a row of dots, or a test's name, unfinished
        self._done = 0
        self._last = time.monotonic()

    def _say(self, text: str) -> None:
        start = "\n" * self.mid_line
        self.mid_line = False
        say(f"{start}[{self._done}/{self._total}] {text}")
        self._last = time.monotonic()

    def running(self, cases: Running) -> None:
        quiet = _QUIET_WHILE_COUNTING if any(count for *_, count in cases) else _QUIET_SECONDS
        if cases and time.monotonic() - self._last > quiet:
            words = (f"{case.model.name} ({activity(stage, count)})" for case, stage, count in cases)
            self._say("running: " + ", ".join(words))

    def finished(self, result: Result) -> None:
        self._done += 1
        if not (result.cached or result.status is Status.SKIPPED):
            figure = f", {named_figure(result)}" if named_figure(result) else ""
            self._say(f"{result.model} on {result.target}: {outcome(result)} ({result.seconds:.1f} s{figure})")
        elif not self._only_work:
            self._say(f"{result.model} on {result.target}: {'pass (resumed)' if result.cached else 'skipped'}")
