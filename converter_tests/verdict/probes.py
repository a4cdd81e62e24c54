"""A quantized file from elsewhere has no float file to take the probes, so it gets those that it can take itself.

A probe is too unusual to be held to the budget. It fails if it gives a wrong shape or a NaN, or if the file misses
much of what the probe changes in PyTorch, and errs far more than ordinary inputs or rounded weights would explain.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from ..compare import metrics, rows
from ..compare.output import Defect, compare_output
from ..compare.tolerance import Rule
from ..core.artifact import Precision
from ..core.finding import Finding, FindingKind, Severity
from ..core.sample import Outputs, Sample
from ..model.rounding.reruns import with_undefined_rows_as_nan
from ..model.subject import Subject
from ..model.weighted_layers import jittered
from .budget import NOT_FINITE, not_finite
from .differences import Judgement, finding_of
from .evidence import Evidence, Figures, FileRun, Observations
from .padding import Compared, Padding
from .strict import NAN_SPREADS, ON_A_PROBE, with_context, with_error

_NOISIER = 30  # times the power of the noise on the worst ordinary input
_JITTERS = (0.01, 0.03, 0.1)  # of each weight: from the rounding of 8 bits to that of 4
_MISSED = 0.25  # of the power of the probe's effect: half of its amplitude

PROBE_MISSED = FindingKind(
    "probe-missed",
    Severity.FAULT,
    "output '{subject}' errs by {error:.3g}, where the probe moves PyTorch's by {effect:.3g}, and the file errs by at "
    "most {usual:.3g} on your inputs",
)
UNCALIBRATED = FindingKind(
    "not-calibrated-for-it",
    Severity.CAUSE,
    "either the file computes something else there, or its calibration data had no such input",
)
PROBES_LOOSELY = FindingKind(
    "probes-loosely", Severity.UNCHECKED, "small faults on the probes{others}, since the file is quantized"
)


def check_probes(evidence: Evidence) -> Observations:
    wants_probes = evidence.case.recipe.probes and evidence.strict is None
    if not evidence.judges_quantized or not wants_probes or evidence.has_fault:
        return
    judgement = with_error(evidence.subject, evidence.file, _judge(evidence.subject, evidence.file, evidence.padding))
    yield Figures(probes=judgement.probes)
    yield from with_context(evidence, judgement)
    has_ranges = evidence.file.tools.has_ranges
    yield PROBES_LOOSELY(others=", and probes outside the ranges of your inputs" if has_ranges else "")


def _judge(subject: Subject, file: FileRun, padding: Padding) -> Judgement:
    usual = padding.left_out(subject.ordinary, file.ran)
    usual_errors = [_errors(subject, *pair) for pair in zip(usual.expected, usual.actual, strict=True)]
    worst = np.max(usual_errors, axis=0)
    compared = []
    spread = []
    for place, (sample, outputs) in enumerate(zip(subject.samples, file.outputs, strict=True)):
        if not sample.is_probe or outputs is None:
            continue
        compared.append(sample.label)
        judges_values = sample.in_range or not file.tools.has_ranges
        faults = list(_faults(subject, sample, padding.left_out([sample], [outputs]), worst, judges_values))
        if any(one.code == NOT_FINITE.code for one in faults) and _is_undefined(subject, place, outputs):
            spread.append(sample.label)
        elif faults:
            faults += [UNCALIBRATED()] if file.artifact.precision is Precision.INT8 else []
            return Judgement([ON_A_PROBE(input=sample.label), *faults], failing=place, probes=tuple(compared))
    return Judgement([NAN_SPREADS(inputs=spread)] if spread else [], probes=tuple(compared))


def _is_undefined(subject: Subject, place: int, outputs: Outputs) -> bool:
    """Whether each of the file's NaNs may come from a row of attention with nothing to attend to."""
    calls = [sample.inputs for sample in subject.samples[0 if subject.state else place : place + 1]]
    reached = with_undefined_rows_as_nan(subject.model.get(), calls)
    floats = (pair for pair in zip(reached, outputs, strict=True) if metrics.is_float(pair[0]))
    return all(
        undefined.shape == actual.shape and (np.isfinite(actual) | ~np.isfinite(undefined)).all()
        for undefined, actual in floats
    )


def _faults(
    subject: Subject, probe: Sample, unpadded: Compared, worst: Sequence[float], judges_values: bool
) -> Iterator[Finding]:
    errors = _errors(subject, unpadded.expected[0], unpadded.actual[0])
    for index, name in enumerate(subject.names):
        expected, actual = unpadded.expected[0][index], unpadded.actual[0][index]
        difference = compare_output(name, expected, actual, Rule())
        others = [sample.expected[index] for sample in subject.ordinary]
        # A shape that follows the values, as a detector's does, may change with the noise.
        is_steady = not subject.rule.unordered and len({other.shape for other in others}) == 1
        if difference.defect in (Defect.SHAPE, Defect.DTYPE) and is_steady:
            yield from filter(None, [finding_of(difference)])
        elif not (judges_values and expected.shape == actual.shape and metrics.is_float(expected)):
            continue
        elif math.isinf(errors[index]):
            error = np.where(np.isfinite(expected), metrics.errors_past_masks(expected, actual), 0)
            yield from filter(None, [not_finite(name, [expected], [actual], [probe.label], [error])])
        else:
            effect = _effect(expected, others)
            is_far = effect and errors[index] > max(_NOISIER * worst[index], _MISSED * effect)
            if is_far and errors[index] > _NOISIER * worst[index] * _amplification(subject, probe, index):
                usual = math.sqrt(worst[index])
                yield PROBE_MISSED(name, error=math.sqrt(errors[index]), effect=math.sqrt(effect), usual=usual)


def _errors(subject: Subject, expected: Outputs, actual: Outputs) -> list[float]:
    """Return each output's mean squared error. It is infinite where that says nothing, as for labels."""
    aligned = rows.align(subject.names, expected, actual, subject.rule)
    return [_mean_square(wanted, found) for wanted, found in zip(expected, aligned, strict=True)]


def _mean_square(expected: np.ndarray, other: np.ndarray) -> float:
    if expected.shape != other.shape or not metrics.is_float(expected):
        return math.inf
    usable = np.isfinite(expected)
    return metrics.power([metrics.errors_past_masks(expected, other)[usable]]) / max(int(usable.sum()), 1)


def _effect(expected: np.ndarray, others: Sequence[np.ndarray]) -> float:
    """Return the mean square of what a probe changes: how far its output is from the nearest ordinary one."""
    if any(other.shape == expected.shape for other in others):
        return min(_mean_square(expected, other) for other in others)
    varying = metrics.centred([metrics.unmasked(other) for other in others])
    return metrics.power(varying) / max(sum(other.size for other in others), 1)


def _amplification(subject: Subject, probe: Sample, index: int) -> float:
    """Return how much more power noise in PyTorch's own weights has on the probe than on ordinary inputs."""
    model = subject.model.get()
    calls = [sample.inputs for sample in (*subject.ordinary, probe)]
    before = model.evaluate_each(calls)
    ratios = [1.0]
    for jitter in _JITTERS:
        with jittered(model, jitter):
            after = model.evaluate_each(calls)
        *usual, own = (_mean_square(old[index], new[index]) for old, new in zip(before, after, strict=True))
        if math.isfinite(own) and max(usual):
            ratios.append(own / max(usual))
    return max(ratios)
