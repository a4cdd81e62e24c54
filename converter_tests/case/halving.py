"""Divides a trained model's inputs in two: one half to calibrate or search on, and the other for the verdict."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from ..core.finding import FindingKind, Severity
from ..core.sample import StreamedInput
from ..model.evaluation import Half
from ..model.subject import Subject

MOST_CALIBRATING = 128  # inputs
_Item = TypeVar("_Item")

HALVED = FindingKind(
    "inputs-halved", Severity.NOTE, "{count} of the inputs were used to make the file, and {others} others to judge it"
)


def can_be_halved(subject: Subject) -> bool:
    evaluation = subject.evaluation
    if evaluation is None or subject.state:
        return False
    return evaluation.decides and evaluation.half is None and evaluation.inputs > 1


def halved(subject: Subject) -> Subject:
    """Return the subject with every other input as its calibration data, and with only the rest to be evaluated."""
    evaluation = subject.evaluation
    assert evaluation is not None
    every = [*map(StreamedInput.of, subject.samples[: evaluation.held]), *evaluation.further]
    numbers = spread(replace(evaluation, half=Half.FIRST).numbers, MOST_CALIBRATING)
    samples = [replace(every[number], id=f"calibration-{number}") for number in numbers]
    evaluation = replace(evaluation, half=Half.SECOND)
    findings = (*subject.findings, HALVED(count=len(samples), others=evaluation.inputs))
    return replace(subject, calibration=samples, evaluation=evaluation, findings=findings)


def spread(items: Sequence[_Item], most: int) -> list[_Item]:
    """Return at most so many, evenly spaced, since files are often sorted by their class."""
    count = min(len(items), most)
    return [items[place * len(items) // count] for place in range(count)]
