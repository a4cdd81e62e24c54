"""Finds the parts of an output that have a range of their own, such as scores beside boxes in pixels.

One scale serves a whole quantized tensor, so a narrow part can be lost while the whole still looks good.
"""

from collections.abc import Iterator, Sequence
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


def by_slice(arrays: Sequence[np.ndarray], axis: int) -> np.ndarray:
    """A row for each position along the axis, with its values on all the inputs."""
    return np.concatenate([np.moveaxis(a, axis, 0).reshape(a.shape[axis], -1) for a in arrays], axis=1)


def narrow_parts(expected: Sequence[np.ndarray]) -> Iterator[tuple[Slices, Slices]]:
    """Each part, with the wider slices beside it. `expected` is one output on every input, without masks."""
    for axis in shared_axes(expected):
        rows = by_slice(expected, axis)
        if not rows.size:
            return
        widths = np.ptp(rows, axis=1) if rows.shape[1] >= _FOR_A_SPREAD else np.abs(rows).max(axis=1)
        # What is mostly zero is narrow because it seldom fires, and what float32 hardly resolves is constant.
        live = np.flatnonzero(((rows != 0).mean(axis=1) > 0.5) & (widths > 1e-9 * widths.max()))
        rest = np.arange(len(rows))
        while rest.size > 1 and not (rows[rest].min() >= 0 and rows[rest].max() <= 1):  # probabilities are one range
            narrow = np.intersect1d(rest[widths[rest] * _NARROW < widths[rest].max()], live)
            wide = rest[widths[rest] * _NARROW >= widths[rest].max()]
            if not narrow.size:
                break
            stands_apart = widths[wide].min() >= _GAP * widths[narrow].max() or np.ptp(narrow) < 1.2 * narrow.size
            if len(rows) <= _FIELDS or (narrow.size >= _SHARE * len(rows) and stands_apart):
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
