"""How a wrong output is related to the right one. A relation is named only if undoing it makes the output pass."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from scipy import special

from ..core.errors import some
from . import metrics

Series = Sequence[np.ndarray]  # one output, for each input
Fits = Callable[[Series, Series], bool]  # whether the second would pass as the first
_FEWEST = 8  # distinct values, below which a factor or an offset fits by chance
_STANDS_OUT = 100  # times the error elsewhere, from which some channels count as the only wrong ones
_MOST_WORK = 5e7  # values compared, for one axis


def relation(expected: Series, actual: Series, fits: Fits) -> str:
    """Words that follow the output's name, or nothing."""
    if len({one.shape for one in expected}) > 1 or len({one.shape for one in actual}) > 1 or not expected[0].size:
        return ""
    for words, change in _rearrangements(expected[0].shape, actual[0].shape):
        if fits(expected, list(map(change, actual))):
            return f"would match {words}"
    floats = metrics.kind(expected[0]) == metrics.kind(actual[0]) == "float"
    if not floats or expected[0].shape != actual[0].shape:
        return ""
    with np.errstate(all="ignore"):
        wanted, found = np.stack(expected).astype(np.float64), np.stack(actual).astype(np.float64)
        return _squashed(wanted, found, fits) or _affine(wanted, found, fits) or _channels(wanted, found, fits)


def _rearrangements(
    wanted: tuple[int, ...], found: tuple[int, ...]
) -> Iterator[tuple[str, Callable[[np.ndarray], np.ndarray]]]:
    if len(wanted) != len(found) or np.prod(wanted) != np.prod(found):
        return
    if len(wanted) > 2:
        last = (wanted[0], *wanted[2:], wanted[1])
        yield "if it were read as channels last", lambda x: np.moveaxis(x.reshape(last), -1, 1)
        yield "if it were read as channels first", lambda x: np.moveaxis(x, 1, -1)
    if len(wanted) > 1:
        yield "with its last two axes swapped", lambda x: x.swapaxes(-1, -2)
    for axis in (axis for axis, size in enumerate(found) if size == 3):
        yield f"with axis {axis} reversed, as from RGB to BGR", lambda x, axis=axis: np.flip(x, axis)  # type: ignore[misc]


def _squashed(wanted: np.ndarray, found: np.ndarray, fits: Fits) -> str:
    """In both arrays, axis 0 counts the inputs."""
    functions: dict[str, Callable[[np.ndarray], np.ndarray]] = {"a sigmoid": special.expit}
    for axis in (axis for axis in range(1, wanted.ndim) if wanted.shape[axis] > 1):
        for function in (special.softmax, special.log_softmax):
            words = f"a {function.__name__} along axis {axis - 1}"
            functions[words] = lambda x, function=function, axis=axis: function(x, axis)  # type: ignore[misc]
    for words, apply in functions.items():
        if _is_varied(found) and fits(list(apply(wanted)), list(found)):
            return f"has {words} in the file, and none in PyTorch"
        if _is_varied(wanted) and fits(list(wanted), list(apply(found))):
            return f"has {words} in PyTorch, and none in the file"
    return ""


def _is_varied(values: np.ndarray) -> bool:
    return len(np.unique(values[np.isfinite(values)].round(3))) >= min(_FEWEST, max(values.size, 4))


def _affine(wanted: np.ndarray, found: np.ndarray, fits: Fits, where: np.ndarray | None = None) -> str:
    """One factor, one offset, or both, on the values `where`."""
    where = np.broadcast_to(True if where is None else where, wanted.shape)
    usable = where & np.isfinite(wanted) & np.isfinite(found)
    right, wrong = wanted[usable], found[usable]
    if len(np.unique(wrong)) < _FEWEST or len(np.unique(right)) < _FEWEST:
        return ""
    slope = np.cov(right, wrong)[0, 1] / wrong.var(ddof=1)
    forms = [(right @ wrong / (wrong @ wrong), 0.0), (1.0, (right - wrong).mean())]
    for factor, offset in (*forms, (slope, right.mean() - slope * wrong.mean())):
        if fits(list(wanted), list(np.where(where, found * factor + offset, found))):
            steps = [f"multiplied by {factor:.6g}"] if factor != 1 else []
            steps += [f"{'raised' if offset > 0 else 'lowered'} by {abs(offset):.6g}"] if offset else []
            kind = " and ".join(word for word, used in (("factor", factor != 1), ("offset", offset)) if used)
            return f"differs by one {kind}: the file's values would match if {' and then '.join(steps)}"
    return ""


def _channels(wanted: np.ndarray, found: np.ndarray, fits: Fits) -> str:
    errors = metrics.errors(wanted, found)
    for axis in sorted(range(1, wanted.ndim), key=lambda axis: wanted.shape[axis]):
        size = wanted.shape[axis]
        if size < 2 or wanted.size < 4 * size or wanted.size * size > _MOST_WORK:
            continue
        places = np.arange(size).reshape([-1 if one == axis else 1 for one in range(wanted.ndim)])
        wrong = [one for one in range(size) if not fits(list(wanted), list(np.where(places == one, found, wanted)))]
        where = np.broadcast_to(np.isin(places, wrong), wanted.shape)
        if not 0 < len(wrong) < size or not fits(list(wanted), list(np.where(where, wanted, found))):
            continue
        which = f"{_ranges(wrong)} of the {size} places along axis {axis - 1}"
        if there := _affine(wanted, found, fits, where):
            return f"is wrong only at {which}, where it {there}"
        if np.median(errors[where]) > _STANDS_OUT * errors[~where].mean():
            return f"is wrong only at {which}"
    return ""


def _ranges(numbers: Sequence[int]) -> str:
    """As in "0-3, 7"."""
    runs = np.split(np.array(numbers), np.flatnonzero(np.diff(numbers) > 1) + 1)
    return some(f"{run[0]}-{run[-1]}" if len(run) > 1 else run[0] for run in runs)
