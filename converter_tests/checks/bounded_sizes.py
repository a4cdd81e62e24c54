"""Names the inputs whose shape is dynamic in the file, but which its runtime ran only at their largest size."""

from collections.abc import Iterator

from ..core.finding import Finding, FindingKind, Severity
from .evidence import Evidence

ONLY_LARGEST_SIZE = FindingKind(
    "only-largest-size", Severity.UNCHECKED, "smaller sizes of {inputs}, whose shape is dynamic in the file"
)


def applies(evidence: Evidence) -> bool:
    return bool(evidence.runner.bounded)


def run(evidence: Evidence) -> Iterator[Finding]:
    yield ONLY_LARGEST_SIZE(inputs=list(evidence.runner.bounded))
