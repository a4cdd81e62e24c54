"""Pairs PyTorch's steps with the file's tensors by their values.

Once a step has a twin, PyTorch goes on with the file's value there. So no error adds up, and each step is judged on
what it does itself.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from ...compare import nearness
from ...compare.arrangements import Arrangement, Shape, arrangements, pick
from .steps import Replay, Role
from .tensors import FileTensors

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
            computed = errors[[self._computes(number) for number in numbers]].min(axis=0, initial=math.inf)
            for (key, _), error in zip(options.readings, computed, strict=True):
                least[key] = min(least[key], error)
        for number, row, options in found:
            # A step that only moves values has them in another order, so its sample is another one.
            slack = 1.001 if self._computes(number) else 1.5
            for place in np.argsort(row, kind="stable"):
                key, arrangement = options.readings[place]
                if row[place] > _ALIKE * nearness.signal_power(samples[number]):
                    break
                if row[place] <= slack * least[key] and self.may_pair(number, key):
                    yield Twin(number, key, arrangement)
                    break

    def _computes(self, number: int) -> bool:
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
