"""Results in, text out."""

from pathlib import Path

from ..core.files import write_text
from ..core.store import Report


def write_reports(report: Report, folder: Path) -> None:
    """Every format but ``results.json`` itself."""
    from . import html, junit, markdown, spreadsheet

    for name, module in (
        ("results.csv", spreadsheet),
        ("junit.xml", junit),
        ("summary.md", markdown),
        ("report.html", html),
    ):
        write_text(folder / name, module.render(report))
