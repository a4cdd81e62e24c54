"""Runs a file on all the inputs that are not held in memory, and makes samples of those that tell most.

The checks then judge those samples like any other, so they need know nothing of the rest.
"""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ..compare import metrics
from ..compare.strict import most_telling
from ..core.artifact import Artifact, Precision
from ..core.errors import CaseError
from ..core.sample import Sample
from ..model.flat import to_numpy
from ..model.subject import Subject
from ..targets.toolchain import Toolchain
from ..targets.wiring import Runner, connect
from ..verdict.answers import with_pytorchs_side
from ..verdict.strict import rerunner
from . import process

Answered = tuple[Sample, Sequence[np.ndarray]]  # with the file's outputs, of which there are none if it raises
_FAR_OFF = 30.0  # dB of signal to noise, under which a float file is seldom right


def screened(subject: Subject, tools: Toolchain, artifact: Artifact, runner: Runner) -> Subject:
    if not subject.further:
        return subject
    if not subject.is_answered_by(subject.model.get()):
        raise CaseError("the converter has changed the model, and building it again gives other outputs")
    answered = functools.partial(_answered, subject, tools.threads)
    by_strict_rule = functools.partial(most_telling, subject.names, subject.samples, subject.rule, rerunner(subject))
    if not tools.is_reduced:
        return with_samples(subject, by_strict_rule(answered(runner)))
    chosen = [max(answered(runner), key=_noise)[0]]
    if float_file := artifact if artifact.precision is Precision.FP32 else artifact.unquantized:
        with tools.baseline.open(float_file) as file:
            chosen += by_strict_rule(answered(connect(file, float_file)))
    return with_samples(subject, chosen)


def is_far_off(subject: Subject, runner: Runner) -> bool:
    first = subject.samples[0]
    return _noise((first, _outputs(runner, first))) > -_FAR_OFF


def with_samples(subject: Subject, added: Sequence[Sample]) -> Subject:
    ordinary = subject.ordinary
    distinct = {sample.id: sample for sample in (*ordinary, *added)}
    return replace(subject, samples=[*distinct.values(), *subject.samples[len(ordinary) :]])


def _answered(subject: Subject, threads: int, runner: Runner) -> Iterator[Answered]:
    for samples in with_pytorchs_side(subject, process.counted(subject.further), threads):
        yield from [(sample, _outputs(runner, sample)) for sample in samples]


def _outputs(runner: Runner, sample: Sample) -> list[np.ndarray]:
    """An error comes again once the input is a sample, and is reported then."""
    print(f"running the file {sample.label}", flush=True)  # a crash is reported with its last output
    with contextlib.suppress(Exception):
        runner.reset()
        return [np.array(output) for output in runner.run(list(map(to_numpy, sample.inputs)))]
    return []


def _noise(answered: Answered) -> float:
    sample, actual = answered
    wanted, given = ([(one.shape, metrics.kind(one)) for one in side] for side in (sample.expected, actual))
    if wanted != given:
        return math.inf
    pairs = zip(sample.expected, actual, strict=True)
    return -min(metrics.snr([expected], [found]) for expected, found in pairs)
