"""Markdown, sized for a CI job's summary."""

from collections import Counter

from ..core.result import Result, Status, Support
from ..core.store import Report
from ..core.text import escape
from . import messages
from .messages import by_cause, figure, machine, tally

_ROWS = 200  # GitHub drops a summary past 1 MiB
_MESSAGE = 400  # characters
_CALL = 160  # characters


def _lines(text: str) -> str:
    return "<br>".join(map(escape, filter(str.strip, text[:_MESSAGE].splitlines())))


def render(report: Report) -> str:
    counts = Counter((result.target, result.status) for result in report.results)
    lines = [
        f"# converter-tests: {tally(report.results)}",
        "",
        f"| target | {' | '.join(Status)} |",
        "|---" * (len(Status) + 1) + "|",
    ]
    for target in sorted({target for target, _ in counts}):
        lines.append(f"| {escape(target)} | {' | '.join(str(counts[target, status]) for status in Status)} |")
    room = _ROWS
    for cause, results in by_cause(report.results):
        if room > 0:
            lines += ["", f"## {escape(cause)}", "", "| model | error | message |", "|---|---|---|"]
            lines += [f"| {escape(r.model)} | {figure(r)} | {_lines(r.message)} |" for r in results[:room]]
        room -= len(results)
    lines += ["", f"{-room} more failures are in report.html."] if room < 0 else []
    remarks = [(r, note) for r in report.results if r.status is Status.PASS for note in r.unchecked]
    if remarks:
        lines += ["", "## What the passes did not check", "", "| model | target | not checked |", "|---|---|---|"]
        lines += [f"| {escape(r.model)} | {escape(r.target)} | {_lines(note)} |" for r, note in remarks[:_ROWS]]
        if len(remarks) > _ROWS:
            lines += ["", f"{len(remarks) - _ROWS} more are in report.html."]
    lines += _support(report)
    lines += ["", "## Environment", "", *(f"- {name}: {escape(value)}" for name, value in machine(report.environment))]
    return "\n".join(lines) + "\n"


def _support(report: Report) -> list[str]:
    rows = messages.matrix(report.results)
    if not rows:
        return []
    targets = sorted({target for row in rows.values() for target in row})
    lines = ["", "## Operator support", "", "Where only some samples work, one that does not is shown.", ""]
    lines += [f"| operator | {' | '.join(map(escape, targets))} |", "|---" * (len(targets) + 1) + "|"]
    return lines + [
        f"| {escape(name)} | {' | '.join(_cell(row.get(t)) for t in targets)} |" for name, row in rows.items()
    ]


def _cell(result: Result | None) -> str:
    if result is None:
        return ""
    others = [trial for trial in result.trials if trial.support is not Support.RIGHT]
    worst = min(others, key=lambda trial: trial.support is Support.REFUSED, default=None)
    shown = f": {escape(worst.call[:_CALL])}" if worst and result.status is not Status.SKIPPED else ""
    return messages.sample_counts([result]) + shown
