"""The file recognises the labelled images as well as PyTorch does, or as well as `--max-errors` asks."""

from collections.abc import Iterator
from dataclasses import replace

from ...core.finding import Finding, FindingKind, Severity
from ..evidence import Evidence

RECOGNITION_ERRORS = FindingKind(
    "recognition-errors",
    Severity.FAULT,
    "the converted model gets {errors} of {images} images wrong and PyTorch {own}; --max-errors allows {allowed}",
)


def applies(evidence: Evidence) -> bool:
    """In reduced precision, a trained model is held to `--max-loss` unless `--max-errors` is given."""
    exam = evidence.subject.exam
    is_asked = evidence.case.criteria.max_errors is not None or not (exam and exam.decides)
    return evidence.figures.recognition is not None and is_asked


def run(evidence: Evidence) -> Iterator[Finding]:
    counts = evidence.figures.recognition
    assert counts is not None
    own_errors = counts.images - counts.pytorch_correct
    errors = counts.images - counts.converted_correct
    allowed = evidence.case.criteria.max_errors
    if allowed is None:
        allowed = own_errors
    evidence.figures.recognition = replace(counts, max_errors=allowed)
    if errors > allowed:
        yield RECOGNITION_ERRORS(errors=errors, images=counts.images, own=own_errors, allowed=allowed)
