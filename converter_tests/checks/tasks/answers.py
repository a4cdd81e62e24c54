"""Runs both sides on all the user's inputs, one at a time, so that a validation set takes no more memory than a few."""

import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from ...compare import metrics
from ...core.errors import CaseError, Reworded, UsageError, describe
from ...core.sample import Sample, SampleKind
from ...model.exam import Exam, Further
from ...model.flat import to_numpy
from ...model.subject import Subject
from ...sources.built import Call
from ..evidence import Evidence
from .judging import Answer

_AHEAD = 4  # inputs that are read and prepared while the models run


class FileFails(Reworded):
    """The file raises on an input, or returns what cannot be measured."""


def answer_of(exam: Exam, sample: Sample, actual: Sequence[np.ndarray]) -> Answer:
    inputs = list(map(to_numpy, sample.inputs))
    if exam.decode is None:
        return Answer(sample.words, inputs, sample.expected, actual)
    expected = exam.decode(sample.expected)
    return Answer(sample.words, inputs, expected, expected if actual is sample.expected else exam.decode(actual))


def first_answers(subject: Subject, exam: Exam) -> list[Answer]:
    """Return PyTorch's side of the samples, from which a task's form and scale are told."""
    return [row for one in subject.ordinary for row in answer_of(exam, one, one.expected).rows(exam.rows)]


def paired(evidence: Evidence, exam: Exam) -> Iterator[tuple[int, Sample, Sequence[np.ndarray]]]:
    """Yield the number of each input that counts, its sample, and the file's outputs."""
    held = ((one, evidence.subject.samples[one], evidence.file.ran[one]) for one in exam.numbers if one < exam.held)
    for done, triple in enumerate(itertools.chain(held, _further(evidence, exam)), 1):
        yield triple
        evidence.on_progress(done, exam.inputs)


def _further(evidence: Evidence, exam: Exam) -> Iterator[tuple[int, Sample, Sequence[np.ndarray]]]:
    numbers = [number for number in exam.numbers if number >= exam.held]
    if not numbers:
        return
    subject = evidence.subject
    runner = evidence.runner
    model = subject.model.get()
    runner.reset()
    earlier = subject.samples[: exam.held] if subject.state else []
    for place in range(len(earlier)):
        runner.run(subject.arrays(place))
    with model.called(after=[sample.inputs for sample in earlier]):
        further = [exam.further[number - exam.held] for number in numbers]
        for number, (words, call) in zip(numbers, _read_ahead(further), strict=True):
            inputs = model.flatten(call)
            sample = Sample("further", SampleKind.GIVEN, words, inputs)
            subject.require_fitting(sample)
            try:
                sample = replace(sample, expected=model.call(inputs))
            except CaseError:
                raise
            except Exception as error:
                raise UsageError(f"PyTorch cannot run the model {words}: {describe(error)}") from error
            try:
                actual = runner.run(list(map(to_numpy, inputs)))
            except Exception as error:
                raise FileFails(f"the file raises {words}: {describe(error)}") from error
            yield number, sample, actual


def _read_ahead(further: Sequence[Further]) -> Iterator[tuple[str, Call]]:
    with ThreadPoolExecutor(1) as reader:
        waiting = [reader.submit(one.load) for one in further[:_AHEAD]]
        for place, one in enumerate(further):
            waiting += [reader.submit(later.load) for later in further[place + _AHEAD : place + _AHEAD + 1]]
            yield one.words, waiting.pop(0).result()


def measurable(subject: Subject, exam: Exam, sample: Sample, actual: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return the file's outputs. Where both sides have no number, as at padding, that is no fault."""
    for place, (name, own, found) in enumerate(zip(subject.names, sample.expected, actual, strict=True)):
        if own.shape != found.shape:
            if place not in exam.unordered:
                raise FileFails(f"output '{name}' has shape {found.shape} {sample.words}, and not {own.shape}")
        elif metrics.is_float(found) and not np.isfinite(found).all():
            lost = ~np.isfinite(found) & np.isfinite(own) & ~metrics.still_masked(own, found)
            if lost.any():
                raise FileFails(f"output '{name}' has {found[lost][0]} {sample.words}, where PyTorch has a number")
    return list(actual)
