"""What would explain a mismatch. A hint is given only if undoing the difference removes nearly all of the error."""

import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from ..compare import metrics
from ..compare.output import compare_output
from ..compare.tolerance import usual
from ..core.case import EXPLAIN_FILE
from ..core.errors import some
from ..core.finding import Finding, FindingKind, Severity
from ..core.result import Status
from ..core.sample import by_output
from ..core.status import verdict
from .evidence import Evidence, Observations

# Whether other values in place of the file's would pass, on the first few ordinary inputs.

Series = Sequence[np.ndarray]  # one output, for each input
_SAMPLES = 4
# In dB, what a change must gain to be the explanation. Many a small error can be nudged into the tolerance by a factor
# that has nothing to do with its cause. In reduced precision the noise stays, so less is asked.
_GAIN = 20
_GAIN_IN_NOISE = 10


class HintTest:
    def __init__(self, evidence: Evidence) -> None:
        samples = evidence.subject.ordinary[:_SAMPLES]
        self.count = len(samples)
        self.expected: Sequence[Series] = by_output(samples)
        self.actual: Sequence[Series] = list(zip(*evidence.file.ran[: self.count], strict=True))
        self._budgets = [output.min_snr_db for output in evidence.figures.outputs] or [None] * len(self.expected)
        self._rule = evidence.subject.rule

    def passes(self, index: int, expected: Series, actual: Series) -> bool:
        """Whether `actual` would pass as `expected`, by the rule of that output."""
        if any(one.shape != other.shape for one, other in zip(expected, actual, strict=True)):
            return False
        budget = self._budgets[index]
        if budget is not None and metrics.is_float(expected[0]):
            return metrics.snr(expected, actual) >= budget
        usually = usual(expected)
        pairs = zip(expected, actual, strict=True)
        return not any(compare_output("", *pair, self._rule, usually).defect for pair in pairs)

    def explains(self, index: int, expected: Series, actual: Series) -> bool:
        """Whether it would pass, and is also far closer than the file's own output is to PyTorch's."""
        if not self.passes(index, expected, actual):
            return False
        own_expected = self.expected[index][: len(expected)]
        own_actual = self.actual[index][: len(expected)]
        if not metrics.is_float(expected[0]) or self.passes(index, own_expected, own_actual):
            return True
        is_alike = all(one.shape == other.shape for one, other in zip(own_expected, own_actual, strict=True))
        before = max(metrics.snr(own_expected, own_actual), 0) if is_alike else 0
        gain = _GAIN if self._budgets[index] is None else _GAIN_IN_NOISE
        return metrics.snr(expected, actual) >= min(before + gain, metrics.MAX_DB)

    def explains_all(self, outputs: Sequence[Sequence[np.ndarray]]) -> bool:
        """`outputs` are the file's on other inputs, one for each of the first samples."""
        pairs = zip(self.expected, zip(*outputs, strict=True), strict=True)
        return all(self.explains(index, wanted[: len(found)], found) for index, (wanted, found) in enumerate(pairs))


# Finds the preprocessing that a file from elsewhere wants, by running it on inputs that are changed in common ways.

InputArrays = list[np.ndarray]
Alteration = Callable[[np.ndarray], np.ndarray]
_INPUTS = 4  # the most that are changed
_SECONDS = 10  # after which the verdict waits for no further change. `explain` tries them all
_BGR = "as BGR in place of RGB"
_MEAN = np.array((0.485, 0.456, 0.406)).reshape(3, 1, 1)
_STD = np.array((0.229, 0.224, 0.225)).reshape(3, 1, 1)
_RANGES: dict[str, Alteration] = {
    "multiplied by 255": lambda x: x * 255,
    "divided by 255": lambda x: x / 255,
    "multiplied by 32768": lambda x: x * 32768,
    "divided by 32768": lambda x: x / 32768,
    "mapped from [0, 1] to [-1, 1]": lambda x: 2 * x - 1,
    "mapped from [-1, 1] to [0, 1]": lambda x: (x + 1) / 2,
    "mapped from [-1, 1] to [0, 255]": lambda x: (x + 1) * 127.5,
    "mapped from [0, 255] to [-1, 1]": lambda x: x / 127.5 - 1,
}
_NORMALISATIONS: dict[str, Alteration] = {
    "normalised with ImageNet's mean and deviation": lambda x: (x - _MEAN) / _STD,
    "divided by 255, and normalised with ImageNet's mean and deviation": lambda x: (x / 255 - _MEAN) / _STD,
    "in [0, 1], without ImageNet's normalisation": lambda x: x * _STD + _MEAN,
    "in [0, 255], without ImageNet's normalisation": lambda x: (x * _STD + _MEAN) * 255,
    "in [-1, 1], without ImageNet's normalisation": lambda x: (x * _STD + _MEAN) * 2 - 1,
}

HINT_INPUT = FindingKind("hint-input", Severity.CAUSE, "the file would match if it got `{subject}` {change}")
HINT_SWAPPED = FindingKind(
    "hint-inputs-swapped",
    Severity.CAUSE,
    "the file would match if it got `{subject}` and `{other}` the other way round",
)
INPUTS_UNTRIED = FindingKind(
    "inputs-untried",
    Severity.NOTE,
    "the file may want its input prepared in another way: {count} of {total} common ways were not tried, for lack of "
    "time. `explain` tries them all",
)
Change = Callable[[InputArrays], InputArrays]


@dataclass(frozen=True)
class _Guess:
    hint: Finding
    change: Change
    overdone: Change | None = None  # a file that matches with this too does not want the change, but normalises


def _guesses(names: Sequence[str], example: InputArrays) -> Iterator[_Guess]:
    places = range(min(len(names), _INPUTS))
    for one, other in itertools.combinations(places, 2):
        if example[one].shape == example[other].shape and example[one].dtype == example[other].dtype:
            yield _Guess(HINT_SWAPPED(names[one], other=names[other]), functools.partial(_swapped, one, other))
    for place in places:
        for words, alter in _rearrangements(example[place]).items():
            yield _Guess(HINT_INPUT(names[place], change=words), functools.partial(_altered, place, alter, 1))
        for words, alter in _other_ranges(example[place]).items():
            once, twice = (functools.partial(_altered, place, alter, gain) for gain in (1, 2))
            yield _Guess(HINT_INPUT(names[place], change=words), once, twice)


def other_inputs(evidence: Evidence, trial: HintTest) -> Finding | None:
    """Return the first change of the inputs with which the file would match, or say that time ran out."""

    def outputs(change: Change, count: int) -> list[InputArrays]:
        found = []
        for place in range(count):
            evidence.runner.reset()
            found.append([np.array(output) for output in evidence.runner.run(change(evidence.subject.arrays(place)))])
        return found

    def explains(change: Change) -> bool:
        try:
            return trial.explains_all(outputs(change, 1)) and trial.explains_all(outputs(change, trial.count))
        except Exception:  # the file may refuse such values
            return False

    guesses = list(_guesses(evidence.subject.input_names, evidence.subject.arrays(0)))
    deadline = math.inf if evidence.case.procedure == EXPLAIN_FILE else time.monotonic() + _SECONDS
    for tried, guess in enumerate(guesses):
        if time.monotonic() > deadline:
            return INPUTS_UNTRIED(count=len(guesses) - tried, total=len(guesses))
        if explains(guess.change) and not (guess.overdone and explains(guess.overdone)):
            return guess.hint
    return None


def _swapped(one: int, other: int, arrays: InputArrays) -> InputArrays:
    swapped = list(arrays)
    swapped[one] = arrays[other]
    swapped[other] = arrays[one]
    return swapped


def _altered(place: int, alter: Alteration, gain: int, arrays: InputArrays) -> InputArrays:
    altered = list(arrays)
    altered[place] = np.array(gain * alter(arrays[place]), arrays[place].dtype, order="C")
    return altered


def _has_colours(array: np.ndarray) -> bool:
    return array.ndim in (3, 4) and array.shape[-3] == 3


def _as_bgr(alter: Alteration) -> Alteration:
    return lambda x: np.flip(alter(x), -3)


def _rearrangements(array: np.ndarray) -> dict[str, Alteration]:
    """Return those that keep the array's shape."""
    found: dict[str, Alteration] = {}
    if array.ndim > 2:
        found["with its channels last; say so with --layout NAME=nhwc"] = lambda x: np.moveaxis(x, 1, -1)
        found["with its channels first"] = lambda x: np.moveaxis(x, -1, 1)
    if array.ndim > 3:
        found["with height and width swapped"] = lambda x: x.swapaxes(-1, -2)
    if _has_colours(array):
        found[_BGR] = _as_bgr(lambda x: x)
    return {words: alter for words, alter in found.items() if alter(array).shape == array.shape}


def preprocessings(array: np.ndarray) -> dict[str, Alteration]:
    """Return the common changes of an input that keep its shape and its layout, by their words."""
    swapped = {_BGR: _as_bgr(lambda x: x)} if _has_colours(array) else {}
    return swapped | _other_ranges(array)


def _other_ranges(array: np.ndarray) -> dict[str, Alteration]:
    if metrics.kind(array) != "float":
        return {}
    if not _has_colours(array):
        return _RANGES
    found = {}
    for words, alter in (_RANGES | _NORMALISATIONS).items():
        found[words] = alter
        found[f"{words}, and {_BGR}"] = _as_bgr(alter)
    return found


# How a wrong output is related to the right one. A relation is named only if undoing it explains the difference.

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
    for words, change in _output_rearrangements(expected[0].shape, actual[0].shape):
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


def _output_rearrangements(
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
    functions: dict[str, Callable[[np.ndarray], np.ndarray]] = {"a sigmoid": scipy.special.expit}
    for axis in range(1, wanted.ndim):
        for function in (scipy.special.softmax, scipy.special.log_softmax) if wanted.shape[axis] > 1 else ():
            functions[f"a {function.__name__} along axis {axis - 1}"] = functools.partial(function, axis=axis)
    is_file_varied = _is_varied(found)
    is_model_varied = _is_varied(wanted)
    for words, apply in functions.items():
        if is_file_varied and tests.explains(list(apply(wanted)), list(found)):
            return HINT_SQUASHED(name, function=words, side="the file", other_side="PyTorch")
        if is_model_varied and tests.explains(list(wanted), list(apply(found))):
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


_OUTPUTS = 3  # the most that get a hint
_REORDERED = 32  # the most outputs whose order is looked into

HINT_SOME_OUTPUTS = FindingKind(
    "hint-some-outputs",
    Severity.CAUSE,
    "if the file is meant to have only some of {outputs}, name those with --outputs",
)
HINT_WITHOUT = FindingKind(
    "hint-without-input",
    Severity.CAUSE,
    'if the file is meant to lack that input, add (without="{inputs}") to the model\'s name',
)
HINT_ORDER = FindingKind("hint-output-order", Severity.CAUSE, "the outputs would match in another order: {moves}{flag}")
NOT_QUANTIZED = FindingKind(
    "not-quantized",
    Severity.NOTE,
    "the error is as small and as widespread as quantizing gives, but the file is float, so it got the strict rule",
)


def find_hints(evidence: Evidence) -> Observations:
    """What would explain a mismatch. A hint is given only if undoing the difference removes nearly all of the error."""
    if verdict(evidence.findings) is Status.MISMATCH and not evidence.case.procedure.is_hunt:
        yield from _hints(evidence)


def _hints(evidence: Evidence) -> Iterator[Finding]:
    case = evidence.case
    subject = evidence.subject
    count = len(evidence.file.ran[0])
    if count != len(subject.names):
        if count < len(subject.names) and not case.procedure.converts:
            yield HINT_SOME_OUTPUTS(outputs=list(subject.names))
        return
    if evidence.file.lacks and case.model.source.hub:
        yield HINT_WITHOUT(inputs=",".join(subject.input_names[place] for place in evidence.file.lacks))
        return
    trial = HintTest(evidence)
    wrong = [index for index in range(count) if not trial.passes(index, trial.expected[index], trial.actual[index])]
    if not wrong or subject.rule.unordered:
        return
    order = _output_order(evidence, trial, wrong)
    if order:
        yield order
        return
    # The built-in converters get the model's own inputs, so only somebody else's file can want others.
    if (case.target.file or not case.procedure.converts) and not subject.state:
        other = other_inputs(evidence, trial)
        if other:
            yield other
        if other and other.is_hint:
            return
    for index in wrong[:_OUTPUTS]:
        tests = Tests(functools.partial(trial.passes, index), functools.partial(trial.explains, index))
        hint = relation(subject.names[index], trial.expected[index], trial.actual[index], tests)
        if hint:
            yield hint


def _output_order(evidence: Evidence, trial: HintTest, wrong: Sequence[int]) -> Finding | None:
    names = evidence.subject.names
    order = list(range(len(names)))
    for index in wrong[:_REORDERED]:
        fitting = (other for other in wrong if trial.explains(index, trial.expected[index], trial.actual[other]))
        order[index] = next(fitting, -1)
    if sorted(order) != list(range(len(order))) or any(order[index] == index for index in wrong):
        return None
    moves = [f"'{names[index]}' is where '{names[order[index]]}' should be" for index in wrong[:_OUTPUTS]]
    flag = ""
    if not evidence.case.procedure.converts:
        flag = f"; give --output-order {','.join(evidence.runner.outputs[place].name for place in order)}"
    return HINT_ORDER(moves=moves, flag=flag)


def note_quantizing_noise(evidence: Evidence) -> Observations:
    """Whether a float file from elsewhere is off nearly everywhere, by about as much as quantizing would be.

    It is only a guess, so it is made where neither a hint nor a layer explains the mismatch.
    """
    criteria = evidence.case.criteria
    if evidence.case.procedure.converts or evidence.file.tools.is_reduced or evidence.file.lacks:
        return
    culprit = evidence.figures.culprit
    if (culprit and culprit.blame == "converter") or any(finding.is_hint for finding in evidence.findings):
        return
    wrong = [output for output in evidence.figures.outputs if output.problem]
    slight = all((one.relative_error or 1) < 0.1 and 2 * one.mismatched > math.prod(one.shape) for one in wrong)
    if wrong and slight and criteria.rtol is None and criteria.atol is None:
        yield NOT_QUANTIZED()
