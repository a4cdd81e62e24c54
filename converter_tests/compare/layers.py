"""What quantization did to each layer of a file."""

import math
from collections.abc import Hashable, Iterable, Mapping

import numpy as np

from ..core.result import LayerNoise
from ..core.trace import Grid, LayerPair, Operator, Trace, reachable
from . import metrics

# Operators that can put a mask among other values, in TFLite's words and in ONNX's.
_MASKING = {"ADD", "SUB", "SELECT", "SELECT_V2", "PADV2", "Add", "Sub", "Where", "Pad", "QLinearAdd", "QLinearWhere"}
_VARIED = 8  # distinct values, which a mask does not have


def layer_noise(pairs: Iterable[LayerPair]) -> list[LayerNoise]:
    """The layers, noisiest first. One that comes several times, once for each input, is judged on them all."""
    powers: dict[Operator, np.ndarray] = {}
    for pair in pairs:
        usable = np.abs(pair.expected) < 1e30
        expected = pair.expected[usable]
        actual = pair.actual[usable]
        error = excess = actual - expected
        if pair.grid:
            excess = np.maximum(np.abs(actual - expected.clip(pair.grid.low, pair.grid.high)) - pair.grid.step, 0)
        plain = metrics.countable(np.abs(expected))  # a mask is no signal, and a quantizer may make it smaller
        found = [metrics.power([values]) for values in (expected[plain], error[plain], expected, excess[plain])]
        powers[pair.operator] = powers.get(pair.operator, 0) + np.array(found)
    layers = [
        LayerNoise(one.module, one.op, round(metrics.decibels(*row[:2]), 1), round(metrics.decibels(*row[2:]), 1))
        for one, row in powers.items()
    ]
    return sorted(layers, key=lambda layer: layer.snr_db)


def flattened_layers(trace: Trace) -> dict[Operator, Grid]:
    """Return the layers in which all that depends on the input is smaller than a step, each with its grid.

    That happens where a mask or an outlier takes the whole range. The outputs may hardly show it: attention that is
    flattened still returns a mean of its values.
    """
    makers = {key: one for one in trace.operators for key in one.outputs}
    found = {}
    for operator in trace.operators:
        grid = trace.grids.get(operator.outputs[0]) if operator.op in _MASKING else None
        if grid is None:
            continue
        given = [key for key in operator.inputs if _carries_signal(key, grid.step, trace, makers)]
        if given and all(trace.values[key].std() < grid.step / 2 for key in given):
            found[operator] = grid
    return found


def _carries_signal(key: Hashable, step: float, trace: Trace, makers: Mapping[Hashable, Operator]) -> bool:
    """Whether a tensor is varied, or would be if a quantizer had not given it this scale of a later operator's."""

    def is_activation(one: Hashable) -> bool:
        return one in trace.values and one not in trace.constants

    def sources(one: Hashable) -> Iterable[Hashable]:
        has_that_scale = one in trace.grids and math.isclose(trace.grids[one].step, step, rel_tol=1e-3)
        return makers[one].inputs if is_activation(one) and has_that_scale and one in makers else ()

    return any(_is_varied(trace.values[one]) for one in reachable([key], sources) if is_activation(one))


def _is_varied(values: np.ndarray) -> bool:
    return values.dtype.kind == "f" and len(np.unique(values.ravel()[:: values.size // 10_007 + 1])) >= _VARIED
