"""Pairs PyTorch's steps with the file's tensors by their values, and says how near each pair must come."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ...compare import metrics
from ...core.artifact import Precision
from ...core.trace import Operator, StoredWeights, Trace, reachable
from . import nearness
from .nearness import Arrangement, Shape, arrangements, pick
from .steps import Replay, Role

# The file's side: the tensors that one call computes, and how near to PyTorch's each must come.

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
        starts = set(keys)
        return set(reachable(starts, lambda key: self._parents[key] if key in starts or key not in stop else ()))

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


# Pairs PyTorch's steps with the file's tensors by their values.
#
# Once a step has a twin, PyTorch goes on with the file's value there. So no error adds up, and each step is judged on
# what it does itself.

_SAMPLED = 512  # values of each tensor, by which a pair is proposed. It is then confirmed on them all
_ALIKE = 0.5  # of a step's power, is the largest error with which a pair is proposed
_PASSES = 5

Samples = dict[int, np.ndarray]  # by step


@dataclass(frozen=True)
class Twin:
    step: int
    key: Hashable  # of the file's tensor
    arrangement: Arrangement
    snr_db: float = field(default=-math.inf, compare=False)  # without the rounding of its result


@dataclass
class Pairs:
    twins: dict[int, Twin]
    near: dict[int, Twin] = field(default_factory=dict)  # each is the other's best match, but they do not agree
    samples: Samples = field(default_factory=dict)

    @property
    def keys(self) -> set[Hashable]:
        return {twin.key for twin in self.twins.values()}


@dataclass(frozen=True)
class _Options:
    """Every tensor of the file in every arrangement that fits one of PyTorch's shapes, with a row of samples each."""

    readings: list[tuple[Hashable, Arrangement]]
    rows: np.ndarray


class Matcher:
    def __init__(self, replay: Replay, tensors: FileTensors) -> None:
        self.replay = replay
        self.tensors = tensors
        self._options = functools.cache(self._read_options)

    def values(self, twin: Twin) -> np.ndarray:
        """Return the file's tensor as PyTorch holds it."""
        return twin.arrangement.apply(self.tensors.values[twin.key], self.replay.steps[twin.step].shape)

    def may_pair(self, number: int, key: Hashable) -> bool:
        return self.replay.steps[number].role is not Role.OUTPUT or key in self.tensors.outputs

    def measured(self, twin: Twin, expected: np.ndarray) -> Twin:
        grid = self.tensors.grids.get(twin.key)
        return replace(twin, snr_db=nearness.arithmetic_snr(expected, self.values(twin), grid))

    def floor(self, twin: Twin, pairs: Pairs) -> float:
        return self.tensors.floor(twin.key, pairs.keys, self.replay.layers_to(pairs.twins, twin.step) > 0)

    def settle(self, known: Mapping[int, Twin], until: float = math.inf, among: Collection[int] | None = None) -> Pairs:
        """Add to the known twins all that can be found up to a step. `among` are the steps that may get one."""
        pairs = Pairs(dict(known))
        proposed: dict[int, Twin] = {}

        def visit(number: int, value: np.ndarray) -> np.ndarray | None:
            pairs.samples[number] = nearness.without_masks(pick(value, _places(value.size))).astype(float)
            if number in proposed:
                twin = self.measured(proposed[number], value)
                if number in pairs.twins:
                    earlier = self.measured(pairs.twins[number], value)
                    pairs.twins[number] = max(earlier, twin, key=lambda one: one.snr_db)
                elif twin.snr_db < self.floor(twin, pairs):
                    pairs.near[number] = twin
                else:
                    pairs.twins[number] = twin
            return self.values(pairs.twins[number]) if number in pairs.twins else None

        for _ in range(_PASSES):
            pairs.near = {}
            tried = proposed
            before = dict(pairs.twins)
            self.replay.run(visit, until)
            # An early pair was made through the noise of all the layers before it. Without that, another may be nearer.
            new = (
                one
                for one in self._proposals(pairs.samples)
                if one.step not in known and one != pairs.twins.get(one.step)
            )
            proposed = {one.step: one for one in new if among is None or one.step in among}
            if not proposed or (proposed == tried and before == pairs.twins):
                break
        return pairs

    def capture(self, put_in: Mapping[int, np.ndarray | Twin], wanted: Collection[int]) -> dict[int, np.ndarray]:
        """Return what PyTorch computes at the wanted steps, with these values put in."""
        found = {}

        def visit(number: int, value: np.ndarray) -> np.ndarray | None:
            if number in wanted:
                found[number] = value.copy()
            other = put_in.get(number)
            return self.values(other) if isinstance(other, Twin) else other

        self.replay.run(visit, max(wanted))
        return found

    def _read_options(self, shape: Shape, is_float: bool) -> _Options:
        readings = [
            (key, arrangement)
            for key, held in self.tensors.values.items()
            if held.size == math.prod(shape) and (held.dtype.kind == "f") == is_float
            for arrangement in arrangements(held.shape, shape)
        ]
        places = _places(math.prod(shape))
        rows = [nearness.without_masks(how.pick(self.tensors.values[key], places)) for key, how in readings]
        return _Options(readings, np.array(rows, float).reshape(len(rows), len(places)))

    def _proposals(self, samples: Samples) -> Iterable[Twin]:
        """Yield each step with its nearest tensor, if no other step is nearer to that tensor."""
        groups: dict[tuple[Shape, bool], list[int]] = defaultdict(list)
        for number, sample in samples.items():
            if sample.min() < sample.max() or (sample.size == 1 and sample.any()):  # a constant is like any other
                groups[self.replay.steps[number].shape, self.replay.steps[number].is_float].append(number)
        least: dict[Hashable, float] = defaultdict(lambda: math.inf)
        found = []
        for kind, numbers in groups.items():
            options = self._options(*kind)
            if not options.readings:
                continue
            own = np.array([samples[number] for number in numbers])
            powers = np.square(own).mean(axis=1, keepdims=True)
            errors = powers + np.square(options.rows).mean(axis=1) - 2 * own @ options.rows.T / own.shape[1]
            errors = np.maximum(errors, 1e-12 * powers)
            found += [(number, row, options) for number, row in zip(numbers, errors, strict=True)]
            computed = errors[[self.computes(number) for number in numbers]].min(axis=0, initial=math.inf)
            for (key, _), error in zip(options.readings, computed, strict=True):
                least[key] = min(least[key], error)
        for number, row, options in found:
            # A step that only moves values has them in another order, so its sample is another one.
            slack = 1.001 if self.computes(number) else 1.5
            for place in np.argsort(row, kind="stable"):
                key, arrangement = options.readings[place]
                if row[place] > _ALIKE * nearness.signal_power(samples[number]):
                    break
                if row[place] <= slack * least[key] and self.may_pair(number, key):
                    yield Twin(number, key, arrangement)
                    break

    def computes(self, number: int) -> bool:
        return self.replay.steps[number].role not in (Role.MOVES, Role.OUTPUT)

    def likeness(self, number: int, key: Hashable, sample: np.ndarray) -> list[tuple[float, Arrangement]]:
        """Return how strongly a step's sample correlates with a tensor, in each arrangement that fits."""
        step = self.replay.steps[number]
        options = self._options(step.shape, step.is_float)
        places = [place for place, (one, _) in enumerate(options.readings) if one == key]
        rows = options.rows[places] - options.rows[places].mean(axis=1, keepdims=True)
        centred = sample - sample.mean()
        strengths = np.abs(rows @ centred) / (np.linalg.norm(rows, axis=1) * np.linalg.norm(centred) + 1e-300)
        return [
            (float(strength), options.readings[place][1]) for strength, place in zip(strengths, places, strict=True)
        ]


@functools.cache
def _places(size: int) -> np.ndarray:
    return np.sort(np.random.default_rng(0).choice(size, min(size, _SAMPLED), replace=False))
