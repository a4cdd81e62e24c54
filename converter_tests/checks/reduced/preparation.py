"""A calibrated file holds only values like those that it was calibrated on, so pictures must be prepared rightly."""

from ...core.artifact import Precision
from ...core.finding import FindingKind, Severity
from ...inputs.training_statistics import UNLIKE_TRAINING
from ..evidence import Evidence, Observations

WRONGLY_PREPARED = FindingKind(
    "wrongly-prepared",
    Severity.BLIND,
    "the images of {subject} do not fit the model's batch norm, so nothing shows that the file's ranges hold for "
    "real ones. {advice}. If they are prepared as in training, accept them with --max-input-shift {enough:.3g}",
)


def check_preparation(evidence: Evidence) -> Observations:
    if evidence.file.artifact.precision is not Precision.INT8:
        return
    unlike = [finding for finding in evidence.subject.findings if finding.code == UNLIKE_TRAINING.code]
    if unlike:
        flags = unlike[-1].data["flags"]
        yield WRONGLY_PREPARED(
            " and ".join(finding.subject for finding in unlike),
            flags=flags,
            advice=f"Give {flags}" if flags else "Check how they were prepared",
            enough=1.1 * max(finding.data["shift"] for finding in unlike),
        )
