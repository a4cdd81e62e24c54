"""Converts several samples of an operator as one model, or one by itself. It runs in the sandbox."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ..checks import run_checks
from ..checks.evidence import Evidence
from ..compare.strict import compare_strictly
from ..compare.tolerance import SAMPLE_FLOOR, Rule
from ..core.job import Job
from ..core.result import Result
from ..core.sample import Sample, SampleKind
from ..model.flat import Flat
from ..model.subject import Subject
from ..sources.ops import sampling
from ..sources.ops.calls import OneCall, OperatorCall
from ..worker.converted import Converted
from ..worker.pipeline import run_case
from ..worker.stages import Stages
from ..worker.toolchain import toolchain_for


class Pack(nn.Module):
    def __init__(self, calls: Mapping[int, OperatorCall]) -> None:
        super().__init__()
        self.calls = nn.ModuleDict({f"sample_{number}": OneCall(call) for number, call in calls.items()})
        self._counts = [len(call.inputs) for call in calls.values()]

    def forward(self, *inputs: torch.Tensor) -> dict[str, Any]:
        given = iter(inputs)
        pairs = zip(self.calls.items(), self._counts, strict=True)
        return {name: call(*[next(given) for _ in range(count)]) for (name, call), count in pairs}


def _plainly_right(evidence: Evidence) -> list[int]:
    """Return the samples that need no leeway. The others of a pack get the whole verdict by themselves."""
    subject = evidence.subject
    if len(evidence.file.ran[0]) != len(subject.names):
        return []
    places: dict[int, list[int]] = defaultdict(list)
    for place, name in enumerate(subject.names):
        places[int(name.partition(".")[0].removeprefix("sample_"))].append(place)
    right = []
    for number, own in places.items():
        names = [subject.names[place] for place in own]
        samples = [replace(one, expected=[one.expected[place] for place in own]) for one in subject.samples]
        actual = [[outputs[place] for place in own] for outputs in evidence.file.ran]
        if compare_strictly(names, samples, actual, subject.rule).failing is None:
            right.append(number)
    return right


def convert(job: Job, numbers: Sequence[int]) -> tuple[Result, list[int]]:
    """Return the result and the samples that are plainly right. The result of a pack speaks only of those."""
    calls = {number: sampling.call_of(job.case.model.attribute, number) for number in numbers}
    own_values = tuple(x for call in calls.values() for x in call.inputs)
    other_values = tuple(x for call in calls.values() for x in call.other_values or call.inputs)
    right: list[int] = []

    def model() -> Flat:
        return Flat(Pack(calls).eval(), (own_values, {}))

    def compare(evidence: Evidence) -> None:
        right.extend(_plainly_right(evidence))
        if len(calls) == 1:
            run_checks(evidence)

    def build(job: Job, stages: Stages) -> tuple[Converted, Subject]:
        origin = Converted(job, toolchain_for(job.case))
        flat = model()
        samples = [
            Sample("own", SampleKind.GIVEN, "on the sample's own values", own_values, flat.evaluate(own_values)),
            Sample("other", SampleKind.GENERATED, "on other values", other_values, flat.evaluate(other_values)),
        ]
        # An operator such as zeros_like rightly ignores its input, so no sample counts as blind.
        rule = Rule(job.case.criteria.rtol, job.case.criteria.atol, needs_variation=False, floor=SAMPLE_FLOOR)
        return origin, Subject.of(flat, model, samples, rule)

    result = run_case(job, build, compare)
    # If the file is malformed, any of the samples may be why.
    return result, [] if result.failed else right
