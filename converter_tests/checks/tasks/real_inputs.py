"""Generated inputs cannot vouch for trained weights in reduced precision, since real ones reach other values."""

from ...core.finding import FindingKind, Severity
from ..evidence import Evidence, Observations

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


def check_real_inputs(evidence: Evidence) -> Observations:
    if not evidence.judges_reduced or not evidence.subject.weights.lack_real_inputs:
        return
    subject = evidence.subject
    is_accepted = all(map(evidence.case.criteria.has_own_budget, subject.names))
    yield NO_REAL_INPUTS() if subject.weights.are_trained and not is_accepted else GENERATED_INPUTS()
