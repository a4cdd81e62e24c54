"""Markdown, sized for a CI job's summary."""

import re
from collections import Counter

from ..core.result import Status
from ..core.store import Report
from .messages import by_cause, figure, machine, printable, tally

_ROWS = 200  # GitHub drops a summary past 1 MiB


def escape(text: str) -> str:
    """Text that stays text on one line, in a table too."""
    return re.sub(r"([\\`*_{}\[\]()<>#+!|~&$@:])", r"\\\1", " ".join(printable(text).split()))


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
            lines += [f"| {escape(r.model)} | {figure(r)} | {escape(r.message[:400])} |" for r in results[:room]]
        room -= len(results)
    lines += ["", f"{-room} more failures are in report.html."] if room < 0 else []
    if remarks := [(r, note) for r in report.results if r.status is Status.PASS for note in r.unchecked]:
        lines += ["", "## What the passes did not check", "", "| model | target | not checked |", "|---|---|---|"]
        lines += [f"| {escape(r.model)} | {escape(r.target)} | {escape(note[:400])} |" for r, note in remarks[:_ROWS]]
        if len(remarks) > _ROWS:
            lines += ["", f"{len(remarks) - _ROWS} more are in report.html."]
    lines += ["", "## Environment", "", *(f"- {name}: {escape(value)}" for name, value in machine(report.environment))]
    return "\n".join(lines) + "\n"
