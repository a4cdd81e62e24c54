"""Finds each layer's stored weights among reference ones, and measures how they differ.

Quantizers rename and reorder operators, so weights are matched by their values. Every array has a row for each output
channel, and `step` is the quantization step of each row.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np

from ..core.trace import StoredWeights
from . import metrics

SAMPLE_ROWS = 16  # enough to tell one layer from another
_SLIGHT = 0.001  # a factor that is nearer to 1, or within the rounding of the weights, is no factor
_BIAS = 0.125  # of a step, by which a quantizer that clips the largest values may shrink the average one
_SUM_ERROR = 1.5  # steps, times the root of a row's width: five standard errors of its rounded sum


class _Shaped(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...


_Reference = TypeVar("_Reference", bound=_Shaped)


def match(
    stored: Iterable[StoredWeights],
    references: Iterable[_Reference],
    distance: Callable[[StoredWeights, _Reference], float | None],
) -> Iterator[tuple[StoredWeights, _Reference | None, float]]:
    """Yield each layer's weights with the nearest reference of their shape, if there is one, and its distance.

    `distance` returns None for a reference that is another layer's.
    """
    by_shape = defaultdict(list)
    for reference in references:
        by_shape[reference.shape].append(reference)
    for weights in stored:
        measured = ((reference, distance(weights, reference)) for reference in by_shape[weights.shape])
        alike = [(reference, apart) for reference, apart in measured if apart is not None]
        nearest, least = min(alike, key=lambda pair: pair[1]) if alike else (None, math.inf)
        yield weights, nearest, least


# Against a float file, whose weights have the same layout and the same factors.


def steps_apart(weights: StoredWeights, floats: StoredWeights, rows: slice = slice(None)) -> float:
    """Return the largest difference, in steps. Rounding leaves each weight within half a step."""
    apart = np.abs(floats.rows[rows] - weights.rows[rows]).max(axis=1)
    return float((apart / np.maximum(weights.step[rows], 1e-30)).max())


def sampled_steps_apart(weights: StoredWeights, floats: StoredWeights) -> float | None:
    """The same on a few rows, or None if those do not even resemble each other."""
    rows = slice(None, None, len(weights.rows) // SAMPLE_ROWS + 1)
    return steps_apart(weights, floats, rows) if metrics.cosine(floats.rows[rows], weights.rows[rows]) > 0.5 else None


# Against PyTorch, whose weights a converter may have reordered within a row, and multiplied by a factor for each row.


@dataclass(frozen=True, eq=False)
class Rescaling:
    """The factors by which stored rows differ from PyTorch's, beyond what rounding explains."""

    size: float  # of the difference, against the weights. It is 0 if there is none
    factors: np.ndarray


def is_same_layer(weights: StoredWeights, first_rows: np.ndarray) -> bool:
    """Return whether the first `SAMPLE_ROWS` are PyTorch's, up to rounding, a factor and the order within each."""
    held, own = (np.sort(np.abs(rows), axis=1) for rows in (weights.rows[:SAMPLE_ROWS], first_rows))
    factors = np.einsum("ij,ij->i", held, own) / np.maximum(np.square(_lengths(own)), 1e-60)
    allowed = weights.step[:SAMPLE_ROWS] + 1e-3 * held[:, -1]
    return bool((np.abs(held - factors[:, None] * own).max(axis=1) <= allowed).all())


def rescaling(weights: StoredWeights, rows: np.ndarray, norm_gains: np.ndarray | None) -> Rescaling:
    """Return how far the stored rows are from the length and the sign of PyTorch's `rows`.

    `norm_gains` are the factors of a batch normalisation that the converter may have folded in.
    """
    held = _lengths(weights.rows)
    own = _lengths(rows)
    step = weights.step.astype(np.float64)
    width = weights.rows.shape[1]
    signs = _signs(weights.rows, rows, step)
    answers = []
    gains = [np.ones(len(own))]
    if norm_gains is not None and len(norm_gains) == len(own):
        gains.append(norm_gains)
    for folded in gains:
        wanted = own * np.abs(folded)
        # Rounding moves a length by chance, and also adds its own noise to it. A row of a few steps says nothing.
        longer = np.maximum(held, wanted)
        rounding = 1.5 * step + width * step**2 / (12 * longer + 1e-300)
        off = (np.abs(held - wanted) > rounding + _SLIGHT * wanted) & (longer > 2 * step * math.sqrt(width))
        if _has_common_factor(held, wanted, step, width):
            off |= held > 0
        off[off] = ~_are_rounded(weights.rows[off], rows[off] * folded[off, None], step[off])
        flipped = signs * folded < 0
        off = (off | flipped) & (wanted > 0)
        signed = np.where(flipped, -held, held)
        size = math.sqrt(metrics.power([(signed - wanted)[off]]) / (metrics.power([wanted]) or 1))
        factors = np.where(off, signed / np.where(off, wanted, 1), 1.0)
        answers.append(Rescaling(size if size > _SLIGHT else 0.0, factors))
    return min(answers, key=lambda answer: answer.size)


def _are_rounded(held: np.ndarray, own: np.ndarray, step: np.ndarray) -> np.ndarray:
    """With few bits, a row that has an outlier rounds mostly to zeros and gets shorter, though each weight is right."""
    apart = np.abs(np.sort(held, axis=1) - np.sort(own, axis=1)).max(axis=1, initial=0)
    return np.asarray(apart <= (0.5 + _SLIGHT) * step)


def _signs(held: np.ndarray, own: np.ndarray, step: np.ndarray) -> np.ndarray:
    """Return the sign of each row's factor, or 0 where rounding leaves it open. A row's sum ignores the layout."""
    held_sums = held.sum(axis=1, dtype=np.float64)
    own_sums = own.sum(axis=1, dtype=np.float64) * _lengths(held) / np.maximum(_lengths(own), 1e-300)
    chance = _SUM_ERROR * step * math.sqrt(held.shape[1])
    is_clear = np.minimum(np.abs(held_sums), np.abs(own_sums)) > chance
    is_same_size = np.abs(np.abs(held_sums) - np.abs(own_sums)) < 2 * chance
    return np.where(is_clear & is_same_size, np.sign(held_sums * own_sums), 0.0)


def _has_common_factor(held: np.ndarray, wanted: np.ndarray, step: np.ndarray, width: int) -> bool:
    """Return whether the rows are too long or too short together. With few bits, one row alone may not show it."""
    usable = (held > 0) & (wanted > 0)
    if not usable.any():
        return False
    held = held[usable]
    wanted = wanted[usable]
    step = step[usable]
    chance = 1.5 * step / math.sqrt(len(held))
    noise = width * step**2 / (12 * held)
    bias = _BIAS * step * math.sqrt(width)
    return bool(abs(np.median(held / wanted) - 1) > np.median((chance + noise + bias) / wanted) + _SLIGHT)


def _lengths(rows: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))
