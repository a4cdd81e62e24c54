"""Finds the parts of an output that have a range of their own, such as scores beside boxes in pixels.

One scale serves a whole quantized tensor, so a narrow part can be lost while the whole still looks good.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ..core.errors import some

_NARROW = 32  # times narrower than the widest slice. Such a part gets at most 8 of int8's 256 values
_FIELDS = 32  # along an axis of at most this length, a single slice may be a field of a record
_SHARE = 0.1  # along a longer one, a part is at least this much of it; fewer slices are channels that nearly died
_GAP = 4  # times wider is any other slice, unless the part is one stretch of the axis
_FOR_A_SPREAD = 8  # values. Fewer lie close together by chance


@dataclass(frozen=True)
class Slices:
    """Some positions along one axis of an output."""

    axis: int
    positions: tuple[int, ...]

    def of(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [np.take(array, self.positions, self.axis) for array in arrays]

    def __str__(self) -> str:
        runs = np.split(self.positions, np.flatnonzero(np.diff(self.positions) > 1) + 1)
        listed = some((f"{run[0]} to {run[-1]}" if len(run) > 1 else run[0] for run in runs), 4)
        plural = "s" if len(self.positions) > 1 else ""
        return f"channel{plural} {listed}" + ("" if self.axis == 1 else f" of axis {self.axis}")


def shared_axes(arrays: Sequence[np.ndarray]) -> list[int]:
    """The axes that have one length, over 1, on every input."""
    if len({array.ndim for array in arrays}) > 1:
        return []
    lengths = zip(*(array.shape for array in arrays), strict=True)
    return [axis for axis, along in enumerate(lengths) if len(set(along)) == 1 and along[0] > 1]


@dataclass(frozen=True)
class SliceFigures:
    """Of each position along an axis, over all the inputs."""

    count: int
    lowest: np.ndarray
    highest: np.ndarray
    nonzero: np.ndarray  # the share of its values
    mean_square: np.ndarray

    @classmethod
    def of(cls, arrays: Iterable[np.ndarray], axis: int) -> "SliceFigures":
        """One array is read at a time. Some array must have values."""
        count = 0
        figures = []
        for array in arrays:
            if array.size:
                rows = np.moveaxis(array, axis, 0).reshape(array.shape[axis], -1).astype(np.float64)
                count += rows.shape[1]
                figures.append((rows.min(1), rows.max(1), np.count_nonzero(rows, 1), np.square(rows).sum(1)))
        lowest, highest, nonzero, squares = np.stack(figures, axis=1)
        return cls(count, lowest.min(0), highest.max(0), nonzero.sum(0) / count, squares.sum(0) / count)


def narrow_parts(expected: Sequence[np.ndarray]) -> Iterator[tuple[Slices, Slices]]:
    """Each part, with the wider slices beside it. `expected` is one output on every input, without masks."""
    for axis in shared_axes(expected) if any(array.size for array in expected) else ():
        slices = SliceFigures.of(expected, axis)
        lowest, highest = slices.lowest, slices.highest
        widths = highest - lowest if slices.count >= _FOR_A_SPREAD else np.maximum(highest, -lowest)
        # What is mostly zero is narrow because it seldom fires, and what float32 hardly resolves is constant.
        live = np.flatnonzero((slices.nonzero > 0.5) & (widths > 1e-9 * widths.max()))
        rest = np.arange(len(widths))
        while rest.size > 1 and not (lowest[rest].min() >= 0 and highest[rest].max() <= 1):  # as probabilities are
            narrow = np.intersect1d(rest[widths[rest] * _NARROW < widths[rest].max()], live)
            wide = rest[widths[rest] * _NARROW >= widths[rest].max()]
            if not narrow.size:
                break
            stands_apart = widths[wide].min() >= _GAP * widths[narrow].max() or np.ptp(narrow) < 1.2 * narrow.size
            if len(widths) <= _FIELDS or (narrow.size >= _SHARE * len(widths) and stands_apart):
                yield Slices(axis, tuple(narrow.tolist())), Slices(axis, tuple(wide.tolist()))
            rest = narrow


def grid_step(actual: Sequence[np.ndarray]) -> float | None:
    """The scale of an output that is quantized to 16 bits or fewer, from its values."""
    values = np.unique(np.concatenate([array.ravel()[:: array.size // 200_000 + 1] for array in actual]))
    if len(values) < 3 or not np.isfinite(values).all():
        return None
    gaps = np.diff(values.astype(np.float64))
    steps = gaps / gaps.min()
    return float(gaps.min()) if steps.sum() < 2**16 and np.abs(steps - steps.round()).max() < 0.05 else None
