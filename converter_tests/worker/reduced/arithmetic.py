"""What a phone's arithmetic did: where float16 went wrong, and whether it or the GPU was used at all."""

import itertools
import traceback
from collections.abc import Callable
from dataclasses import replace

from ...compare import float16
from ...compare.verdict import Verdict
from ...core.arithmetic import Arithmetic, GpuUse
from ...core.artifact import Artifact
from ...core.errors import describe
from ...core.result import Status
from ...targets.wiring import connect
from ..comparison import judge_file, run_file
from ..flat import Flat
from ..subject import Subject
from ..toolchain import Toolchain
from .findings import Findings
from .inside import Inside

_INPUTS = 64  # on which the file's tensors are looked at
_HEADROOM = 4  # times


def examine(verdict: Verdict, inside: Inside, found: Findings) -> None:
    """For a file that was run in float16, and that is sound in float32.

    An overflow that ruins one layer of many can leave the outputs within their budget, so it is a fault by itself.
    """
    subject, failed = inside.subject, verdict.status is Status.MISMATCH
    with found.trying("whether a layer overflows or underflows in float16"):
        _find_loss(inside, found)
        if failed and not found.faults:
            worst = [next((output.sample for output in verdict.outputs if output.problem), 0)]
            wrong = float16.wrong_layers(*inside.traces(worst), *inside.traces(worst, narrow=True))
            place = f"the first to go wrong is {wrong[0]}" if wrong else "none goes wrong when they are run apart"
            found.causes.append(f"no layer overflows or underflows; {place}")
    if failed or found.faults:
        found.causes.insert(0, "the same file is right in float32, in which a CPU computes it by default")
        return
    if inside.tools.arithmetic is Arithmetic.FLOAT16 and not inside.runner.gpu:
        _require_float16(inside, found)
    if subject.ordinary < len(subject.samples):
        found.unchecked.append("probes in float16, which loud ones would overflow; they ran in float32")


def _find_loss(inside: Inside, found: Findings) -> None:
    subject, largest, at_risk = inside.subject, (0.0, ""), []
    for sample, wide in enumerate(inside.traces(range(min(subject.ordinary, _INPUTS)))):
        largest = max(largest, float16.largest_value(wide))
        if float16.is_at_risk(wide):
            at_risk.append(sample)
    if at_risk and subject.state:  # each call depends on those before it
        at_risk = list(range(at_risk[-1] + 1))
    for count, sample, wide, narrow in zip(
        itertools.count(1), at_risk, inside.traces(at_risk), inside.traces(at_risk, narrow=True)
    ):
        if not float16.first_loss(wide, narrow, wrong := float16.wrong_layers(wide, narrow)):
            continue
        # Showing every tensor keeps a runtime from fusing operators, and a fused one may avoid the overflow.
        ends = float16.last_of(wrong)
        calls = at_risk[:count] if subject.state else [sample]
        *_, fused = inside.traces(calls, narrow=True, only=[key for end in ends for key in end.outputs])
        real = float16.leading_to([end for end in ends if float16.is_wrong(wide, fused, end)], wrong)
        if words := float16.first_loss(wide, narrow, real):
            found.faults.append(f"{words} [{subject.origins[sample].words}]")
            found.out_of_range = True
            return
    if largest[0] * _HEADROOM > float16.LARGEST:
        risk = "another device" if largest[0] > float16.LARGEST else "a louder input"
        found.notes.append(f"{largest[1]} reaches {largest[0]:.3g}, so {risk} may overflow float16 there")
    if subject.ordinary > _INPUTS:
        found.unchecked.append(f"overflows inside the file, on all but the first {_INPUTS} inputs")


def _require_float16(inside: Inside, found: Findings) -> None:
    """XNNPACK says nothing about the operators that it leaves to kernels in float32, but their values do."""
    rounded, last = 0, [inside.subject.ordinary - 1]  # the first may be a placeholder
    with found.trying("which operators computed in float16"):
        rounded, others = float16.by_arithmetic(*inside.traces(last), *inside.traces(last, narrow=True))
        if others:
            kinds = ", ".join(f"{kind} x{count}" for kind, count in others.most_common())
            found.unchecked.append(f"float16 in the operators that XNNPACK left in float32: {kinds}")
    if not rounded:
        found.blind = "this shows nothing about float16: no operator of the file is known to have computed in it"


def with_cpus_answer(
    verdict: Verdict, tools: Toolchain, artifact: Artifact, subject: Subject, rebuild: Callable[[], Flat]
) -> Verdict:
    """Where a float file fails the strict rule on a GPU, say whether the file or the GPU is at fault."""
    if verdict.status is not Status.MISMATCH or tools.on_cpu == tools:
        return verdict
    try:
        with tools.on_cpu.open(artifact) as file:
            status = judge_file(subject, run_file(connect(file, artifact), subject), rebuild).status
        line = "is wrong on the CPU too" if status in (Status.MISMATCH, Status.ERROR) else "is right on the CPU"
    except Exception as error:  # the GPU's mismatch stands
        traceback.print_exc()
        line = f"fails on the CPU: {describe(error)}"
    return replace(verdict, message=f"{verdict.message}\nthe same file {line}")


def with_gpu_use(verdict: Verdict, gpu: GpuUse) -> Verdict:
    found, left = Findings(), gpu.operators - gpu.on_gpu
    if not gpu.on_gpu:
        found.blind = "this shows nothing about a GPU: all of the file ran on the CPU"
    elif left:
        found.unchecked.append(f"the GPU for {left} of {gpu.operators} operators, which ran on the CPU in float32")
    return found.added_to(verdict)
