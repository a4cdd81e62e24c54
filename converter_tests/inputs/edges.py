"""Solves for inputs that land exactly on a step's edge: a half that is rounded, a threshold, the end of a bucket.

Random inputs never do, so a wrong rounding mode or a ``<`` for a ``<=`` would pass. An input is used only if it lands
there in float32, in float64 and with reciprocals alike, so that a right file cannot be on the other side.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ..model.rounding.operators import some_values
from .exact_slice import ExactSlice, Reading

_TRIALS = (0.0, *(sign * 4.0**power for power in range(-2, 6) for sign in (1, -1)))  # where the search starts
_ROUND_NUMBERS = (0.5, -0.5, 1.5, -1.5)  # these land on a half behind any odd factor, such as 255
_WHOLE_NUMBERS = (0, 1, 2, -1, -2, -3)  # even and odd ones of both signs, at which rounding modes differ
_ELEMENTS = 16  # of a step's operand, since each channel may have a threshold of its own
_ITERATIONS = 6
_MOST_VALUES = 32
_MOST_REPLAYS = 400  # of the slice, to find them
_MIXTURES = 4
_MOST_INPUTS = 8
_SEED = 8000

Landing = tuple[int, float]  # a step's number, and one of its edges


@dataclass(frozen=True)
class EdgeInputs:
    values: Sequence[float] = ()  # an input that holds nothing but one of these lands on some edge
    inputs: Sequence[torch.Tensor] = ()  # between them, they land on all the edges that could be reached
    cautious_inputs: Sequence[torch.Tensor] = ()  # the same within the example's range, in case PyTorch refuses those


def find_edges(program: ExactSlice, example: torch.Tensor) -> EdgeInputs:
    """`program` has watched the model get `example`."""
    # Converters may narrow float64, and half precision is exact nowhere.
    is_integer = not (example.is_floating_point() or example.is_complex() or example.dtype is torch.bool)
    if not (program.steps and example.numel() and (is_integer or example.dtype is torch.float32)):
        return EdgeInputs()
    solver = _EdgeSolver(program, example)
    landings = solver.values()
    within = {value: landed for value, landed in landings.items() if example.min() <= value <= example.max()}
    cautious = solver.cover(within) if len(within) < len(landings) else []
    inputs = solver.cover(landings)
    # One value throughout cannot reach every edge: a ratio of two columns is always 1 then.
    reached = {number for landed in landings.values() for number, _ in landed}
    for axis in dict.fromkeys((example.ndim - 1, 1)):
        if len(reached) < program.steps and 0 <= axis < example.ndim and example.shape[axis] > 1:
            solver = _EdgeSolver(program, example, axis)
            for value, landed in solver.values().items():
                steps = {number for number, _ in landed}
                if steps - reached:
                    inputs.append(solver.filled(value).to(example.dtype))
                    reached |= steps
    return EdgeInputs(list(landings), inputs, cautious)


class _EdgeSolver:
    def __init__(self, program: ExactSlice, example: torch.Tensor, axis: int | None = None) -> None:
        """The unknown value fills the input. With an `axis` it fills the first place along that, beside ones."""
        self._axis = axis
        self._program = program
        self._example = example
        self._usual = program.replay(example)
        self._readings: dict[float, dict[tuple[int, int], float]] = {}

    def filled(self, value: float) -> torch.Tensor:
        """Return the input for a value, in float64."""
        if self._axis is None:
            return torch.full(self._example.shape, value, dtype=torch.float64)
        return torch.ones(self._example.shape, dtype=torch.float64).index_fill(self._axis, torch.tensor(0), value)

    def values(self) -> dict[float, set[Landing]]:
        """Return the values that land on edges, each with those edges."""
        by_value: dict[float, set[Landing]] = {}
        tried: set[float] = set()
        for value in itertools.chain(map(self._held, _ROUND_NUMBERS), self._solutions()):
            if len(by_value) == _MOST_VALUES or len(self._readings) > _MOST_REPLAYS:
                break
            landed = None if value in tried else self.landings(self.filled(value).to(self._example.dtype))
            tried.add(value)
            if landed:
                by_value[value] = landed
        return by_value

    def _elements(self, number: int) -> list[int]:
        count = self._usual[number].values.numel()
        if count <= _ELEMENTS:
            return list(range(count))
        # Even steps alone would meet the same place of the last axis each time.
        return list(dict.fromkeys((place * count // _ELEMENTS + place) % count for place in range(_ELEMENTS)))

    def _at(self, value: float) -> dict[tuple[int, int], float]:
        """Return what reaches some elements of each step, for the input that is filled with this value."""
        if value not in self._readings:
            readings = self._replay(self.filled(value))
            self._readings[value] = {
                (number, element): float(reading.values.flatten()[element])
                for number, reading in enumerate(readings)
                for element in self._elements(number)
                if element < reading.values.numel()
            }
        return self._readings[value]

    def _replay(self, tensor: torch.Tensor, reciprocals: bool = False) -> list[Reading]:
        if not self._example.is_floating_point():
            tensor = tensor.to(self._example.dtype)
        try:
            return self._program.replay(tensor, reciprocals)
        except (RuntimeError, IndexError):  # such values are no indices, or change a shape
            return []

    def _edges(self, number: int) -> list[float]:
        """Return the edges to aim at: for a rounding, those near zero and near what usually reaches it."""
        reading = self._usual[number]
        if reading.step.edges:
            return list(reading.step.edges)
        usual = some_values(reading.values).nan_to_num(0, 0, 0)
        middle = math.floor(usual.median()) if usual.numel() else 0
        return [whole + reading.step.offset for whole in dict.fromkeys((middle, middle + 1, *_WHOLE_NUMBERS))]

    def _solutions(self) -> Iterator[float]:
        """Yield values that should put some element on an edge, taking turns among the steps."""
        trials = sorted({*_TRIALS, float(self._example.min()), float(self._example.max())})
        trials = [trial for trial in trials if math.isfinite(trial) and self._held(trial) == trial]
        by_step = [
            [(number, element, edge) for element in self._elements(number) for edge in self._edges(number)]
            for number in range(len(self._usual))
        ]
        for aim in itertools.chain(*itertools.zip_longest(*by_step)):
            if aim:
                number, element, edge = aim
                yield from self._roots(number, element, edge, trials)

    def _roots(self, number: int, element: int, edge: float, trials: Sequence[float]) -> Iterator[float]:
        """Yield up to two solutions, nearest to zero first. Exact arithmetic is mostly linear in pieces."""

        def miss(value: float) -> float:
            return self._at(value).get((number, element), math.nan) - edge

        roots = [trial for trial in trials if miss(trial) == 0]
        for low, high in itertools.pairwise(trials):
            for _ in range(_ITERATIONS):
                if not miss(low) * miss(high) < 0:
                    break
                guess = self._held(low - miss(low) * (high - low) / (miss(high) - miss(low)))
                if not low < guess < high or miss(guess) == 0:
                    roots.append(guess)
                    break
                if miss(guess) * miss(low) > 0:
                    low = guess
                else:
                    high = guess
            else:
                roots.append(self._held(_bisected(miss, low, high)))
        yield from sorted(roots, key=abs)[:2]

    def _held(self, value: float) -> float:
        """Return the nearest value that the input's type holds."""
        if self._example.is_floating_point():
            return float(np.float32(value))
        limits = torch.iinfo(self._example.dtype)
        return float(min(max(round(value), limits.min, -(2**53)), limits.max, 2**53)) if math.isfinite(value) else 0.0

    def landings(self, tensor: torch.Tensor) -> set[Landing] | None:
        """Return the edges that an input lands on. None if some way of computing it misses one that another hits."""
        ways = [self._replay(tensor), self._replay(tensor.double()), self._replay(tensor, reciprocals=True)]
        if not all(ways):
            return None
        edges: set[Landing] = set()
        for number, (plain, *others) in enumerate(zip(*ways, strict=True)):
            landed = plain.step.lands(plain.values)
            if any(not torch.equal(landed, other.step.lands(other.values)) for other in others):
                return None
            if plain.foldable and landed.any():
                return None
            edges.update((number, edge) for edge in plain.values[landed].unique()[:_MOST_VALUES].tolist())
        return edges

    def cover(self, landings: Mapping[float, set[Landing]]) -> list[torch.Tensor]:
        """Return a few inputs that between them land wherever these values do.

        Mixtures with the example come first. A sum or a maximum lands only when the whole input holds one value.
        """
        if not landings:
            return []
        generator = torch.Generator().manual_seed(_SEED)
        values = torch.tensor(list(landings), dtype=torch.float64).to(self._example.dtype)
        shape = self._example.shape
        mixtures = (
            torch.where(
                torch.rand(shape, generator=generator) < 0.6,
                values[torch.randint(len(values), shape, generator=generator)],
                self._example,
            )
            for _ in range(_MIXTURES)
        )
        left = set().union(*landings.values())
        chosen: list[torch.Tensor] = []
        for tensor in itertools.chain(mixtures, (torch.full_like(self._example, value) for value in landings)):
            if not left or len(chosen) == _MOST_INPUTS:
                break
            landed = self.landings(tensor) or set()
            if landed & left:
                chosen.append(tensor)
                left -= landed
        return chosen


def _bisected(miss: Callable[[float], float], low: float, high: float) -> float:
    """Return a short binary fraction near the root of a curve, such as a square's, which lines close in on slowly."""
    for _ in range(16):
        middle = (low + high) / 2
        if miss(middle) * miss(low) > 0:
            low = middle
        else:
            high = middle
    unit = 2.0 ** math.ceil(math.log2(max(4 * (high - low), 1e-30)))
    return round((low + high) / 2 / unit) * unit
