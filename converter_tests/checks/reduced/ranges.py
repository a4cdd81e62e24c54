"""Where an int8 file does not pass, whether its ranges were never calibrated, or calibrated on other data."""

import numpy as np

from ...core.artifact import Precision
from ...core.finding import FindingKind, Severity
from ...core.result import Status
from ...core.verdict import verdict
from ..evidence import Evidence, Observations

# An observer that has seen nothing gives a step of 1, or the smallest that it allows, which is at most 2 ** -12.
_SMALLEST_STEP = 2.0**-12
_ALL_ALIKE = 3  # ranges, from which it is no accident that they are all the same
_CLIPPED = 0.25  # of an input's values
_FEW_STEPS = 8  # over which all of an input's values lie

NEVER_CALIBRATED = FindingKind(
    "never-calibrated",
    Severity.CAUSE,
    "its ranges look uncalibrated: {count} of its {total} run from {low:.3g} to {high:.3g}, as a default does. "
    "Quantize it again, and run real inputs through the observers first",
)
CALIBRATED_ELSEWHERE = FindingKind(
    "calibrated-elsewhere",
    Severity.CAUSE,
    "it looks calibrated on other data: its input {subject} holds {low:.3g} to {high:.3g}, "
    "and yours run from {least:.3g} to {most:.3g}",
)


def explain_ranges(evidence: Evidence) -> Observations:
    is_int8 = evidence.judges_quantized and evidence.file.artifact.precision is Precision.INT8
    if not is_int8 or verdict(evidence.findings) is Status.PASS:
        return
    grids = evidence.graph.activation_grids()
    if grids:
        usual = max(grids, key=grids.count)
        count = grids.count(usual)
        is_default = (usual.step == 1 or usual.step <= _SMALLEST_STEP) and 2 * count >= len(grids)
        if is_default or count == len(grids) >= _ALL_ALIKE:
            yield NEVER_CALIBRATED(count=count, total=len(grids), low=usual.low, high=usual.high)
            return
    calls = evidence.at_ends("inputs")
    for name, grid in evidence.graph.ranges("inputs").items():
        if name in calls[0] and calls[0][name].dtype.kind == "f" and calls[0][name].size:
            values = np.concatenate([call[name].ravel() for call in calls])
            clipped = np.mean((values < grid.low - grid.step) | (values > grid.high + grid.step))
            if clipped > _CLIPPED or 0 < np.ptp(values) < _FEW_STEPS * grid.step:
                least, most = float(values.min()), float(values.max())
                yield CALIBRATED_ELSEWHERE(name, low=grid.low, high=grid.high, least=least, most=most)
