"""Results in, text out."""

import importlib
from pathlib import Path

from ..core import ownership
from ..core.files import write_text
from ..core.store import Report

FILES = {"junit.xml": "junit", "results.csv": "spreadsheet", "summary.md": "markdown", "report.html": "html"}


def set_aside_others(folder: Path) -> None:
    """Move away any file that has a report's name, but is not a report as we left it."""
    paths = [folder / name for name in FILES]
    ownership.set_aside(ownership.not_ours(paths, [folder / ownership.LIST]), folder)


def write_reports(report: Report, folder: Path) -> None:
    """Write every format but ``results.json`` itself."""
    whole = report.with_missing()
    set_aside_others(folder)
    try:
        for name, module in FILES.items():
            render = importlib.import_module(f".{module}", __name__).render
            write_text(folder / name, render(whole, folder) if module == "html" else render(whole))
    finally:
        ownership.record_as_ours(folder, [folder / name for name in FILES])
