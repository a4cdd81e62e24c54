"""One self-contained HTML page."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from ..core.result import Result, Status
from ..core.store import Report
from . import messages, support

_PLOTTED = 100  # results; the rest keep their text, so that the page still opens
_SIDE = 200
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True, lstrip_blocks=True
)


@dataclass(frozen=True)
class Scatter:
    points: list[tuple[float, float]]  # in pixels
    low: float
    high: float


def _scatter(pairs: Sequence[Sequence[float]]) -> Scatter:
    """Both axes share one range, so that a right value lies on the diagonal."""
    values = [value for pair in pairs for value in pair]
    low, high = min(values), max(values)
    span = high - low or 1.0
    points = [(round(_SIDE * (p[0] - low) / span, 1), round(_SIDE * (high - p[-1]) / span, 1)) for p in pairs if p]
    return Scatter(points, low, high)


def _shade(badness: float, peak: float) -> str:
    """Grey within the tolerance; beyond it, from yellow to dark red at the worst cell."""
    if badness <= 1:
        return "#dfe5ea"
    heat = math.log(badness) / math.log(peak)
    return f"hsl({50 - 50 * heat:.0f},90%,{65 - 30 * heat:.0f}%)"


def render(report: Report) -> str:
    matrix: dict[str, dict[str, Result]] = {}
    operators = support.matrix(report.results)
    for result in report.results:
        if not (support.is_operator(result) and result.model.partition("/")[2] in operators):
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
        support=support,
        causes=causes,
        remarks=remarks,
        anchors={result.key: f"r{index}" for index, result in enumerate([*failures, *remarks])},
        plotted={r.key for r in [r for r in (*failures, *remarks) if r.outputs][:_PLOTTED]},
        machine=messages.machine(report.environment),
        scatter=_scatter,
        shade=_shade,
        side=_SIDE,
    )
    return messages.printable(page)
