"""A pack is small models that are converted as one. Each has its outputs under a name that ends in its number."""

from collections import defaultdict
from dataclasses import replace

from ..compare.strict import compare_strictly
from ..verdict.evidence import Evidence


def plainly_right(evidence: Evidence) -> list[int]:
    """Return the numbers of the models that are right with no leeway for rounding."""
    subject = evidence.subject
    if len(evidence.file.ran[0]) != len(subject.names):
        return []
    places: dict[int, list[int]] = defaultdict(list)
    for place, name in enumerate(subject.names):
        places[int(name.partition(".")[0].rpartition("_")[2])].append(place)
    right = []
    for number, own in places.items():
        names = [subject.names[place] for place in own]
        samples = [replace(one, expected=[one.expected[place] for place in own]) for one in subject.samples]
        actual = [[outputs[place] for place in own] for outputs in evidence.file.ran]
        if compare_strictly(names, samples, actual, subject.rule).failing is None:
            right.append(number)
    return right
