"""A quantized file's weights are those of its float file, rounded to the nearest step."""

from collections.abc import Iterator

from ...compare.weights import match, sampled_steps_apart, steps_apart
from ...core.finding import Finding, FindingKind, Severity
from ...targets.graph import Graph
from ..evidence import Evidence, Observations
from .stored_weights import WeightReader

WEIGHTS_NOT_ROUNDED = FindingKind(
    "weights-not-rounded", Severity.FAULT, "layer {subject} has weights {steps:.3g} steps from the float file's"
)


def check_rounded_weights(evidence: Evidence) -> Observations:
    # A recipe need not round to the nearest step. Only its author can say.
    has_recipe = evidence.file.tools.options.get("recipe")
    float_file = evidence.file.artifact.unquantized
    if not evidence.judges_quantized or float_file is None or has_recipe:
        return
    yield from compare_weights(evidence.graph, evidence.file.tools.inspector.read_graph(float_file.path, ""))


def compare_weights(graph: Graph, floats: Graph) -> Iterator[Finding]:
    quantized = WeightReader(graph)
    for weights, original, _ in match(quantized, floats.stored_weights(), sampled_steps_apart):
        if original and (steps := steps_apart(weights, original)) > 1:
            yield WEIGHTS_NOT_ROUNDED(str(original.operator), steps=steps)
    yield from quantized.unread()
