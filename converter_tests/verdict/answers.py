"""Runs both sides on all the user's inputs, a few at a time, so that memory does not grow with their number."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from ..compare import metrics
from ..core.errors import CaseError, Reworded, UsageError, describe
from ..core.files import MIB
from ..core.sample import Sample, SampleKind, StreamedInput
from ..model.evaluation import Evaluation
from ..model.flat import to_numpy
from ..model.subject import Subject
from ..targets.wiring import Runner
from ..tasks.metric import Answer
from .evidence import Evidence

# Inputs that are read, then given to PyTorch, then to the file. Each side's threads spin for a while after a call,
# so taking turns on every input would slow both.
_BLOCK = 16
_BLOCK_BYTES = 32 * MIB


class FileFails(Reworded):
    """The file raises on an input, or returns what cannot be measured."""


def answer_of(evaluation: Evaluation, sample: Sample, actual: Sequence[np.ndarray]) -> Answer:
    inputs = list(map(to_numpy, sample.inputs))
    if evaluation.decode is None:
        return Answer(sample.label, inputs, sample.expected, actual)
    expected = evaluation.decode(sample.expected)
    return Answer(sample.label, inputs, expected, expected if actual is sample.expected else evaluation.decode(actual))


def first_answers(subject: Subject, evaluation: Evaluation) -> list[Answer]:
    """Return PyTorch's side of the samples, from which a task's form and scale are told."""
    return [row for one in subject.ordinary for row in answer_of(evaluation, one, one.expected).rows(evaluation.rows)]


def rows_of(subject: Subject) -> int:
    """Return how many examples each input holds, if all of its tensors agree on that."""
    shapes = [tuple(sample.inputs[0].shape) for sample in subject.ordinary]
    shapes += [array.shape for sample in subject.ordinary for array in sample.expected]
    sizes = {shape[0] if len(shape) > 1 else 1 for shape in shapes}
    return max(sizes.pop(), 1) if len(sizes) == 1 else 1


def paired(evidence: Evidence, evaluation: Evaluation) -> Iterator[tuple[int, Sample, Sequence[np.ndarray]]]:
    """Yield the number of each input that counts, its sample, and the file's outputs."""
    subject = evidence.subject
    for number in evaluation.numbers:
        if number < evaluation.held:
            yield number, subject.samples[number], evidence.file.ran[number]
    numbers = [number for number in evaluation.numbers if number >= evaluation.held]
    for number, (sample, actual) in zip(numbers, _further(evidence, evaluation, numbers), strict=True):
        yield number, sample, actual


def _further(
    evidence: Evidence, evaluation: Evaluation, numbers: Sequence[int]
) -> Iterator[tuple[Sample, Sequence[np.ndarray]]]:
    if not numbers:
        return
    subject = evidence.subject
    runner = evidence.runner
    runner.reset()
    earlier = subject.samples[: evaluation.held] if subject.state else []
    for place in range(len(earlier)):
        runner.run(subject.arrays(place))
    further = evidence.counted([evaluation.further[number - evaluation.held] for number in numbers])
    with subject.model.get().called(after=[sample.inputs for sample in earlier]):
        for samples in with_pytorchs_side(subject, further, evidence.file.tools.threads):
            yield from [(sample, _files_side(runner, sample)) for sample in samples]


def read_in_blocks(subject: Subject, streamed: Iterable[StreamedInput], threads: int) -> Iterator[list[Sample]]:
    """Yield a few inputs at a time, with nothing expected yet."""

    def read(one: StreamedInput) -> Sample:
        sample = Sample(one.id, SampleKind.GIVEN, one.label, one.load())
        subject.require_fitting(sample)
        return sample

    count = int(np.clip(_BLOCK_BYTES // max(subject.samples[0].nbytes, 1), 1, _BLOCK))
    waiting = iter(streamed)
    with ThreadPoolExecutor(threads) as readers:
        while block := list(itertools.islice(waiting, count)):
            yield list(readers.map(read, block))


def with_pytorchs_side(subject: Subject, streamed: Iterable[StreamedInput], threads: int) -> Iterator[list[Sample]]:
    """Yield the same with PyTorch's outputs. The model's state stays as the calls leave it."""
    for samples in read_in_blocks(subject, streamed, threads):
        yield [replace(sample, expected=_pytorchs_side(subject, sample)) for sample in samples]


def _pytorchs_side(subject: Subject, sample: Sample) -> list[np.ndarray]:
    try:
        return subject.model.get().call(sample.inputs)
    except CaseError:
        raise
    except Exception as error:
        raise UsageError(f"PyTorch cannot run the model {sample.label}: {describe(error)}") from error


def _files_side(runner: Runner, sample: Sample) -> list[np.ndarray]:
    try:
        return [np.array(output) for output in runner.run(list(map(to_numpy, sample.inputs)))]
    except Exception as error:
        raise FileFails(f"the file raises {sample.label}: {describe(error)}") from error


def measurable(
    subject: Subject, evaluation: Evaluation, sample: Sample, actual: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """Return the file's outputs. Where both sides have no number, as at padding, that is no fault."""
    for place, (name, own, found) in enumerate(zip(subject.names, sample.expected, actual, strict=True)):
        if own.shape != found.shape:
            if place not in evaluation.unordered:
                raise FileFails(f"output '{name}' has shape {found.shape} {sample.label}, and not {own.shape}")
        elif metrics.is_float(found) and not np.isfinite(found).all():
            lost = ~np.isfinite(found) & np.isfinite(own) & ~metrics.still_masked(own, found)
            if lost.any():
                raise FileFails(f"output '{name}' has {found[lost][0]} {sample.label}, where PyTorch has a number")
    return list(actual)
