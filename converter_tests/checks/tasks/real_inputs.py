"""Generated inputs cannot vouch for trained weights in reduced precision, since real ones reach other values."""

from collections.abc import Iterator

from ...core.finding import Finding, FindingKind, Severity
from ..evidence import Evidence

NO_REAL_INPUTS = FindingKind(
    "no-real-inputs",
    Severity.BLIND,
    "generated inputs cannot show whether trained weights still do their job in reduced precision. "
    "Give real ones with --input, or accept the noise on these with --min-snr",
)
GENERATED_INPUTS = FindingKind(
    "generated-inputs",
    Severity.UNCHECKED,
    "real inputs: generated ones say little about a model's own weights in reduced precision, so give --input",
)


def applies(evidence: Evidence) -> bool:
    return evidence.judges_reduced and evidence.subject.weights.lack_real_inputs


def run(evidence: Evidence) -> Iterator[Finding]:
    subject = evidence.subject
    is_accepted = all(map(evidence.case.criteria.has_own_budget, subject.names))
    yield NO_REAL_INPUTS() if subject.weights.are_trained and not is_accepted else GENERATED_INPUTS()
