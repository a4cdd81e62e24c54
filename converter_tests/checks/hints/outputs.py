"""How a wrong output is related to the right one. A relation is named only if undoing it explains the difference."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from ...compare import metrics
from ...core.errors import some
from ...core.finding import Finding, FindingKind, Severity
from .trial import Series

_FEWEST = 8  # distinct values, below which a factor or an offset fits by chance
_STANDS_OUT = 100  # times the error elsewhere, from which some channels count as the only wrong ones
_MOST_WORK = 5e7  # values compared, for one axis


@dataclass(frozen=True)
class Tests:
    """Each takes expected values and actual ones."""

    passes: Callable[[Series, Series], bool]
    explains: Callable[[Series, Series], bool]  # they pass, and are far closer than the file's own


def _affine_words(subject: str, factor: float, offset: float, places: str = "") -> str:
    kinds = []
    steps = []
    if factor != 1:
        kinds.append("factor")
        steps.append(f"multiplied by {factor:.6g}")
    if offset:
        kinds.append("offset")
        steps.append(f"{'raised' if offset > 0 else 'lowered'} by {abs(offset):.6g}")
    where = f"is wrong only at {places}, where it " if places else ""
    return (
        f"output '{subject}' {where}differs by one {' and '.join(kinds)}: "
        f"the file's values would match if {' and then '.join(steps)}"
    )


HINT_REARRANGED = FindingKind("hint-output-layout", Severity.CAUSE, "output '{subject}' would match {change}")
HINT_SQUASHED = FindingKind(
    "hint-output-squashed", Severity.CAUSE, "output '{subject}' has {function} in {side}, and none in {other_side}"
)
HINT_AFFINE = FindingKind("hint-output-factor", Severity.CAUSE, _affine_words)
HINT_CHANNELS = FindingKind("hint-output-channels", Severity.CAUSE, "output '{subject}' is wrong only at {places}")


def relation(name: str, expected: Series, actual: Series, tests: Tests) -> Finding | None:
    if len({one.shape for one in expected}) > 1 or len({one.shape for one in actual}) > 1 or not expected[0].size:
        return None
    for words, change in _rearrangements(expected[0].shape, actual[0].shape):
        if tests.explains(expected, list(map(change, actual))):
            return HINT_REARRANGED(name, change=words)
    are_floats = metrics.kind(expected[0]) == metrics.kind(actual[0]) == "float"
    if not are_floats or expected[0].shape != actual[0].shape:
        return None
    with np.errstate(all="ignore"):
        # From here on, axis 0 counts the inputs.
        wanted = np.stack(expected).astype(np.float64)
        found = np.stack(actual).astype(np.float64)
        squashed = _squashed(name, wanted, found, tests)
        if squashed:
            return squashed
        affine = _affine(wanted, found, tests, np.ones(wanted.shape, bool))
        if affine:
            return HINT_AFFINE(name, factor=affine.factor, offset=affine.offset)
        return _channels(name, wanted, found, tests)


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
    for axis, size in enumerate(found):
        if size == 3:
            yield f"with axis {axis} reversed, as from RGB to BGR", functools.partial(np.flip, axis=axis)


def _squashed(name: str, wanted: np.ndarray, found: np.ndarray, tests: Tests) -> Finding | None:
    functions: dict[str, Callable[[np.ndarray], np.ndarray]] = {"a sigmoid": special.expit}
    for axis in range(1, wanted.ndim):
        for function in (special.softmax, special.log_softmax) if wanted.shape[axis] > 1 else ():
            functions[f"a {function.__name__} along axis {axis - 1}"] = functools.partial(function, axis=axis)
    for words, apply in functions.items():
        if _is_varied(found) and tests.explains(list(apply(wanted)), list(found)):
            return HINT_SQUASHED(name, function=words, side="the file", other_side="PyTorch")
        if _is_varied(wanted) and tests.explains(list(wanted), list(apply(found))):
            return HINT_SQUASHED(name, function=words, side="PyTorch", other_side="the file")
    return None


def _is_varied(values: np.ndarray) -> bool:
    return len(np.unique(values[np.isfinite(values)].round(3))) >= min(_FEWEST, max(values.size, 4))


@dataclass(frozen=True)
class _Affine:
    factor: float = 1.0
    offset: float = 0.0


def _affine(wanted: np.ndarray, found: np.ndarray, tests: Tests, where: np.ndarray) -> _Affine | None:
    """Return the one factor, the one offset, or both, that would mend the values `where`."""
    usable = where & np.isfinite(wanted) & np.isfinite(found)
    right = wanted[usable]
    wrong = found[usable]
    if len(np.unique(wrong)) < _FEWEST or len(np.unique(right)) < _FEWEST:
        return None
    slope = float(np.cov(right, wrong)[0, 1] / wrong.var(ddof=1))
    candidates = (
        _Affine(factor=float(right @ wrong / (wrong @ wrong))),
        _Affine(offset=float((right - wrong).mean())),
        _Affine(slope, float(right.mean() - slope * wrong.mean())),
    )
    for affine in candidates:
        if tests.explains(list(wanted), list(np.where(where, found * affine.factor + affine.offset, found))):
            return affine
    return None


def _channels(name: str, wanted: np.ndarray, found: np.ndarray, tests: Tests) -> Finding | None:
    def passes_with(where: np.ndarray) -> bool:
        """Whether the file's values there would pass, beside PyTorch's own everywhere else."""
        return tests.passes(list(wanted), list(np.where(where, found, wanted)))

    errors = metrics.errors(wanted, found)
    for axis in sorted(range(1, wanted.ndim), key=lambda axis: wanted.shape[axis]):
        size = wanted.shape[axis]
        if size < 2 or wanted.size < 4 * size or wanted.size * size > _MOST_WORK:
            continue
        places = np.arange(size).reshape([-1 if one == axis else 1 for one in range(wanted.ndim)])
        wrong = [one for one in range(size) if not passes_with(places == one)]
        where = np.broadcast_to(np.isin(places, wrong), wanted.shape)
        if not 0 < len(wrong) < size or not passes_with(~where):
            continue
        words = f"{len(wrong)} of the {size} places along axis {axis - 1} ({_ranges(wrong)})"
        affine = _affine(wanted, found, tests, where)
        if affine:
            return HINT_AFFINE(name, factor=affine.factor, offset=affine.offset, places=words)
        if np.median(errors[where]) > _STANDS_OUT * errors[~where].mean():
            return HINT_CHANNELS(name, places=words)
    return None


def _ranges(numbers: Sequence[int]) -> str:
    """Return words such as "0-3, 7"."""
    runs = np.split(np.array(numbers), np.flatnonzero(np.diff(numbers) > 1) + 1)
    return some(f"{run[0]}-{run[-1]}" if len(run) > 1 else run[0] for run in runs)
