"""No mask or outlier takes the whole range of an int8 layer, which would round all its other values to one."""

import math
from collections import defaultdict

from ...compare import layers
from ...core.artifact import Precision
from ...core.finding import FindingKind, Severity
from ...core.trace import Grid, Operator
from ..evidence import Evidence, Observations

_INPUTS = 6


def _words(subject: str, step: float, extreme: float) -> str:
    why = "an infinity takes its range"
    if math.isfinite(step):
        why = f"its values vary by less than their scale of {step:.3g}, which they share with one of {extreme:.3g}"
    return (
        f"layer {subject} is flattened: {why}. "
        "If that is a mask, use a small one such as -20, or leave this layer in float"
    )


FLATTENED = FindingKind("layer-flattened", Severity.FAULT, _words)


def check_flattened_layers(evidence: Evidence) -> Observations:
    """A layer counts if it is flattened on half of some inputs, since one may be quiet or mostly padding."""
    is_int8 = evidence.file.artifact.precision is Precision.INT8
    if not evidence.judges_quantized or not is_int8 or not evidence.file.tools.flow.runtime.shows_layers:
        return
    count = min(len(evidence.subject.ordinary), _INPUTS)
    grids: dict[Operator, list[Grid]] = defaultdict(list)
    for place, trace in enumerate(evidence.traces(range(count))):
        for layer, grid in layers.flattened_layers(trace).items():
            grids[layer].append(grid)
        if not grids and 2 * place >= count:
            break
    for layer, (grid, *others) in grids.items():
        if 2 * (1 + len(others)) >= count:
            yield FLATTENED(str(layer), step=grid.step, extreme=max(grid.low, grid.high, key=abs))
