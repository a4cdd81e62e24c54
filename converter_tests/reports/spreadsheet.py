"""CSV: one row a result, one column a stage."""

import csv
import io

from ..core.result import INFINITE, Stage
from ..core.store import Report
from ..core.text import printable
from .messages import machine

_FACTS = ("Platform", "CPU", "Memory (GiB)", "Packages")


def _as_text(value: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    value = printable(value)
    return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith("\t") else value


def render(report: Report) -> str:
    stream = io.StringIO()
    writer = csv.writer(stream)
    figures = ["seconds", "cached", "relative_error", "snr_db"]
    machine_columns = ["platform", "cpu", "memory_gib", "packages"]
    writer.writerow(["model", "target", "status", *Stage, *figures, "message", *machine_columns, "unchecked"])
    facts = [_as_text(dict(machine(report.environment)).get(label, "")) for label in _FACTS]
    for result in report.results:
        texts = [result.model, result.target, result.status, *(result.stages.get(stage, "") for stage in Stage)]
        numbers = [getattr(result, name) for name in figures]
        if (result.relative_error or 0) >= INFINITE:
            numbers[figures.index("relative_error")] = "NaN" if any(one.nans for one in result.outputs) else "inf"
        unchecked = _as_text("\n".join(result.unchecked))
        writer.writerow([*map(_as_text, texts), *numbers, _as_text(result.message), *facts, unchecked])
    return stream.getvalue()
