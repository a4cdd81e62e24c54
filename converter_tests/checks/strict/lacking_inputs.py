"""A converter may drop an input that the model never reads, and no other."""

from collections.abc import Iterator

from ...core.finding import Finding, FindingKind, Severity
from ...inputs.probes import changing_probe
from ..evidence import Evidence

INPUT_LOST = FindingKind(
    "input-lost", Severity.FAULT, "the file has no input `{subject}`, but PyTorch's output changes {input}"
)
INPUT_UNREAD = FindingKind(
    "input-unread", Severity.NOTE, "the file has no input {inputs}, which did not change PyTorch's output either"
)


def applies(evidence: Evidence) -> bool:
    return bool(evidence.file.lacks)


def run(evidence: Evidence) -> Iterator[Finding]:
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
