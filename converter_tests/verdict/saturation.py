"""What a file loses on the processors whose int8 products saturate. The other checks have seen exact products."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ..compare import metrics
from ..core.finding import Finding, FindingKind, Severity
from ..core.sample import Sample
from ..model.evaluation import Evaluation
from ..model.flat import to_numpy
from ..targets.wiring import Runner
from .answers import paired
from .differences import OUTPUT_COUNT
from .evidence import Evidence, Observations
from .measuring import measure_tasks
from .task_loss import is_acceptable

_TASK_INPUTS = 100
_INPUTS = 8
_NOTICEABLE = 1.0  # dB
_WHERE = "on x86 processors without VNNI"
_ADVICE = "quantize with unsigned weights or with reduce_range"

MAY_SATURATE = FindingKind(
    "may-saturate",
    Severity.NOTE,
    f"its signed weights may saturate {_WHERE}, which {{why}}; to be safe, {_ADVICE}",
)
PRODUCTS_SATURATE = FindingKind(
    "products-saturate",
    Severity.NOTE,
    f"{_WHERE}, its int8 products saturate and {{subject}} falls from {{sound:.1f}} to {{saturated:.1f}} dB; {_ADVICE}",
)
SATURATION_COSTS = FindingKind(
    "saturation-costs",
    Severity.BLIND,
    f"output '{{subject}}' is good enough only with exact int8 products. They saturate {_WHERE}, such as this one, and "
    f"its {{metric}} is then {{saturated:.4g}}, a loss of {{loss:.1%}}; {_ADVICE}",
)


def check_saturation(evidence: Evidence) -> Observations:
    """Only such a processor can measure the loss, by running the file as an app would."""
    runner = evidence.runner
    subject = evidence.subject
    if runner.saturating is None or evidence.has(OUTPUT_COUNT):
        return
    if not runner.saturating.here:
        yield MAY_SATURATE(why="this one cannot measure")
        return
    samples = subject.ordinary[:_INPUTS]
    unchanged = _as_in_an_app(runner)
    ran = [unchanged.run(subject.arrays(place)) for place in range(len(samples))]
    losses = []
    for index in range(len(subject.names)):
        expected = [sample.expected[index] for sample in samples]
        before = [outputs[index] for outputs in evidence.file.ran[: len(samples)]]
        after = [outputs[index] for outputs in ran]
        shapes = [[array.shape for array in side] for side in (expected, before, after)]
        if metrics.is_float(expected[0]) and shapes[0] == shapes[1] == shapes[2]:
            losses.append((metrics.snr(expected, before), metrics.snr(expected, after), subject.names[index]))
    if not losses:
        yield MAY_SATURATE(why="none of its outputs can measure")
        return
    sound, saturated, name = max(losses, key=lambda loss: loss[0] - loss[1])
    if sound - saturated >= _NOTICEABLE:
        yield PRODUCTS_SATURATE(name, sound=sound, saturated=saturated)
        if subject.evaluation and subject.evaluation.decides and not evidence.has_fault:
            yield from _task_losses(evidence, subject.evaluation, unchanged)


def _as_in_an_app(runner: Runner) -> Runner:
    def run(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        assert runner.saturating is not None
        return runner.read(runner.saturating.run(runner.as_held(arrays)))

    return replace(runner, run=run)


def _task_losses(evidence: Evidence, evaluation: Evaluation, unchanged: Runner) -> Iterator[Finding]:
    subject = evidence.subject

    def answered() -> Iterator[tuple[int, Sample, Sequence[np.ndarray]]]:
        return itertools.islice(paired(evidence, evaluation), _TASK_INPUTS)

    exact = measure_tasks(subject, evaluation, answered())
    as_in_an_app = ((number, one, unchanged.run(list(map(to_numpy, one.inputs)))) for number, one, _ in answered())
    saturated = measure_tasks(subject, evaluation, as_in_an_app)
    criteria = evidence.case.criteria
    limit = criteria.allowed_loss
    for sound, harmed in zip(exact, saturated, strict=True):
        before = sound.metric.measures()[0]
        after = harmed.metric.measures()[0]
        if sound.decides(criteria) and is_acceptable(before.loss, limit) and not is_acceptable(after.loss, limit):
            yield SATURATION_COSTS(
                sound.task.name, metric=after.metric, saturated=after.converted, loss=after.loss.value
            )
