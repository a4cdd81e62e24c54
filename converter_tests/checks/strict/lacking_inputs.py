"""A converter may drop an input that the model never reads, and no other."""

from ...core.finding import FindingKind, Severity
from ...inputs.probes import changing_probe
from ..evidence import Evidence, Observations

INPUT_LOST = FindingKind(
    "input-lost", Severity.FAULT, "the file has no input `{subject}`, but PyTorch's output changes {input}"
)
INPUT_UNREAD = FindingKind(
    "input-unread", Severity.NOTE, "the file has no input {inputs}, which did not change PyTorch's output either"
)


def check_lacking_inputs(evidence: Evidence) -> Observations:
    if not evidence.file.lacks:
        return
    subject = evidence.subject
    calls = [sample.inputs for sample in subject.ordinary]
    unread = []
    for position in evidence.file.lacks:
        name = subject.input_names[position]
        probe = changing_probe(subject.model.get(), calls, position)
        if probe is None:
            unread.append(f"`{name}`")
        else:
            yield INPUT_LOST(name, input=probe.words)
    if unread:
        yield INPUT_UNREAD(inputs=unread)
