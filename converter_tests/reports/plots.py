"""The geometry of the HTML report's plots, in pixels."""

import math
from dataclasses import dataclass

from ..core.result import INFINITE, OutputResult

SIDE = 200
_THINNEST = 12


@dataclass(frozen=True)
class Plot:
    points: list[tuple[float, float]]
    across: tuple[float, float]  # the values at the ends of each axis
    up: tuple[float, float]
    band: str = ""  # the corners of the region within the tolerance


def _place(x: float, y: float, across: tuple[float, float], up: tuple[float, float]) -> tuple[float, float]:
    width, height = (high - low or 1.0 for low, high in (across, up))
    return round(SIDE * (x - across[0]) / width, 1), round(SIDE * (up[1] - y) / height, 1)


def scatter(output: OutputResult) -> Plot:
    """Both axes share one range, so that a right value lies on the diagonal."""
    values = [value for pair in output.scatter for value in pair]
    span = min(values), max(values)
    return Plot([_place(pair[0], pair[-1], span, span) for pair in output.scatter if pair], span, span)


def errors(output: OutputResult) -> Plot:
    """The error against the expected value, on a scale of its own, so that a small one shows."""
    pairs = [(pair[0], pair[-1] - pair[0]) for pair in output.scatter if pair]
    across = min(x for x, _ in pairs), max(x for x, _ in pairs)
    corners = sorted({*across, min(max(0.0, across[0]), across[1])})
    rtol = output.rtol or 0.0
    atol = output.atol or 0.0
    worst = output.tolerance or 0.0
    # Where little of the output depends on the input, the tolerance is tighter than atol.
    allowed = [worst if worst < atol else atol + rtol * abs(x) for x in corners]
    reach = 1.1 * max(*(abs(error) for _, error in pairs), *allowed) or 1.0
    up = -reach, reach
    edge = [*zip(corners, allowed, strict=True), *((x, -y) for x, y in zip(corners[::-1], allowed[::-1], strict=True))]
    band = " ".join("{},{}".format(*_place(x, y, across, up)) for x, y in edge)
    return Plot([_place(x, y, across, up) for x, y in pairs], across, up, band)


@dataclass(frozen=True)
class Map:
    rows: int  # of the output
    columns: int
    width: float
    height: float
    peak: float  # the worst finite cell, in tolerances
    has_nan: bool

    def shade(self, badness: float) -> str:
        """Grey within the tolerance; beyond it, from yellow to dark red at the worst cell."""
        if badness <= 1 or badness >= INFINITE:
            return "#dfe5ea" if badness <= 1 else "#6a2fb5"
        heat = math.log(badness) / math.log(self.peak)
        return f"hsl({50 - 50 * heat:.0f},90%,{65 - 30 * heat:.0f}%)"


def error_map(output: OutputResult) -> Map:
    cells = [cell for row in output.error_map for cell in row]
    rows, columns = (
        output.map_shape if len(output.map_shape) == 2 else (len(output.error_map), len(output.error_map[0]))
    )
    width, height = (max(round(SIDE * size / max(rows, columns, 1), 1), _THINNEST) for size in (columns, rows))
    peak = max((cell for cell in cells if cell < INFINITE), default=0.0)
    return Map(rows, columns, width, height, peak, max(cells) >= INFINITE)
