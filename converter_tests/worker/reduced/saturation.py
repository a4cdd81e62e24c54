"""Tells the user what a file would lose on the processors whose int8 products saturate. The verdict leaves that out."""

import numpy as np

from ...compare import metrics
from ...targets.wiring import Runner, from_file
from ..comparison import FileOutputs
from ..subject import Subject

_INPUTS = 8
_NOTICEABLE = 1.0  # dB
_WHERE = "on x86 processors without VNNI"
_ADVICE = "quantize with unsigned weights or with reduce_range"


def describe_saturation(runner: Runner, subject: Subject, exact: FileOutputs) -> list[str]:
    """Return a note, or none. Only such a processor can measure the loss, by running the file as an app would."""
    if runner.saturating is None:
        return []
    if not runner.saturating.here:
        return [f"its signed weights may saturate {_WHERE}, which this one cannot measure; to be safe, {_ADVICE}"]
    if len(runner.outputs) != len(subject.names):
        return []  # the verdict is about that
    count = min(subject.ordinary, _INPUTS)
    unchanged = [runner.saturating.run(runner.as_held(subject.arrays(sample))) for sample in range(count)]
    losses = []
    for index, tensor in enumerate(runner.outputs):
        expected = [outputs[index] for outputs in subject.expected[:count]]
        before = [outputs[index] for outputs in exact.ran[:count]]
        after = [from_file(np.asarray(outputs[tensor.name]), tensor.layout) for outputs in unchanged]
        shapes = [[array.shape for array in side] for side in (expected, before, after)]
        if metrics.is_float(expected[0]) and shapes[0] == shapes[1] == shapes[2]:
            losses.append((metrics.snr(expected, before), metrics.snr(expected, after), subject.names[index]))
    if not losses:
        return [f"its signed weights may saturate {_WHERE}, and it has no output to measure that by"]
    sound, saturated, name = max(losses, key=lambda loss: loss[0] - loss[1])
    if sound - saturated < _NOTICEABLE:
        return []
    return [f"{_WHERE}, its int8 products saturate and {name} falls from {sound:.1f} to {saturated:.1f} dB; {_ADVICE}"]
