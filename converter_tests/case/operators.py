"""The test of one operator. Samples are converted together, and a pack that fails is split."""

import itertools
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ..compare.tolerance import SAMPLE_FLOOR, Rule
from ..core.case import Job
from ..core.errors import some
from ..core.files import clear
from ..core.finding import FindingKind, Severity
from ..core.result import Result, Stage, Status, Support, not_compared
from ..core.sample import Sample, SampleKind
from ..core.status import with_findings
from ..model.flat import Flat
from ..model.subject import Subject
from ..sources.ops import sampling
from ..sources.ops.calls import OneCall, OperatorCall
from ..sources.ops.calls import names as operator_names
from ..verdict import run_checks
from ..verdict.evidence import Evidence
from . import process
from .converted import Converted
from .origin import toolchain_for
from .packs import plainly_right
from .pipeline import run_case
from .sandbox import Death, Sandbox
from .stages import Stages
from .trials import conclude, trial_of

# Converts several samples of an operator as one model, or one by itself. It runs in the sandbox.


class Pack(nn.Module):
    def __init__(self, calls: Mapping[int, OperatorCall]) -> None:
        super().__init__()
        self.calls = nn.ModuleDict({f"sample_{number}": OneCall(call) for number, call in calls.items()})
        self._counts = [len(call.inputs) for call in calls.values()]

    def forward(self, *inputs: torch.Tensor) -> dict[str, Any]:
        given = iter(inputs)
        pairs = zip(self.calls.items(), self._counts, strict=True)
        return {name: call(*[next(given) for _ in range(count)]) for (name, call), count in pairs}


def convert(job: Job, numbers: Sequence[int]) -> tuple[Result, list[int]]:
    """Return the result and the samples that are plainly right. The result of a pack speaks only of those."""
    calls = {number: sampling.call_of(job.case.model.attribute, number) for number in numbers}
    own_values = tuple(x for call in calls.values() for x in call.inputs)
    other_values = tuple(x for call in calls.values() for x in call.other_values or call.inputs)
    right: list[int] = []

    def model() -> Flat:
        return Flat(Pack(calls).eval(), (own_values, {}))

    def compare(evidence: Evidence) -> None:
        right.extend(plainly_right(evidence))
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


_PACK = 24  # samples
_SECONDS = 120  # for one stage of one pack
_sandbox = Sandbox()

ONLY_TOGETHER = FindingKind(
    "wrong-only-together",
    Severity.UNCHECKED,
    "why samples {samples} differ when converted with others, although each is right alone",
)


def test_operator(job: Job) -> tuple[Result, tuple[str, ...]]:
    torch.set_num_threads(1)
    operator_names()  # imported here, so that every child starts with it
    chosen = _sandbox.call(_choose, (job,), _SECONDS)
    if isinstance(chosen, Death):
        return chosen.as_result(job), ()
    calls, kinds, left_out = chosen
    hunt = _Hunt(job)
    for start in range(0, len(calls), _PACK):
        numbers = list(calls)[start : start + _PACK]
        hunt.settle(numbers, [list(group) for _, group in itertools.groupby(numbers, kinds.get)])
    results = dict(sorted(hunt.results.items()))
    trials = [trial_of(number, calls[number], result) for number, result in results.items()]
    result = conclude(job.case, trials, list(results.values()))
    reasons = some(f"it {reason}" for reason, _ in left_out.most_common())
    if not calls:
        return replace(result, message=f"left out: {reasons or 'it has no samples'}"), ()
    if hunt.only_together:
        result = with_findings(result, [ONLY_TOGETHER(samples=hunt.only_together)])
    return result, ()


def _choose(job: Job) -> tuple[dict[int, str], dict[int, object], Counter[str]]:
    """Each sample's line and its kind, which its neighbours are likely to be refused for too."""
    calls, left_out = sampling.choose(job.case.model.attribute, job.case.recipe.all_samples)
    return {number: str(call) for number, call in calls.items()}, _kinds(calls), left_out


def _kinds(calls: Mapping[int, OperatorCall]) -> dict[int, object]:
    return {number: (str(call.inputs[0].dtype), any(call.constant)) for number, call in calls.items()}


class _Hunt:
    def __init__(self, job: Job) -> None:
        self._job = job
        self.results: dict[int, Result] = {}
        self.only_together: list[int] = []

    def settle(self, numbers: Sequence[int], groups: Sequence[Sequence[int]] = (), split: int = 0) -> None:
        """`groups` are where to split first, and `split` is how many failed packs these came from."""
        if len(numbers) == 1:
            self._settle_alone(numbers[0])
            return
        result, right = self._convert(numbers, "pack")
        shutil.rmtree(self._job.folder / "pack")
        self.results.update(dict.fromkeys(right, replace(result, artifact=None)))
        if right or result.stage is Stage.COMPARE:
            for number in (number for number in numbers if number not in right):
                if self._settle_alone(number):
                    self.only_together.append(number)
            return
        for part in groups if len(groups) > 1 else _parts(numbers, split):
            self.settle(part, split=split + 1)

    def _settle_alone(self, number: int) -> bool:
        """Return whether the sample is right by the measure of a pack, which allows no leeway."""
        name = f"sample-{number}"
        fresh = not _sandbox.calls
        result, right = self._convert([number], name)
        if result.status in (Status.CRASH, Status.TIMEOUT) and not fresh:  # an earlier file may have damaged the heap
            result, right = self._convert([number], name)
        if trial_of(number, "", result).support in (Support.RIGHT, Support.REFUSED):
            shutil.rmtree(self._job.folder / name)
            result = replace(result, artifact=None)
        self.results[number] = result
        return bool(right)

    def _convert(self, numbers: Sequence[int], name: str) -> tuple[Result, list[int]]:
        job = Job(self._job.case, self._job.folder / name)
        clear(job.folder, ())
        print(f"converting samples {some(numbers, _PACK)}", flush=True)
        process.report((Stage.CONVERT, not_compared(*job.case.key)))
        answer = _sandbox.call(convert, (job, numbers), _SECONDS)
        return (answer.as_result(job), []) if isinstance(answer, Death) else answer


def _parts(numbers: Sequence[int], split: int) -> Iterator[Sequence[int]]:
    """Halves at first. Where a small part of a failed pack fails again, halving costs more than it saves."""
    size = 1 if split and len(numbers) <= 8 else -(-len(numbers) // 2)
    return (numbers[start : start + size] for start in range(0, len(numbers), size))
