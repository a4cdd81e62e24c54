"""The file recognises the labelled images as well as PyTorch does, or as well as `--max-errors` asks."""

from collections.abc import Iterator

import numpy as np

from ..core.finding import Finding, FindingKind, Severity
from ..core.result import Recognition
from .evidence import Evidence

RECOGNITION_ERRORS = FindingKind(
    "recognition-errors",
    Severity.FAULT,
    "the converted model gets {errors} of {images} images wrong and PyTorch {own}; --max-errors allows {allowed}",
)


def applies(evidence: Evidence) -> bool:
    return bool(evidence.subject.labels) and len(evidence.file.ran[0]) == len(evidence.subject.names)


def run(evidence: Evidence) -> Iterator[Finding]:
    labels = evidence.subject.labels
    images = len(labels)  # any later samples were derived from these, and do not count
    wanted = [int(np.argmax(sample.expected[0])) for sample in evidence.subject.samples[:images]]
    found = [int(np.argmax(outputs[0])) for outputs in evidence.file.ran[:images]]
    own_errors = sum(chosen not in label for chosen, label in zip(wanted, labels, strict=True))
    errors = sum(chosen not in label for chosen, label in zip(found, labels, strict=True))
    allowed = evidence.case.criteria.max_errors
    if allowed is None:
        allowed = own_errors
    evidence.figures.recognition = Recognition(
        images,
        pytorch_correct=images - own_errors,
        converted_correct=images - errors,
        agreeing=sum(one == other for one, other in zip(wanted, found, strict=True)),
        max_errors=allowed,
    )
    if errors > allowed:
        yield RECOGNITION_ERRORS(errors=errors, images=images, own=own_errors, allowed=allowed)
