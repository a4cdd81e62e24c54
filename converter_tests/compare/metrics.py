"""Numbers about arrays. What is good enough is decided elsewhere."""

import functools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from ..core.lazy import Lazy
from ..core.result import INFINITE

MAX_DB = 200.0
_MASK = 1e4
_MASK_GAP = 100.0
_MASK_LEVELS = 4  # where masks are added to one another
_LIMITS = (65504.0, 2.0**15, 2.0**31, 2.0**32)  # of number types, which serve as masks too
_PIXELS = 10.0


def kind(array: np.ndarray) -> str:
    """Converters may narrow a dtype, but not change its kind."""
    return _kind_of(array.dtype)


@functools.cache  # numpy is slow to name a type, and every comparison asks many times
def _kind_of(dtype: np.dtype) -> str:
    if dtype.kind in "OUS":
        return "string"
    return next((word for word in ("complex", "float", "int", "bool") if word in dtype.name), dtype.name)


def is_float(array: np.ndarray) -> bool:
    return kind(array) in ("float", "complex")


def resolution(array: np.ndarray) -> float:
    """The relative step of a float array's type. Converters may narrow float64, so it counts as float32."""
    return float(np.finfo(np.float16 if array.dtype == np.float16 else np.float32).eps)


def wide(array: np.ndarray) -> np.ndarray:
    return array.astype(np.complex128 if kind(array) == "complex" else np.float64)


def finite(value: float) -> float:
    return min(float(value), INFINITE) if not math.isnan(value) else INFINITE


def _ordinary(size: np.ndarray) -> np.ndarray:
    """Where magnitudes are finite, and do not stand far above all the rest."""
    usable = np.isfinite(size)
    large = np.unique(size[usable & (size >= _MASK * 0.99)])
    if not large.size:
        return usable
    below = size[usable & (size < _MASK * 0.99)]
    ladder = np.concatenate([[below.max()], large]) if below.size else large
    gaps = np.flatnonzero(ladder[1:] / _MASK_GAP >= ladder[:-1])
    # Beside nothing but zeros, large values stand out only if they are all the same.
    gaps = gaps[(ladder[gaps] > 0) | (len(large) == 1)]
    return usable & (size <= ladder[gaps[0]]) if gaps.size else usable


def countable(size: np.ndarray) -> np.ndarray:
    """Where magnitudes are finite, and not a mask such as -1e9.

    A mask stands far above the rest, as a price or a count may too. But it is a constant, to which at most an ordinary
    value was added. So it has very few levels, each of which is round or fills several places.
    """
    finite, ordinary = np.isfinite(size), _ordinary(size)
    large = np.sort(size[finite & ~ordinary].astype(np.float64))
    reach = 4 * float(size[ordinary].max(initial=0)) if large.size else 0.0
    for _ in range(_MASK_LEVELS):
        if large.size:
            level = float(large[0])
            tolerance = reach + 1e-6 * level
            count = np.searchsorted(large, level + tolerance, side="right")
            is_round = abs(level - float(f"{level:.0e}")) <= tolerance or level in _LIMITS or level > 1e30
            if count == 1 and not is_round:
                return finite
            large = large[count:]
    return finite if large.size else ordinary


def still_masked(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Where a mask such as -1e9 has become another, as it must in float16."""
    is_low = np.asarray((expected < 0) & (actual <= -0.99 * _MASK))
    return is_low & ~countable(np.abs(wide(expected))) if is_low.any() else is_low


def scale_of(expected: np.ndarray) -> np.ndarray:
    """The RMS of an output, made robust. It broadcasts against the output.

    Masks and non-finite values are left out. Where large values such as pixel coordinates are packed beside small
    ones such as scores, the small slices get a scale of their own. An output of zeros has scale 1.
    """
    size = np.abs(wide(expected))
    usable = _ordinary(size)
    size = np.where(usable, size, 0.0)
    peak = size.max(initial=0.0)
    if peak == 0:
        return np.ones(())
    squares = np.square(size / peak)  # relative to the peak, so that squaring cannot overflow or vanish
    overall = peak * math.sqrt(squares.sum() / usable.sum())
    scale = np.asarray(overall)
    if overall <= _PIXELS:
        return scale
    for axis, length in enumerate(size.shape):
        # One element of a long axis is a small value by chance, not a field of a record.
        if length > 1 and (size.size // length >= 4 or length <= 16):
            others = tuple(other for other in range(size.ndim) if other != axis)
            count = np.maximum(usable.sum(others, keepdims=True), 1)
            own = peak * np.sqrt(squares.sum(others, keepdims=True) / count)
            scale = np.minimum(scale, np.where(own < overall / 10, np.maximum(own, max(0.1, overall / 1e3)), overall))
    return scale


def errors(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """|actual - expected|: 0 where both hold the same NaN or infinity, and infinite where only one does."""
    expected = wide(expected)
    actual = wide(actual)
    with np.errstate(invalid="ignore", over="ignore"):
        error = np.asarray(np.abs(actual - expected))
    odd = ~np.isfinite(error)
    if odd.any():
        same = (expected == actual) | (np.isnan(expected) & np.isnan(actual))
        error = np.where(odd, np.where(same, 0.0, np.inf), error)
    return error


def errors_past_masks(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """The same, with 0 where a mask has only become another. A mask that is lost is an error like any other."""
    error = errors(expected, actual)
    return error if kind(expected) == "complex" else np.where(still_masked(expected, actual), 0.0, error)


def decibels(signal: float, noise: float) -> float:
    """A ratio of powers, kept within +-MAX_DB."""
    if noise == 0:
        return MAX_DB
    if signal == 0 or not math.isfinite(noise):
        return -MAX_DB
    return max(-MAX_DB, min(MAX_DB, 10 * (math.log10(signal) - math.log10(noise))))


def unmasked(array: np.ndarray) -> np.ndarray:
    """Wide, with zeros for masks and non-finite values."""
    values = wide(array)
    return np.where(countable(np.abs(values)), values, 0.0)


def zeroed(array: np.ndarray, usable: np.ndarray) -> np.ndarray:
    """Return floats of 32 bits or more, with zeros where they are not `usable`. Mostly that takes no copy."""
    floats = array.astype(np.promote_types(array.dtype, np.float32), copy=False)
    return floats if usable.all() else np.where(usable, floats, 0)


def centred(arrays: Sequence[np.ndarray], usable: Sequence[np.ndarray] = ()) -> Sequence[np.ndarray]:
    """The part of each array that depends on the input. Where an array is not `usable`, it must hold zeros.

    With one input, or shapes that differ, only the overall mean can be taken out.
    """
    usable = usable or [np.broadcast_to(True, array.shape) for array in arrays]
    if len(arrays) > 1 and len({array.shape for array in arrays}) == 1:
        mean = sum(map(wide, arrays)) / np.maximum(sum(usable), 1)
    else:
        mean = sum(wide(array).sum() for array in arrays) / max(sum(int(where.sum()) for where in usable), 1)
    return Lazy(lambda array, where: np.where(where, array - mean, 0.0), arrays, usable)


def power(arrays: Iterable[np.ndarray]) -> float:
    """The sum of all the squares."""
    with np.errstate(over="ignore"):
        return sum(float(np.square(np.abs(array), dtype=np.float64).sum()) for array in arrays)


def snr(expected: Sequence[np.ndarray], actual: Sequence[np.ndarray]) -> float:
    """Noise against the part of the output that depends on the input, so that a constant scores about 0 dB."""
    noise = power(errors_past_masks(e, a) for e, a in zip(expected, actual, strict=True))
    return decibels(power(centred(Lazy(unmasked, expected))), noise)


def cosine(expected: np.ndarray, actual: np.ndarray) -> float:
    """The cosine of the angle between two arrays, without masks. It is 0 if only one of them is all zeros."""
    usable = countable(np.abs(wide(expected)))
    one = wide(expected)[usable]
    other = wide(actual)[usable]
    lengths = math.sqrt(power([one])) * math.sqrt(power([other]))
    return float(one @ other) / lengths if 0 < lengths < math.inf else float(np.array_equal(one, other))


def scatter(expected: np.ndarray, actual: np.ndarray, badness: np.ndarray) -> tuple[tuple[float, ...], ...]:
    """Points for a plot: an even spread, and the worst."""
    spread = np.linspace(0, expected.size - 1, min(expected.size, 160)).astype(int)
    chosen = np.union1d(spread, np.argsort(badness, axis=None)[-40:])
    points = np.stack([wide(expected).ravel()[chosen].real, wide(actual).ravel()[chosen].real], axis=1)
    return tuple((float(f"{x:.7g}"), float(f"{y:.7g}")) for x, y in points[np.isfinite(points).all(axis=1)])


def error_map(badness: np.ndarray, cells: int = 32) -> tuple[tuple[float, ...], ...]:
    """The largest value in each block of the last two axes that are longer than 1."""
    grid = np.atleast_2d(np.squeeze(badness))
    grid = grid.reshape(-1, *grid.shape[-2:]).max(axis=0)
    for axis in (0, 1):
        starts = np.linspace(0, grid.shape[axis], min(grid.shape[axis], cells), endpoint=False).astype(int)
        grid = np.maximum.reduceat(grid, starts, axis=axis)
    return tuple(tuple(float(f"{finite(value):.3g}") for value in row) for row in grid)


def are_shares(values: np.ndarray) -> bool:
    """Whether all lie in [0, 1]."""
    return bool(values.size and values.min() >= 0 and values.max() <= 1)
