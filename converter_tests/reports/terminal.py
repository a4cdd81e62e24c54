"""The live display and the closing table."""

import contextlib
import sys
import time
from collections.abc import Iterator, Sequence

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.padding import Padding
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from ..core.case import Running
from ..core.result import Result, Status
from ..core.text import printable
from .messages import named_figure, outcome
from .progress import ProgressLines, activity

_STYLES = {Status.PASS: "green", Status.SKIPPED: "dim", Status.BLIND: "yellow"}


def _status(result: Result) -> Text:
    return Text(outcome(result) + " (resumed)" * result.cached, _STYLES.get(result.status, "bold red"))


class _Display:
    def __init__(self, total: int, live: Live) -> None:
        self._total = total
        self._live = live
        self._done = self._failed = 0
        self._started = time.monotonic()
        self.running([])

    def running(self, cases: Running) -> None:
        minutes, seconds = divmod(int(time.monotonic() - self._started), 60)
        head = Table.grid(padding=(0, 1))
        counts = f"{self._done}/{self._total}, {self._failed} failed, {minutes}:{seconds:02}"
        head.add_row(ProgressBar(self._total, self._done, width=30), Text(counts))
        rows: list[RenderableType] = []
        for case, stage, count in cases[:12]:
            rows.append(Text(printable(f"  {case.model.name} on {case.target.label}: {activity(stage, count)}"), "dim"))
            if count:
                rows.append(Padding(ProgressBar(count[1], count[0], width=28), (0, 2)))
        self._live.update(Group(head, *rows))

    def finished(self, result: Result) -> None:
        self._done += 1
        self._failed += result.failed
        if result.failed:
            self._live.console.print(Text.assemble(_status(result), printable(f" {result.model} on {result.target}")))


@contextlib.contextmanager
def progress(total: int, plain: bool) -> Iterator[ProgressLines | _Display]:
    if plain or not sys.stderr.isatty():
        yield ProgressLines(total)
        return
    with Live(console=Console(stderr=True), transient=True, refresh_per_second=4) as live:
        yield _Display(total, live)


def print_table(listed: Sequence[Result]) -> None:
    table = Table(box=None, pad_edge=False)
    for title in ("model", "target", "status", "difference", "seconds"):
        table.add_column(title, overflow="fold", justify="right" if title == "seconds" else "left")
    for r in listed:
        model, target, figure = (Text(printable(words)) for words in (r.model, r.target, named_figure(r)))
        table.add_row(model, target, _status(r), figure, f"{r.seconds:.1f}")
    Console().print(table)
