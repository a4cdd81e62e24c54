"""The file's side: the tensors that one call computes, and how near to PyTorch's each must come."""

import itertools
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ...compare import metrics
from ...core.artifact import Precision
from ...core.trace import Operator, StoredWeights, Trace

# In dB, for one layer that gets the same input on both sides. The rounding and clipping of its result do not count.
FLOAT_FLOOR = 75.0
_FLOORS = {Precision.FP32: FLOAT_FLOOR, Precision.FP16: 45.0, Precision.INT8_DYNAMIC: 20.0, Precision.INT8: 20.0}
_IN_PIECES = 10.0  # for a layer without weights that takes several int8 operators, each of which rounds
_UNDER_WEIGHTS = 12.0  # how much noisier a sound layer may be than its rounded weights, as where its products cancel
_HALF_STEP = 2.0**-11  # of float16, relative to the value
_BODIES = ("If", "Loop")  # they read tensors that are not among their inputs


@dataclass(frozen=True)
class _Rounding:
    """The powers of a layer's result, and of the error that its rounded weights cause, for inputs of power one."""

    power: float
    noise: float

    @classmethod
    def of(cls, weights: StoredWeights) -> "_Rounding":
        channels, count = weights.rows.shape
        noise = count * float(np.square(weights.step, dtype=float).mean()) / 12
        return cls(float(np.linalg.norm(weights.rows)) ** 2 / channels, noise)


class FileTensors:
    def __init__(self, trace: Trace, precision: Precision, weights: Iterable[StoredWeights]) -> None:
        self._precision = precision
        self.is_exact = precision is Precision.FP32
        self._rounded = {one.operator.outputs[0]: _Rounding.of(one) for one in weights}
        self.grids = trace.grids
        self._reduced = trace.reduced
        fixed = set(trace.constants)  # with what is computed from shapes alone
        for one in trace.operators:
            if one.op.upper() == "SHAPE" or (one.inputs and fixed.issuperset(one.inputs) and one.op not in _BODIES):
                fixed.update(one.outputs)
        operators = [one for one in trace.operators if not fixed.issuperset(one.outputs)]
        self.makers = {key: one for one in operators for key in one.outputs}
        keys = dict.fromkeys(key for one in operators for key in (*one.inputs, *one.outputs))
        self._parents = {key: self.makers[key].inputs if key in self.makers else () for key in keys}
        self.outputs = trace.outputs
        # What a file quantizes at once stands for PyTorch's value only in its quantized form.
        unrounded = {one.inputs[0] for one in operators if one.op == "QUANTIZE" and one.inputs[0] not in self.makers}
        self.values = {  # in the order in which they are computed
            key: trace.values[key]
            for key in keys
            if key in trace.values and key not in fixed and key not in unrounded
            if trace.values[key].size and trace.values[key].dtype.kind in "fiub"
        }

    def ancestors(self, keys: Iterable[Hashable], stop: Collection[Hashable] = ()) -> set[Hashable]:
        """Return these tensors and those that they are computed from, without going back past those in `stop`."""
        waiting = list(keys)
        found = set(waiting)
        for key in waiting:
            new = set(self._parents[key]) - found
            found |= new
            waiting += (one for one in new if one not in stop)
        return found

    def parents(self, key: Hashable) -> list[Hashable]:
        return list(self._parents[key])

    def operators_to(self, key: Hashable, known: Collection[Hashable]) -> list[Operator]:
        """Return the operators that lead from the known tensors to this one, in their order."""
        between = self.ancestors([key], known)
        wanted = (one for made, one in self.makers.items() if made in between and (made == key or made not in known))
        return list(dict.fromkeys(wanted))

    def layers_to(self, key: Hashable, known: Collection[Hashable]) -> int:
        """Return how many of those operators have weights. It is known only in reduced precision."""
        return sum(one.outputs[0] in self._rounded for one in self.operators_to(key, known))

    def is_in_pieces(self, operators: Iterable[Operator]) -> bool:
        return sum(not one.only_moves and one.outputs[0] in self.grids for one in operators) > 1

    def is_in_float32(self, key: Hashable, known: Collection[Hashable]) -> bool:
        """Whether operators lead from the known tensors to this one, and none of them loses any precision."""
        operators = self.operators_to(key, known)
        made = {name for one in operators for name in one.outputs}
        # A float operator may read a rounded tensor, since PyTorch is given the same values.
        used = made | {name for one in operators for name in one.inputs if name not in known}
        has_bodies = any(one.op.title() in (*_BODIES, "While", "Scan") for one in operators)
        return bool(made) and not has_bodies and self._reduced.isdisjoint(used) and used.isdisjoint(self.grids)

    def floor(self, key: Hashable, known: Collection[Hashable], has_weights: bool) -> float:
        """Return the lowest SNR that this tensor may have against PyTorch's, given the same known tensors."""
        floor = _FLOORS[self._precision]
        if self.is_exact:
            return floor
        operators = self.operators_to(key, known)
        if self.is_in_pieces(operators) and not has_weights:
            floor = min(floor, _IN_PIECES)
        rounded = [self._rounded[one.outputs[0]] for one in operators if one.outputs[0] in self._rounded]
        ratios = [metrics.decibels(one.power, one.noise) for one in rounded]
        if rounded and self._precision is Precision.INT8_DYNAMIC:  # an outlier in its input makes that coarse
            given = self._given(operators, known)
            ratios += [metrics.decibels(_mean_square(values), _dynamic_noise(values)) for values in given[:1]]
        return min([floor, *(ratio - _UNDER_WEIGHTS for ratio in ratios)])

    def _given(self, operators: Sequence[Operator], known: Collection[Hashable]) -> list[np.ndarray]:
        made = {one.outputs[0] for one in operators}
        return [self.values[name] for one in operators for name in one.inputs if name in known and name not in made]

    def rounding_noise(self, key: Hashable, known: Collection[Hashable]) -> float:
        """Return the power of the error that rounding adds on the way to this tensor, in one layer with weights."""
        operators = self.operators_to(key, known)
        made = [one.outputs[0] for one in operators]
        given = self._given(operators, known)
        noise = sum(self.grids[name].step ** 2 / 12 for name in made if name in self.grids)
        for weights, values in itertools.product(filter(None, map(self._rounded.get, made)), given[:1]):
            noise += weights.noise * _mean_square(values)
            if self._precision is Precision.INT8_DYNAMIC:  # the layer rounds its own input
                noise += weights.power * _dynamic_noise(values)
        if self._precision is Precision.FP16:  # its bias is rounded too, and may be most of its result
            noise += _HALF_STEP**2 * _mean_square(self.values[key])
        return noise


def _mean_square(values: np.ndarray) -> float:
    return float(np.square(values, dtype=float).mean())


def _dynamic_noise(values: np.ndarray) -> float:
    """Return the power of the error in values that are rounded to 8 bits over their own range."""
    return (float(np.abs(values).max()) / 127) ** 2 / 12
