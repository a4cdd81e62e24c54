"""Names the inputs whose shape is dynamic in the file, but which were run only at the largest size that it takes."""

from collections.abc import Iterator

from ..core.finding import Finding, FindingKind, Severity
from .evidence import Evidence

ONLY_LARGEST_SIZE = FindingKind(
    "only-largest-size",
    Severity.UNCHECKED,
    "smaller sizes of {inputs}, since the file does not say which axes vary. Give a smaller input to show them",
)


def applies(evidence: Evidence) -> bool:
    return bool(_never_smaller(evidence))


def run(evidence: Evidence) -> Iterator[Finding]:
    yield ONLY_LARGEST_SIZE(inputs=_never_smaller(evidence))


def _never_smaller(evidence: Evidence) -> list[str]:
    varied = {evidence.subject.input_names[place] for place in evidence.subject.dynamic_axes}
    return [one.model_name for one in evidence.runner.inputs if one.is_bounded and one.model_name not in varied]
