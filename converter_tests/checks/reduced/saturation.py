"""Tells the user what a file would lose on the processors whose int8 products saturate. The status leaves that out."""

from collections.abc import Iterator

import numpy as np

from ...compare import metrics
from ...core.finding import Finding, FindingKind, Severity
from ...targets.wiring import from_file
from ..differences import OUTPUT_COUNT
from ..evidence import Evidence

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


def applies(evidence: Evidence) -> bool:
    return evidence.runner.saturating is not None and not evidence.has(OUTPUT_COUNT)


def run(evidence: Evidence) -> Iterator[Finding]:
    """Only such a processor can measure the loss, by running the file as an app would."""
    runner = evidence.runner
    subject = evidence.subject
    assert runner.saturating is not None
    if not runner.saturating.here:
        yield MAY_SATURATE(why="this one cannot measure")
        return
    samples = subject.ordinary[:_INPUTS]
    unchanged = [runner.saturating.run(runner.as_held(subject.arrays(place))) for place in range(len(samples))]
    losses = []
    for index, tensor in enumerate(runner.outputs):
        expected = [sample.expected[index] for sample in samples]
        before = [outputs[index] for outputs in evidence.file.ran[: len(samples)]]
        after = [from_file(np.asarray(outputs[tensor.name]), tensor.layout) for outputs in unchanged]
        shapes = [[array.shape for array in side] for side in (expected, before, after)]
        if metrics.is_float(expected[0]) and shapes[0] == shapes[1] == shapes[2]:
            losses.append((metrics.snr(expected, before), metrics.snr(expected, after), subject.names[index]))
    if not losses:
        yield MAY_SATURATE(why="none of its outputs can measure")
        return
    sound, saturated, name = max(losses, key=lambda loss: loss[0] - loss[1])
    if sound - saturated >= _NOTICEABLE:
        yield PRODUCTS_SATURATE(name, sound=sound, saturated=saturated)
