"""Converts several samples of an operator as one model, or one by itself. It runs in the sandbox."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from ...compare.tolerance import SAMPLE_FLOOR, Rule
from ...compare.verdict import Origin, judge
from ...core.artifact import Artifact
from ...core.job import Job
from ...core.result import FAIL, Result, Stage, Status
from ...sources.ops import sampling
from ...sources.ops.calls import Call, OneCall
from ...targets.wiring import Runner
from ..comparison import FileOutputs
from ..flat import Flat
from ..inputs.samples import Samples
from ..pipeline import run_stages
from ..reference import ModelReference
from ..stages import Stages
from ..subject import Subject
from ..toolchain import toolchain_for


class Pack(nn.Module):
    def __init__(self, calls: Mapping[int, Call]) -> None:
        super().__init__()
        self.calls = nn.ModuleDict({f"sample_{number}": OneCall(call) for number, call in calls.items()})
        self._counts = [len(call.inputs) for call in calls.values()]

    def forward(self, *inputs: torch.Tensor) -> dict[str, Any]:
        given, pairs = iter(inputs), zip(self.calls.items(), self._counts, strict=True)
        return {name: call(*[next(given) for _ in range(count)]) for (name, call), count in pairs}


@dataclass(frozen=True)
class _PackReference(ModelReference):
    """It only tells which samples are plainly right. The others get the whole verdict by themselves."""

    right: list[int] = field(default_factory=list)

    def compare(self, outputs: FileOutputs, artifact: Artifact, runner: Runner, stage: Stages) -> None:
        subject, places = self.subject, dict[int, list[int]]()
        if len(outputs.ran[0]) != len(subject.names):
            return
        for place, name in enumerate(subject.names):
            places.setdefault(int(name.partition(".")[0].removeprefix("sample_")), []).append(place)
        for number, own in places.items():
            expected, actual = ([[one[i] for i in own] for one in side] for side in (subject.expected, outputs.ran))
            if judge([subject.names[i] for i in own], expected, actual, subject.rule).status is Status.PASS:
                self.right.append(number)


def convert(job: Job, numbers: Sequence[int]) -> tuple[Result, list[int]]:
    """The result, which for several samples says only how far they came, and the samples that are right."""
    stage, right, criteria = Stages(job.case), list[int](), job.case.criteria
    calls = {number: sampling.call_of(job.case.model.attribute, number) for number in numbers}
    inputs = [
        tuple(x for call in calls.values() for x in call.inputs),
        tuple(x for call in calls.values() for x in call.other_values or call.inputs),
    ]

    def model() -> Flat:
        return Flat(Pack(calls).eval(), (inputs[0], {}))

    def steps() -> None:
        with stage(Stage.BUILD):
            tools, flat = toolchain_for(job.case), model()
            origins = [Origin("on the sample's own values"), Origin("on other values")]
            samples = Samples(inputs, list(map(flat.evaluate, inputs)), origins)
            # An operator such as zeros_like rightly ignores its input, so no sample counts as blind.
            subject = Subject.of(flat, samples, Rule(criteria.rtol, criteria.atol, stored=True, floor=SAMPLE_FLOOR))
        reference = ModelReference(job, tools, subject, model)
        run_stages(
            job, tools, reference if len(calls) == 1 else _PackReference(job, tools, subject, model, right), stage
        )

    result = stage.run(steps)
    if len(calls) > 1 and result.stages.get(Stage.CHECK) == FAIL:
        right.clear()  # the file is malformed, and any of them may be why
    return replace(result, notes=result.unchecked), list(numbers) if result.status is Status.PASS else right
