"""What would explain a mismatch. It is asked only once a case has failed, and never changes the verdict."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ..compare import metrics
from ..compare.likeness import Series, relation
from ..compare.output import compare_output
from ..compare.tolerance import usual
from ..compare.verdict import Verdict
from ..core.case import Case
from ..core.errors import some
from ..targets.wiring import Runner
from .comparison import FileOutputs
from .subject import Subject

Arrays = list[np.ndarray]
_SAMPLES, _OUTPUTS, _INPUTS = 4, 3, 4  # the most that are looked at
_GAIN = 10  # dB that a change must gain in reduced precision, where nothing matches exactly
_MEAN, _STD = (np.array(one).reshape(3, 1, 1) for one in ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))
_RANGES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "multiplied by 255": lambda x: x * 255,
    "divided by 255": lambda x: x / 255,
    "multiplied by 32768": lambda x: x * 32768,
    "divided by 32768": lambda x: x / 32768,
    "mapped from [0, 1] to [-1, 1]": lambda x: 2 * x - 1,
    "mapped from [-1, 1] to [0, 1]": lambda x: (x + 1) / 2,
    "mapped from [-1, 1] to [0, 255]": lambda x: (x + 1) * 127.5,
    "mapped from [0, 255] to [-1, 1]": lambda x: x / 127.5 - 1,
}
_NORMALISATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "normalised with ImageNet's mean and deviation": lambda x: (x - _MEAN) / _STD,
    "divided by 255, and normalised with ImageNet's mean and deviation": lambda x: (x / 255 - _MEAN) / _STD,
    "in [0, 1], without ImageNet's normalisation": lambda x: x * _STD + _MEAN,
    "in [0, 255], without ImageNet's normalisation": lambda x: (x * _STD + _MEAN) * 255,
    "in [-1, 1], without ImageNet's normalisation": lambda x: (x * _STD + _MEAN) * 2 - 1,
}


@dataclass(frozen=True)
class _Judge:
    """Whether other values would pass, on the first few ordinary inputs."""

    subject: Subject
    expected: Sequence[Series]  # by output
    actual: Sequence[Series]
    budgets: Sequence[float | None]

    def fits(self, index: int, expected: Series, actual: Series) -> bool:
        if any(one.shape != other.shape for one, other in zip(expected, actual, strict=True)):
            return False
        if (budget := self.budgets[index]) is not None and metrics.is_float(expected[0]):
            return metrics.snr(expected, actual) >= max(budget, self._needed(index))
        usually, rule = usual(expected), self.subject.rule
        pairs = zip(expected, actual, strict=True)
        return not any(compare_output("", *pair, rule, usually, plots=False).problem for pair in pairs)

    def _needed(self, index: int) -> float:
        if self.expected[index][0].shape != self.actual[index][0].shape:
            return _GAIN
        now = metrics.snr(self.expected[index], self.actual[index])
        return -metrics.MAX_DB if now >= (self.budgets[index] or 0) else max(now, 0) + _GAIN

    def all_fit(self, outputs: Sequence[Arrays]) -> bool:
        series = zip(self.expected, zip(*outputs, strict=True), strict=True)
        return all(self.fits(index, wanted[: len(found)], found) for index, (wanted, found) in enumerate(series))


def find_hints(case: Case, subject: Subject, ran: FileOutputs, verdict: Verdict, runner: Runner) -> tuple[str, ...]:
    outputs, names = ran.ran[: min(subject.ordinary, _SAMPLES)], subject.names
    if len(outputs[0]) != len(names):
        if case.existing and len(outputs[0]) < len(names):
            return (f"if the file is meant to have only some of {some(names)}, name those with --outputs",)
        return ()
    if ran.lacks and case.model.source.hub:
        lacking = ",".join(subject.input_names[place] for place in ran.lacks)
        return (f'if the file is meant to lack that input, add (without="{lacking}") to the model\'s name',)
    expected, actual = (list(zip(*side, strict=True)) for side in (subject.expected[: len(outputs)], outputs))
    judge = _Judge(subject, expected, actual, [output.min_snr_db for output in verdict.outputs] or [None] * len(names))
    wrong = [index for index in range(len(names)) if not judge.fits(index, expected[index], actual[index])]
    if not wrong or subject.rule.unordered:
        return ()
    if order := _output_order(case, judge, wrong, runner):
        return (order,)
    hints = [
        f"output '{names[index]}' {words}"
        for index in wrong[:_OUTPUTS]
        if (words := relation(expected[index], actual[index], functools.partial(judge.fits, index)))
    ]
    # The built-in converters get the model's own inputs, so only somebody else's file can want others.
    if (case.existing or case.target.file) and not subject.state:
        hints[:0] = itertools.islice(_input_hints(judge, runner, len(outputs)), 1)
    return tuple(hints)


def _output_order(case: Case, judge: _Judge, wrong: Sequence[int], runner: Runner) -> str:
    order, names = list(range(len(judge.expected))), judge.subject.names
    for index in wrong[:32]:
        fitting = (other for other in wrong if judge.fits(index, judge.expected[index], judge.actual[other]))
        order[index] = next(fitting, -1)
    if sorted(order) != list(range(len(order))) or any(order[index] == index for index in wrong):
        return ""
    moved = ", ".join(f"'{names[index]}' is where '{names[order[index]]}' should be" for index in wrong[:_OUTPUTS])
    flag = f"; give --output-order {','.join(runner.outputs[place].name for place in order)}" if case.existing else ""
    return f"the outputs would match in another order: {moved}{flag}"


def _input_hints(judge: _Judge, runner: Runner, count: int) -> Iterator[str]:
    subject = judge.subject

    def run(change: Callable[[Arrays], Arrays], samples: int) -> list[Arrays]:
        outputs = []
        for sample in range(samples):
            runner.reset()
            outputs.append([np.array(output) for output in runner.run(change(subject.arrays(sample)))])
        return outputs

    for words, change in _input_changes(subject.input_names, subject.arrays(0)):
        with contextlib.suppress(Exception):  # the file may refuse such values
            if judge.all_fit(run(change, 1)) and judge.all_fit(run(change, count)):
                yield f"the file would match if {words}"


def _input_changes(names: Sequence[str], example: Arrays) -> Iterator[tuple[str, Callable[[Arrays], Arrays]]]:
    places = range(min(len(names), _INPUTS))
    for one, other in itertools.combinations(places, 2):
        if (example[one].shape, example[one].dtype) == (example[other].shape, example[other].dtype):
            yield (
                f"it got `{names[one]}` and `{names[other]}` the other way round",
                functools.partial(_swap, one, other),
            )
    for place in places:
        for words, change in _changes_of(example[place]):
            yield f"it got `{names[place]}` {words}", functools.partial(_change_one, place, change)


def _swap(one: int, other: int, arrays: Arrays) -> Arrays:
    return [arrays[{one: other, other: one}.get(place, place)] for place in range(len(arrays))]


def _change_one(place: int, change: Callable[[np.ndarray], np.ndarray], arrays: Arrays) -> Arrays:
    return [np.array(change(x), x.dtype, order="C") if index == place else x for index, x in enumerate(arrays)]


def _changes_of(array: np.ndarray) -> Iterator[tuple[str, Callable[[np.ndarray], np.ndarray]]]:
    if array.ndim > 2:
        for words, source, destination in (("last; say so with --layout NAME=nhwc", 1, -1), ("first", -1, 1)):
            if np.moveaxis(array, source, destination).shape == array.shape:
                yield (
                    f"with its channels {words}",
                    functools.partial(np.moveaxis, source=source, destination=destination),
                )
        if array.ndim > 3 and array.shape[-1] == array.shape[-2]:
            yield "with height and width swapped", lambda x: x.swapaxes(-1, -2)
    colours = array.ndim in (3, 4) and array.shape[-3] == 3
    if colours:
        yield "as BGR in place of RGB", lambda x: np.flip(x, -3)
    if metrics.kind(array) == "float":
        for words, change in (_RANGES | _NORMALISATIONS if colours else _RANGES).items():
            yield words, change
            if colours:
                yield f"{words}, and as BGR in place of RGB", lambda x, change=change: np.flip(change(x), -3)  # type: ignore[misc]
