"""The checks of a file that computes in float16, or that only stores it."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from ..compare import float16, metrics, rows
from ..compare.float16 import RangeFault
from ..core.artifact import Arithmetic, Precision
from ..core.finding import Finding, FindingKind, Severity
from ..core.recording import Operation, intercept
from .budget import judge_by_budget
from .differences import OUTPUT_COUNT
from .evidence import Evidence, Observations

# For a file that was run in float16: no layer overflows or underflows, and float16 was really used.
#
# An overflow that ruins one layer of many can leave the outputs within their budget, so it is a fault by itself.

_INPUTS = 64  # on which the file's tensors are looked at
_HEADROOM = 4  # times

_OVERFLOWS = "float16 overflows in {subject}: "
_LIMIT = f", and float16 ends at {float16.LARGEST:.0f}. "
_ADVICE = "Scale its input down, or run that part in float32 [{input}]"
_BY_LOSS = {
    RangeFault.CONSTANT: FindingKind(
        "overflow-of-constant",
        Severity.FAULT,
        _OVERFLOWS + "it has a constant of {value:.3g}" + _LIMIT + "For a mask, -1e4 will do [{input}]",
    ),
    RangeFault.RESULT: FindingKind(
        "overflow", Severity.FAULT, _OVERFLOWS + "it reaches {value:.3g}" + _LIMIT + _ADVICE
    ),
    RangeFault.SUM: FindingKind(
        "overflow-of-sum", Severity.FAULT, _OVERFLOWS + "the sum inside it reaches {value:.3g}" + _LIMIT + _ADVICE
    ),
    RangeFault.INSIDE: FindingKind(
        "overflow-inside",
        Severity.FAULT,
        _OVERFLOWS + "its result reaches {value:.3g}, a value inside it is larger" + _LIMIT + _ADVICE,
    ),
    RangeFault.UNDERFLOW: FindingKind(
        "underflow",
        Severity.FAULT,
        "float16 underflows in {subject}: it falls to {value:.3g}, and float16 loses what is under "
        + f"{float16.SMALLEST:.2g}. "
        + "Scale its input up, or use a larger epsilon [{input}]",
    ),
}
RIGHT_IN_FLOAT32 = FindingKind(
    "right-in-float32", Severity.CAUSE, "the same file is right in float32, in which a CPU computes it by default"
)
FIRST_WRONG_LAYER = FindingKind(
    "first-wrong-layer", Severity.CAUSE, "no layer overflows or underflows; the first to go wrong is {subject}"
)
NO_WRONG_LAYER = FindingKind(
    "no-wrong-layer", Severity.CAUSE, "no layer overflows or underflows; none goes wrong when they are run apart"
)
NEAR_OVERFLOW = FindingKind(
    "near-overflow", Severity.NOTE, "{subject} reaches {value:.3g}, so {risk} may overflow float16 there"
)
LATER_INPUTS = FindingKind(
    "overflows-unwatched", Severity.UNCHECKED, "overflows inside the file, on all but the first {count} inputs"
)
PROBES_IN_FLOAT32 = FindingKind(
    "probes-in-float32", Severity.UNCHECKED, "probes in float16, which loud ones would overflow; they ran in float32"
)
PARTLY_FLOAT32 = FindingKind(
    "partly-float32", Severity.UNCHECKED, "float16 in the operators that XNNPACK left in float32: {operators:100}"
)
NO_FLOAT16 = FindingKind(
    "no-float16",
    Severity.BLIND,
    "this shows nothing about float16: no operator of the file is known to have computed in it",
)


def check_float16_range(evidence: Evidence) -> Observations:
    # A fault that lies in the file itself, and not with an output's budget, would show in float32 too.
    of_outputs = {*evidence.subject.names, *(task.output for task in evidence.figures.tasks)}
    faults = [finding for finding in evidence.findings if finding.severity is Severity.FAULT]
    is_sound = all(fault.subject in of_outputs for fault in faults)
    if not evidence.judges_reduced or evidence.file.tools.arithmetic is Arithmetic.FLOAT32 or not is_sound:
        return
    subject = evidence.subject
    at_risk, largest = _survey(evidence)
    loss = _first_loss(evidence, at_risk)
    if loss:
        yield evidence.figures.with_quantization(out_of_range=True)
        yield loss
        yield from _in_float32(evidence)
        return
    if largest.value * _HEADROOM > float16.LARGEST:
        risk = "another device" if largest.value > float16.LARGEST else "a louder input"
        yield NEAR_OVERFLOW(largest.layer, value=largest.value, risk=risk)
    if len(subject.ordinary) > _INPUTS:
        yield LATER_INPUTS(count=_INPUTS)
    if evidence.has_fault:
        worst = [next((output.sample for output in evidence.figures.outputs if output.problem), 0)]
        wrong = float16.wrong_layers(*evidence.traces(worst), *evidence.traces(worst, narrow=True))
        yield from _in_float32(evidence)
        yield FIRST_WRONG_LAYER(str(wrong[0])) if wrong else NO_WRONG_LAYER()
        return
    if evidence.file.tools.arithmetic is Arithmetic.FLOAT16 and not evidence.runner.gpu:
        yield from _use_of_float16(evidence)
    if evidence.strict is not None and len(subject.ordinary) < len(subject.samples):
        yield PROBES_IN_FLOAT32()


def _in_float32(evidence: Evidence) -> Observations:
    """Say that the file is right in float32, if it was seen to be."""
    if evidence.on_cpu is None or not any(one.problem for one in judge_by_budget(evidence, evidence.on_cpu).outputs):
        yield RIGHT_IN_FLOAT32()


def _survey(evidence: Evidence) -> tuple[list[int], float16.Peak]:
    """Return the samples on which float16 could lose anything, and the largest value on any."""
    largest = float16.Peak()
    at_risk = []
    for place, wide in enumerate(evidence.traces(range(min(len(evidence.subject.ordinary), _INPUTS)))):
        largest = max(largest, float16.largest_value(wide))
        if float16.is_at_risk(wide):
            at_risk.append(place)
    if at_risk and evidence.subject.state:  # each call depends on those before it
        at_risk = list(range(at_risk[-1] + 1))
    return at_risk, largest


def _first_loss(evidence: Evidence, at_risk: Sequence[int]) -> Finding | None:
    traces = zip(at_risk, evidence.traces(at_risk), evidence.traces(at_risk, narrow=True), strict=True)
    for place, wide, narrow in traces:
        wrong = float16.wrong_layers(wide, narrow)
        ends = [end for end in float16.last_of(wrong) if not float16.is_absorbed(wide, end)]
        if not float16.first_loss(wide, narrow, float16.leading_to(ends, wrong)):
            continue
        # Showing every tensor keeps a runtime from fusing operators, and a fused one may avoid the overflow.
        calls = range(place + 1) if evidence.subject.state else [place]
        *_, fused = evidence.traces(calls, narrow=True, only=[key for end in ends for key in end.outputs])
        real = float16.leading_to([end for end in ends if float16.is_wrong(wide, fused, end)], wrong)
        found = float16.first_loss(wide, narrow, real)
        if found:
            words = evidence.subject.samples[place].label
            return _BY_LOSS[found.loss](str(found.operator), value=found.value, input=words)
    return None


def _use_of_float16(evidence: Evidence) -> Observations:
    """XNNPACK says nothing about the operators that it leaves to kernels in float32, but their values do."""
    last = [len(evidence.subject.ordinary) - 1]  # the first may be a placeholder
    rounded, others = float16.by_arithmetic(*evidence.traces(last), *evidence.traces(last, narrow=True))
    if others:
        yield PARTLY_FLOAT32(operators=[f"{kind} x{count}" for kind, count in others.most_common()])
    if not rounded:
        yield evidence.figures.with_quantization(arithmetic=Arithmetic.FLOAT32.value)
        yield NO_FLOAT16()


# A little float16 does not excuse the noise of a whole budget.
#
# A file that computes in float32, wholly or partly, must not be much noisier than the model wholly in float16.

_NOISE_INPUTS = 8
_MARGIN = 4.0  # times. A file's operators are not PyTorch's, so it rounds other values
_SHARE = 0.9  # of the errors, so that a few values which flip at a threshold do not count
_HALF_STEP = 2.0**-11  # of float16, relative to the value

NOISIER_THAN_FLOAT16 = FindingKind(
    "noisier-than-float16",
    Severity.FAULT,
    "output '{subject}' errs {times:.0f} times as much as the model with every value rounded to float16, "
    "so the file's float16 does not explain it",
)


def _needs_float16_noise(evidence: Evidence) -> bool:
    artifact = evidence.file.artifact
    if not evidence.judges_quantized or artifact.precision is not Precision.FP16 or artifact.unquantized:
        return False
    computes_in_float32 = bool(evidence.graph.float_ops() or evidence.graph.roundings())
    return computes_in_float32 and not evidence.has(OUTPUT_COUNT)


def check_float16_noise(evidence: Evidence) -> Observations:
    """A file that is only partly in float16 errs little more than PyTorch does with every value rounded to it."""
    if not _needs_float16_noise(evidence):
        return
    subject = evidence.subject
    samples = subject.ordinary[:_NOISE_INPUTS]
    narrow = subject.model.get().evaluate_each([sample.inputs for sample in samples], lambda: intercept(_in_float16))
    unpadded = evidence.padding.left_out(samples, (evidence.on_cpu or evidence.file).ran)
    compared = defaultdict(list)
    for expected, of_file, of_float16 in zip(unpadded.expected, unpadded.actual, narrow, strict=True):
        of_file = rows.align(subject.names, expected, of_file, subject.rule)
        of_float16 = rows.align(subject.names, expected, of_float16, subject.rule)
        for name, *arrays in zip(subject.names, expected, of_file, of_float16, strict=False):
            is_comparable = metrics.kind(arrays[0]) == "float" and len({array.shape for array in arrays}) == 1
            if is_comparable and not evidence.case.criteria.has_own_budget(name):
                compared[name].append(np.stack([metrics.wide(array).ravel() for array in arrays]))
    for name, pieces in compared.items():
        times = _excess(*np.concatenate(pieces, axis=1))
        if times > _MARGIN:
            yield NOISIER_THAN_FLOAT16(name, times=times)


def _rounded(tensor: torch.Tensor) -> torch.Tensor:
    """Whole numbers are kept, since they may be indices, and so are values that float16 cannot hold."""
    if tensor.dtype != torch.float32:
        return tensor
    rounded = tensor.half().float()
    return torch.where(rounded.isinf() | (tensor == tensor.round()), tensor, rounded)


def _in_float16(operation: Operation) -> Any:
    """Round all that an operator reads to float16: inputs, weights and earlier results."""
    if operation.func.is_view or operation.is_in_place:
        return operation.run()
    return operation.run(tree_map_only(torch.Tensor, _rounded, operation.args))


def _excess(expected: np.ndarray, actual: np.ndarray, narrow: np.ndarray) -> float:
    """Return how many times larger the errors of `actual` are than those of `narrow`, leaving out masks and zeros."""
    usable = metrics.countable(np.abs(expected)) & np.isfinite(actual) & np.isfinite(narrow) & (expected != 0)
    if not usable.any():
        return 0.0
    errors = np.abs(actual[usable] - expected[usable])
    explained = np.maximum(np.abs(narrow[usable] - expected[usable]), _HALF_STEP * np.abs(expected[usable]))
    return float(np.quantile(errors, _SHARE) / np.quantile(explained, _SHARE))
