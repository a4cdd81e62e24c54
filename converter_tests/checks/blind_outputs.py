"""A comparison that could not have failed is no pass."""

from collections.abc import Iterator, Sequence

from ..core.finding import Finding, FindingKind, Severity
from ..core.result import OutputResult
from .evidence import Evidence, Observations

ALL_BLIND = FindingKind(
    "all-outputs-blind",
    Severity.BLIND,
    "this comparison could not have failed: every output is empty, NaN, or within the tolerance of zero or of its "
    "value for other inputs. Use trained weights or --weights conditioned, real inputs, or a tighter tolerance.",
)
SOME_BLIND = FindingKind(
    "blind-outputs", Severity.UNCHECKED, "blind outputs, which do not tell the inputs apart: {outputs}"
)


def check_blind_outputs(evidence: Evidence) -> Observations:
    if evidence.has_fault:
        return
    quantization = evidence.figures.quantization
    yield from blindness(evidence.figures.outputs)
    if quantization and quantization.float_outputs:
        yield from blindness(quantization.float_outputs)


def blindness(outputs: Sequence[OutputResult]) -> Iterator[Finding]:
    blind = [output.name for output in outputs if output.blind]
    if len(blind) == len(outputs):
        yield ALL_BLIND()
    elif blind:
        yield SOME_BLIND(outputs=blind)
