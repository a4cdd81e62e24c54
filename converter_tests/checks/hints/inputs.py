"""Finds the preprocessing that a file from elsewhere wants, by running it on inputs that are changed in common ways."""

import functools
import itertools
from collections.abc import Callable, Iterator

import numpy as np

from ...compare import metrics
from ...core.finding import Finding, FindingKind, Severity
from ..evidence import Evidence
from .trial import Trial

Arrays = list[np.ndarray]
Alteration = Callable[[np.ndarray], np.ndarray]
_INPUTS = 4  # the most that are changed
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


def other_inputs(evidence: Evidence, trial: Trial) -> Iterator[Finding]:
    """Yield each change of the inputs with which the file would match."""
    names = evidence.subject.input_names
    example = evidence.subject.arrays(0)

    def outputs(change: Callable[[Arrays], Arrays], count: int) -> list[Arrays]:
        found = []
        for place in range(count):
            evidence.runner.reset()
            found.append([np.array(output) for output in evidence.runner.run(change(evidence.subject.arrays(place)))])
        return found

    def explains(change: Callable[[Arrays], Arrays]) -> bool:
        try:
            return trial.explains_all(outputs(change, 1)) and trial.explains_all(outputs(change, trial.count))
        except Exception:  # the file may refuse such values
            return False

    places = range(min(len(names), _INPUTS))
    for one, other in itertools.combinations(places, 2):
        are_alike = example[one].shape == example[other].shape and example[one].dtype == example[other].dtype
        if are_alike and explains(functools.partial(_swapped, one, other)):
            yield HINT_SWAPPED(names[one], other=names[other])
    for place in places:
        for words, alter in _rearrangements(example[place]).items():
            if explains(functools.partial(_altered, place, alter, 1)):
                yield HINT_INPUT(names[place], change=words)
        for words, alter in _other_ranges(example[place]).items():
            # A file that matches at twice that range too does not want that range. It only normalises its input.
            change = functools.partial(_altered, place, alter)
            if explains(functools.partial(change, 1)) and not explains(functools.partial(change, 2)):
                yield HINT_INPUT(names[place], change=words)


def _swapped(one: int, other: int, arrays: Arrays) -> Arrays:
    swapped = list(arrays)
    swapped[one] = arrays[other]
    swapped[other] = arrays[one]
    return swapped


def _altered(place: int, alter: Alteration, gain: int, arrays: Arrays) -> Arrays:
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
