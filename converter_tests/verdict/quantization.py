"""What a quantized file costs and saves, and whether its layers and its ranges are sound."""

import math
from collections import defaultdict
from dataclasses import replace

import numpy as np

from ..compare import layers
from ..compare.budget import MIN_LAYER_SNR
from ..core.artifact import Arithmetic, Precision
from ..core.finding import FindingKind, Severity
from ..core.result import Quantization, Status
from ..core.status import verdict
from ..core.trace import Grid, Operator
from ..inputs.training_statistics import UNLIKE_TRAINING
from .budget import MISSES_ON_CPU
from .evidence import Evidence, Figures, Observations

SATURATES = FindingKind(
    "saturates", Severity.NOTE, "{subject} saturates on {count} of {total} inputs, which clips its extreme values"
)
LEFT_IN_FLOAT = FindingKind("left-in-float", Severity.NOTE, "left in float: {operators:100}")
NOT_INTEGER_ONLY = FindingKind(
    "not-integer-only", Severity.NOTE, "keep_float leaves layers in float, which an integer-only accelerator cannot run"
)
NO_FLOAT_FILE = FindingKind(
    "no-float-file",
    Severity.UNCHECKED,
    "biases, activation functions and other operators, beyond what the output's noise shows: verify the float file too",
)


def measure_cost(evidence: Evidence) -> Observations:
    """What reduced precision costs and saves: size, latency, saturated tensors, and operators that stayed in float."""
    if not evidence.file.tools.is_reduced:
        return
    file = evidence.file
    strict = evidence.strict
    gpu = evidence.runner.gpu
    is_quantized = file.artifact.precision is not Precision.FP32
    arithmetic = Arithmetic.FLOAT32 if gpu and not gpu.on_gpu else file.tools.arithmetic
    figures = Quantization(
        evidence.graph.label,
        size=file.tools.size_of(file.artifact),
        latency_ms=file.latency_ms,
        float_outputs=evidence.figures.outputs,
        float_failed=strict is not None and evidence.has_fault,
        float_ops=evidence.graph.float_ops() if is_quantized else (),
        calibration=evidence.subject.calibration_order,
        saturated=_saturated(evidence),
        arithmetic=arithmetic.value,
    )
    if strict is not None and is_quantized:
        figures = replace(figures, float_size=strict.tools.size_of(strict.artifact), float_latency_ms=strict.latency_ms)
    yield Figures(quantization=figures)
    if figures.float_failed:
        return
    for name, count in figures.saturated.items():
        yield SATURATES(name, count=count, total=len(evidence.subject.ordinary))
    if figures.float_ops:
        yield LEFT_IN_FLOAT(operators=list(figures.float_ops))
    if file.tools.options.get("keep_float") and file.artifact.precision is Precision.INT8:
        yield NOT_INTEGER_ONLY()
    if strict is None and not file.tools.flow.runtime.shows_layers:
        yield NO_FLOAT_FILE()


def _saturated(evidence: Evidence) -> dict[str, int]:
    """Return on how many inputs a value lies outside what its tensor can represent, by more than a step of int8."""
    counts = {}
    for side in ("input", "output"):
        values = evidence.at_ends(f"{side}s")
        for name, grid in evidence.graph.ranges(f"{side}s").items():
            step = (grid.high - grid.low) / 255
            arrays = [call[name] for call in values if name in call and call[name].dtype.kind == "f"]
            count = sum(bool(((array < grid.low - step) | (array > grid.high + step)).any()) for array in arrays)
            if count:
                counts[f"{side} {name}"] = count
    return counts


# No mask or outlier takes the whole range of an int8 layer, which would round all its other values to one.

_FLATTENED_INPUTS = 6


def _words(subject: str, step: float, extreme: float) -> str:
    why = "an infinity takes its range"
    if math.isfinite(step):
        why = f"its values vary by less than their scale of {step:.3g}, which they share with one of {extreme:.3g}"
    return (
        f"layer {subject} is flattened: {why}. "
        "If that is a mask, use a small one such as -20, or leave this layer in float"
    )


FLATTENED = FindingKind("layer-flattened", Severity.FAULT, _words)


def check_flattened_layers(evidence: Evidence) -> Observations:
    """A layer counts if it is flattened on half of some inputs, since one may be quiet or mostly padding."""
    is_int8 = evidence.file.artifact.precision is Precision.INT8
    if not evidence.judges_quantized or not is_int8 or not evidence.file.tools.flow.runtime.shows_layers:
        return
    count = min(len(evidence.subject.ordinary), _FLATTENED_INPUTS)
    grids: dict[Operator, list[Grid]] = defaultdict(list)
    for place, trace in enumerate(evidence.traces(range(count))):
        for layer, grid in layers.flattened_layers(trace).items():
            grids[layer].append(grid)
        if not grids and 2 * place >= count:
            break
    for layer, (grid, *others) in grids.items():
        if 2 * (1 + len(others)) >= count:
            yield FLATTENED(str(layer), step=grid.step, extreme=max(grid.low, grid.high, key=abs))


_LAYER_INPUTS = 2
_KEPT = 20  # of the noisiest layers, in the result
_NAMED = 3

LAYER_ARITHMETIC = FindingKind(
    "layer-arithmetic",
    Severity.FAULT,
    "layer {subject} ({op}) computes with an SNR of {snr} dB, under the {budget:g} dB of --min-layer-snr",
)
NOISIEST_LAYERS = FindingKind("noisiest-layers", Severity.CAUSE, "the noisiest layers: {layers}")


def check_layer_noise(evidence: Evidence) -> Observations:
    """Each quantized layer computes what the float file's does from the same input."""
    if not evidence.judges_quantized or evidence.file.artifact.unquantized is None:
        return
    tools = evidence.file.tools
    artifact = evidence.file.artifact
    budget = evidence.case.criteria.min_layer_snr
    if budget is None and not tools.options.get("recipe"):  # a recipe may choose 4 bits for a layer
        budget = MIN_LAYER_SNR[artifact.precision]
    request = evidence.watch(range(min(len(evidence.subject.ordinary), _LAYER_INPUTS)))
    artifact = replace(artifact, unquantized=artifact.tuned or artifact.unquantized)  # a bias may be corrected
    measured = layers.layer_noise(tools.tracer.layer_pairs(evidence.graph, artifact, tools.options, request))
    worst = sorted(measured, key=lambda layer: layer.arithmetic_snr_db)[:_NAMED]
    kept = tuple(dict.fromkeys([*measured[:_KEPT], *worst]))
    yield evidence.figures.with_quantization(layers=kept, min_layer_snr_db=budget)
    for layer in worst:
        if budget is not None and layer.arithmetic_snr_db < budget:
            yield LAYER_ARITHMETIC(layer.name, op=layer.op, snr=layer.arithmetic_snr_db, budget=budget)
    misses_budget = any(output.problem for output in evidence.figures.outputs)
    is_the_files = evidence.on_cpu is None or evidence.has(MISSES_ON_CPU)  # rather than the arithmetic's
    if measured and misses_budget and is_the_files:
        yield NOISIEST_LAYERS(layers=[f"{one.name} ({one.op}, {one.snr_db} dB)" for one in measured[:_NAMED]])


# A bias is stored in steps of its input's scale times its weights', so a channel with tiny weights may not hold it.

_INT32_END = 2**31 - 2**7  # the largest float32 that an int32 holds

BIAS_OVERFLOW = FindingKind(
    "bias-overflow",
    Severity.CAUSE,
    "the quantizer has overflowed the bias of layer {subject}, in channel {channels:3}: the weights there are nearly "
    "zero, so the bias does not fit in 32 bits and its value is lost. `convert` makes a file without that fault",
)


def explain_biases(evidence: Evidence) -> Observations:
    """Where an int8 file fails, whether a bias that matters lies at the end of its integers."""
    artifact = evidence.file.artifact
    if not (evidence.judges_quantized and artifact.precision is Precision.INT8 and evidence.has_fault):
        return
    graph = evidence.graph
    for operator in graph.all_operators:
        bias = graph.tensors[operator.inputs[-1]] if operator.inputs and operator.outputs else None
        stored = bias.load() if bias and bias.is_quantized and bias.dtype in ("int32", "int64") else None
        if stored is None:
            continue
        size = np.abs(stored.astype(np.int64))
        is_lost = (size >= _INT32_END) & (size <= 2**31)
        result = graph.tensors[operator.outputs[0]]
        if is_lost.any() and result.grid and (true := _float_bias(evidence, result.name)) is not None:
            is_lost &= np.abs(true) > result.grid.step
        if is_lost.any():
            yield BIAS_OVERFLOW(operator.module, channels=np.flatnonzero(is_lost).tolist())


def _float_bias(evidence: Evidence, result: str) -> np.ndarray | None:
    """Return the bias of the float file's layer whose result has that name, if there is such a file."""
    float_file = evidence.file.artifact.unquantized
    if float_file is None:
        return None
    floats = evidence.file.tools.inspector.read_graph(float_file.path, "")
    twins = (one for one in floats.all_operators if one.outputs and floats.tensors[one.outputs[0]].name == result)
    return next((floats.tensors[twin.inputs[-1]].load() for twin in twins), None)


# A calibrated file holds only values like those that it was calibrated on, so pictures must be prepared rightly.

WRONGLY_PREPARED = FindingKind(
    "wrongly-prepared",
    Severity.BLIND,
    "the images of {subject} do not fit the model's batch norm, so nothing shows that the file's ranges hold for "
    "real ones. {advice}. If they are prepared as in training, accept them with --max-input-shift {enough:.3g}",
)


def check_preparation(evidence: Evidence) -> Observations:
    if evidence.file.artifact.precision is not Precision.INT8:
        return
    unlike = [finding for finding in evidence.subject.findings if finding.code == UNLIKE_TRAINING.code]
    if unlike:
        flags = unlike[-1].data["flags"]
        yield WRONGLY_PREPARED(
            " and ".join(finding.subject for finding in unlike),
            flags=flags,
            advice=f"Give {flags}" if flags else "Check how they were prepared",
            enough=1.1 * max(finding.data["shift"] for finding in unlike),
        )


# An observer that has seen nothing gives a step of 1, or the smallest that it allows, which is at most 2 ** -12.
_SMALLEST_STEP = 2.0**-12
_ALL_ALIKE = 3  # ranges, from which it is no accident that they are all the same
_CLIPPED = 0.25  # of an input's values
_FEW_STEPS = 8  # over which all of an input's values lie

NEVER_CALIBRATED = FindingKind(
    "never-calibrated",
    Severity.CAUSE,
    "its ranges look uncalibrated: {count} of its {total} run from {low:.3g} to {high:.3g}, as a default does. "
    "Quantize it again, and run real inputs through the observers first",
)
CALIBRATED_ELSEWHERE = FindingKind(
    "calibrated-elsewhere",
    Severity.CAUSE,
    "it looks calibrated on other data: its input {subject} holds {low:.3g} to {high:.3g}, "
    "and yours run from {least:.3g} to {most:.3g}",
)


def explain_ranges(evidence: Evidence) -> Observations:
    """Where an int8 file does not pass, whether its ranges were never calibrated, or calibrated on other data."""
    is_int8 = evidence.judges_quantized and evidence.file.artifact.precision is Precision.INT8
    if not is_int8 or verdict(evidence.findings) is Status.PASS:
        return
    grids = evidence.graph.activation_grids()
    if grids:
        usual = max(grids, key=grids.count)
        count = grids.count(usual)
        is_default = (usual.step == 1 or usual.step <= _SMALLEST_STEP) and 2 * count >= len(grids)
        if is_default or count == len(grids) >= _ALL_ALIKE:
            yield NEVER_CALIBRATED(count=count, total=len(grids), low=usual.low, high=usual.high)
            return
    calls = evidence.at_ends("inputs")
    for name, grid in evidence.graph.ranges("inputs").items():
        if name in calls[0] and calls[0][name].dtype.kind == "f" and calls[0][name].size:
            values = np.concatenate([call[name].ravel() for call in calls])
            clipped = np.mean((values < grid.low - grid.step) | (values > grid.high + grid.step))
            if clipped > _CLIPPED or 0 < np.ptp(values) < _FEW_STEPS * grid.step:
                least, most = float(values.min()), float(values.max())
                yield CALIBRATED_ELSEWHERE(name, low=grid.low, high=grid.high, least=least, most=most)
