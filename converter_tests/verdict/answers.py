"""Runs both sides on all the user's inputs, a few at a time, so that memory does not grow with their number."""

import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from ..compare import metrics
from ..core.errors import CaseError, Reworded, UsageError, describe
from ..core.sample import Sample, SampleKind
from ..model.evaluation import Evaluation
from ..model.flat import to_numpy
from ..model.subject import Subject
from ..sources.built import Call
from ..targets.wiring import Runner
from ..tasks.metric import Answer
from .evidence import Evidence

# Inputs that are read, then given to PyTorch, then to the file. Each side's threads spin for a while after a call,
# so taking turns on every input would slow both.
_BLOCK = 16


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
    held = (
        (one, evidence.subject.samples[one], evidence.file.ran[one])
        for one in evaluation.numbers
        if one < evaluation.held
    )
    for done, triple in enumerate(itertools.chain(held, _further(evidence, evaluation)), 1):
        yield triple
        evidence.on_progress(done, evaluation.inputs)


def _further(evidence: Evidence, evaluation: Evaluation) -> Iterator[tuple[int, Sample, Sequence[np.ndarray]]]:
    numbers = [number for number in evaluation.numbers if number >= evaluation.held]
    if not numbers:
        return
    subject = evidence.subject
    runner = evidence.runner
    model = subject.model.get()
    runner.reset()
    earlier = subject.samples[: evaluation.held] if subject.state else []
    for place in range(len(earlier)):
        runner.run(subject.arrays(place))
    with model.called(after=[sample.inputs for sample in earlier]):
        for start in range(0, len(numbers), _BLOCK):
            block = numbers[start : start + _BLOCK]
            further = [evaluation.further[number - evaluation.held] for number in block]
            with ThreadPoolExecutor(evidence.file.tools.threads) as readers:
                calls = list(readers.map(lambda one: one.load(), further))
            samples = [with_pytorchs_side(subject, one.label, call) for one, call in zip(further, calls, strict=True)]
            yield from zip(block, samples, [_files_side(runner, sample) for sample in samples], strict=True)


def with_pytorchs_side(subject: Subject, words: str, call: Call) -> Sample:
    model = subject.model.get()
    sample = Sample("further", SampleKind.GIVEN, words, model.flatten(call))
    subject.require_fitting(sample)
    try:
        return replace(sample, expected=model.call(sample.inputs))
    except CaseError:
        raise
    except Exception as error:
        raise UsageError(f"PyTorch cannot run the model {words}: {describe(error)}") from error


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
