"""A quantized file's weights are those of its float file, rounded to the nearest step."""

from collections.abc import Iterator

from ...compare.layers import unrounded_weights
from ...core.finding import Finding, FindingKind, Severity
from ..evidence import Evidence
from .stored_weights import WeightReader

WEIGHTS_NOT_ROUNDED = FindingKind(
    "weights-not-rounded", Severity.FAULT, "layer {subject} has weights {steps:.3g} steps from the float file's"
)


def applies(evidence: Evidence) -> bool:
    # A recipe need not round to the nearest step. Only its author can say.
    has_recipe = evidence.file.tools.options.get("recipe")
    return evidence.judges_quantized and evidence.file.artifact.unquantized is not None and not has_recipe


def run(evidence: Evidence) -> Iterator[Finding]:
    inspector = evidence.file.tools.inspector
    float_file = evidence.file.artifact.unquantized
    assert float_file is not None
    floats = inspector.stored_weights(inspector.read_graph(float_file.path, ""))
    quantized = WeightReader(evidence)
    for layer, steps in unrounded_weights(floats, quantized):
        yield WEIGHTS_NOT_ROUNDED(str(layer), steps=steps)
    yield from quantized.unread()
