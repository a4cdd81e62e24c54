"""Names the inputs whose shape is dynamic in the file, but which were run only at the largest size that it takes."""

from ..core.finding import FindingKind, Severity
from .evidence import Evidence, Observations

ONLY_LARGEST_SIZE = FindingKind(
    "only-largest-size",
    Severity.UNCHECKED,
    "smaller sizes of {inputs}, since the file does not say which axes vary. Give a smaller input to show them",
)


def note_untried_sizes(evidence: Evidence) -> Observations:
    varied = {evidence.subject.input_names[place] for place in evidence.subject.dynamic_axes}
    inputs = [one.model_name for one in evidence.runner.inputs if one.is_bounded and one.model_name not in varied]
    if inputs:
        yield ONLY_LARGEST_SIZE(inputs=inputs)
