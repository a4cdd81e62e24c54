"""What reduced precision costs and saves: size, latency, saturated tensors, and operators that stayed in float."""

from dataclasses import replace

from ...core.arithmetic import Arithmetic
from ...core.artifact import Precision
from ...core.finding import FindingKind, Severity
from ...core.result import Quantization
from ..evidence import Evidence, Figures, Observations

SATURATES = FindingKind("saturates", Severity.NOTE, "{subject} saturates on {count} of {total} inputs")
LEFT_IN_FLOAT = FindingKind("left-in-float", Severity.NOTE, "left in float: {operators:100}")
NOT_INTEGER_ONLY = FindingKind(
    "not-integer-only", Severity.NOTE, "keep_float leaves layers in float, which an integer-only accelerator cannot run"
)
NO_FLOAT_FILE = FindingKind(
    "no-float-file",
    Severity.UNCHECKED,
    "biases, activation functions and other operators, beyond what the budget shows: verify the float file too",
)


def measure_cost(evidence: Evidence) -> Observations:
    if not evidence.file.tools.is_reduced:
        return
    file = evidence.file
    strict = evidence.strict
    gpu = evidence.runner.gpu
    is_quantized = file.artifact.precision is not Precision.FP32
    arithmetic = Arithmetic.FLOAT32 if gpu and not gpu.on_gpu else file.tools.arithmetic
    figures = Quantization(
        evidence.graph.label,
        size=file.artifact.path.stat().st_size,
        latency_ms=file.latency_ms,
        float_outputs=evidence.figures.outputs,
        float_failed=strict is not None and evidence.has_fault,
        float_ops=evidence.graph.float_ops() if is_quantized else (),
        calibration=evidence.subject.calibration_order,
        saturated=_saturated(evidence),
        arithmetic=arithmetic.value,
    )
    if strict is not None and is_quantized:
        figures = replace(figures, float_size=strict.artifact.path.stat().st_size, float_latency_ms=strict.latency_ms)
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
