"""Each quantized layer computes what the float file's does from the same input."""

from ...compare import layers
from ...compare.budget import MIN_LAYER_SNR
from ...core.finding import FindingKind, Severity
from ..evidence import Evidence, Observations
from .on_cpu import MISSES_ON_CPU

_INPUTS = 2
_KEPT = 20  # of the noisiest layers, in the result
_NAMED = 3

LAYER_ARITHMETIC = FindingKind(
    "layer-arithmetic",
    Severity.FAULT,
    "layer {subject} ({op}) computes with an SNR of {snr} dB, under the {budget:g} dB of --min-layer-snr",
)
NOISIEST_LAYERS = FindingKind("noisiest-layers", Severity.CAUSE, "the noisiest layers: {layers}")


def check_layer_noise(evidence: Evidence) -> Observations:
    if not evidence.judges_quantized or evidence.file.artifact.unquantized is None:
        return
    tools = evidence.file.tools
    artifact = evidence.file.artifact
    budget = evidence.case.criteria.min_layer_snr
    if budget is None and not tools.options.get("recipe"):  # a recipe may choose 4 bits for a layer
        budget = MIN_LAYER_SNR[artifact.precision]
    request = evidence.watch(range(min(len(evidence.subject.ordinary), _INPUTS)))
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
