"""Results in, text out."""

import importlib
from pathlib import Path

from ..core.files import write_text
from ..core.store import Report

FILES = {"junit.xml": "junit", "results.csv": "spreadsheet", "summary.md": "markdown", "report.html": "html"}


def write_reports(report: Report, folder: Path) -> None:
    """Every format but ``results.json`` itself."""
    whole = report.with_missing()
    for name, module in FILES.items():
        render = importlib.import_module(f".{module}", __name__).render
        write_text(folder / name, render(whole, folder) if module == "html" else render(whole))
