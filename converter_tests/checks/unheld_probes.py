"""Names the probes that a file was not given, since its input has a narrower type than the model's."""

from ..core.finding import FindingKind, Severity
from .evidence import Evidence, Observations

PROBES_NOT_HELD = FindingKind(
    "probes-not-held", Severity.UNCHECKED, "probes whose values the file's input type cannot hold: {inputs:;}"
)


def note_unheld_probes(evidence: Evidence) -> Observations:
    if evidence.has_fault:
        return
    ran = zip(evidence.subject.samples, (evidence.strict or evidence.file).outputs, strict=False)
    skipped = [sample.words for sample, outputs in ran if outputs is None]
    if skipped:
        yield PROBES_NOT_HELD(inputs=skipped)
