"""The file recognises the labelled images as well as PyTorch does, or as well as `--max-errors` asks."""

from dataclasses import replace

from ...core.finding import FindingKind, Severity
from ..evidence import Evidence, Figures, Observations

RECOGNITION_ERRORS = FindingKind(
    "recognition-errors",
    Severity.FAULT,
    "the converted model gets {errors} of {images} images wrong and PyTorch {own}; --max-errors allows {allowed}",
)


def check_recognition(evidence: Evidence) -> Observations:
    # In reduced precision, a trained model is held to `--max-loss` unless `--max-errors` is given.
    exam = evidence.subject.exam
    is_asked = evidence.case.criteria.max_errors is not None or not (exam and exam.decides)
    counts = evidence.figures.recognition
    if counts is None or not is_asked:
        return
    own_errors = counts.images - counts.pytorch_correct
    errors = counts.images - counts.converted_correct
    allowed = evidence.case.criteria.max_errors
    if allowed is None:
        allowed = own_errors
    yield Figures(recognition=replace(counts, max_errors=allowed))
    if errors > allowed:
        yield RECOGNITION_ERRORS(errors=errors, images=counts.images, own=own_errors, allowed=allowed)
