"""One self-contained HTML page."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

import jinja2

from ..core.result import Result, Status
from ..core.store import Report
from . import explanations, messages, pictures, plots

_PLOTTED = 100  # results; the rest keep their text, so that the page still opens
_LEADING = 3
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True, lstrip_blocks=True
)


def _links(result: Result, folder: Path) -> list[tuple[str, str]]:
    """A label and an address for each of its files that is there."""
    reproducer = result.culprit and result.culprit.reproducer
    files = {
        "reproducer": reproducer and os.path.join(reproducer, "README.md"),
        "fixed file": result.culprit and result.culprit.fixed_file,
        "converted file": result.artifact,
        "failing input": result.failing_input and result.failing_input.file,
        "log": result.log,
    }
    there = {label: path for label, path in files.items() if path and os.path.exists(path)}
    return [(label, quote(os.fsencode(os.path.relpath(path, folder)))) for label, path in there.items()]


def _leading(causes: Sequence[tuple[str, Sequence[Result]]]) -> list[Result]:
    """The few failures that the page opens with: those that are explained, then one of each cause."""
    explained = [result for _, group in causes for result in group if result.culprit]
    explained.sort(key=lambda result: not (result.culprit and result.culprit.reproducer))
    others = [group[0] for _, group in causes if not any(result.culprit for result in group)]
    return [*explained, *others][:_LEADING]


def render(report: Report, folder: Path = Path()) -> str:
    """`folder` is where the page will lie, for its links."""
    matrix: dict[str, dict[str, Result]] = {}
    operators = messages.matrix(report.results)
    for result in report.results:
        if not (messages.is_operator(result) and result.model.partition("/")[2] in operators):
            matrix.setdefault(result.model, {})[result.target] = result
    causes = messages.by_cause(report.results)
    failures = [result for _, group in causes for result in group]
    remarks = [result for result in report.results if result.status is Status.PASS and messages.facts(result)]
    remarks = [result for result in remarks if result.unchecked or not result.trials]  # the matrices say the rest
    remarks.sort(key=lambda result: not result.unchecked)
    counts = Counter(result.status for result in report.results)
    page = _TEMPLATES.get_template("report.html.jinja").render(
        messages=messages,
        tally=messages.tally(report.results),
        counts=[(status, counts[status]) for status in Status if counts[status]],
        targets=sorted({result.target for result in report.results}),
        matrix=sorted(matrix.items(), key=lambda row: not any(result.failed for result in row[1].values())),
        operators=operators,
        causes=causes,
        remarks=remarks,
        anchors={result.key: f"r{index}" for index, result in enumerate([*failures, *remarks])},
        plotted={r.key for r in [r for r in (*failures, *remarks) if r.outputs][:_PLOTTED]},
        machine=messages.machine(report.environment),
        leading=_leading(causes),
        links=lambda result: _links(result, folder),
        plots=plots,
        picture_of=pictures.picture_of,
        cost_words=explanations.cost_words,
    )
    return messages.printable(page)
