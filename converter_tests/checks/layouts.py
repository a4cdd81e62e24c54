"""Names the tensors of three or five axes that the file holds with their channels last, which few apps expect."""

from collections.abc import Iterator

from ..core.artifact import NHWC
from ..core.finding import Finding, FindingKind, Severity
from .evidence import Evidence

CHANNELS_LAST = FindingKind("channels-last", Severity.NOTE, "the file has channels last in {tensors}")


def applies(evidence: Evidence) -> bool:
    return bool(_unusual(evidence))


def run(evidence: Evidence) -> Iterator[Finding]:
    yield CHANNELS_LAST(tensors=_unusual(evidence))


def _unusual(evidence: Evidence) -> list[str]:
    tensors = (*evidence.runner.inputs, *evidence.runner.outputs)
    return [tensor.name for tensor in tensors if tensor.layout == NHWC and len(tensor.shape) != 4]
