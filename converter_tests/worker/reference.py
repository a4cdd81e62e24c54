"""What a converted file is compared with. That is a PyTorch model here, and stored test data in `stored`."""

import contextlib
import gc
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Protocol

from ..compare.verdict import Verdict
from ..core.artifact import NHWC, Artifact
from ..core.case import Criteria
from ..core.errors import some
from ..core.job import Job
from ..core.result import Stage, Status
from ..targets.interface import Model, OpenFile
from ..targets.wiring import Runner, connect
from . import scripted, tracing
from .comparison import FileOutputs, judge_file, run_file, save_failing_input
from .feedback import with_drift
from .flat import Flat
from .heap import fill_heap_gaps
from .hints import find_hints
from .inputs import labels
from .pairing import pair_inputs, pair_outputs
from .reduced.arithmetic import with_cpus_answer, with_gpu_use
from .reduced.assessment import Assessment
from .reduced.saturation import describe_saturation
from .saving import save_data
from .stages import Stages
from .subject import Subject
from .toolchain import Toolchain

_WORTH_COLLECTING = 10_000_000  # weights. A full collection is a large part of a small case's time


class Reference(Protocol):
    def start(self, stage: Stages) -> contextlib.AbstractContextManager[Model | Artifact]:
        """What the first converter gets: a model, or the file if there already is one."""

    def converted(self, artifact: Artifact) -> None:
        """The converters are done, so what only they needed can be freed."""

    def paired(self, file: OpenFile, artifact: Artifact) -> Artifact:
        """With each tensor's name and layout in the file, which are not known of somebody else's."""

    def connect(self, file: OpenFile, artifact: Artifact) -> Runner:
        """How to call the file."""

    def run(self, runner: Runner) -> Any:
        """The file's outputs for all the inputs, in a form that `compare` takes."""

    def compare(self, outputs: Any, artifact: Artifact, runner: Runner, stage: Stages) -> None:
        """Record the verdict."""


def _looks_quantized(verdict: Verdict, criteria: Criteria) -> bool:
    """A float file that is off nearly everywhere, by about as much as quantizing would be."""
    wrong = [output for output in verdict.outputs if output.problem]
    slight = all((one.relative_error or 1) < 0.1 and 2 * one.mismatched > math.prod(one.shape) for one in wrong)
    return bool(wrong) and slight and criteria.rtol is criteria.atol is None


@dataclass(frozen=True)
class ModelReference:
    job: Job
    tools: Toolchain
    subject: Subject
    rebuild: Callable[[], Flat]  # makes the model anew, since it is freed before the file loads

    @contextlib.contextmanager
    def start(self, stage: Stages) -> Iterator[Model | Artifact]:
        model = self.subject.to_convert()
        if existing := self.job.case.existing:
            yield Artifact(existing.path, model.inputs, model.outputs, False, self.tools.precision)
            return
        with fill_heap_gaps(model.module), tracing.traced_lines() as frozen, self.subject.model.called():
            yield scripted.in_form(model, self.tools.flow.converters[0].takes(self.tools.options))
        stage.unchecked(*tracing.in_words(frozen))

    def converted(self, artifact: Artifact) -> None:
        if self.job.save_data:
            save_data(artifact.path, self.subject)
        weights = sum(tensor.numel() for tensor in (*self.subject.model.parameters(), *self.subject.model.buffers()))
        if self.job.case.model.in_catalogue and not self.job.case.target.file:
            # The ONNX optimiser's rules keep the parameters of their last match. Users' code may still need its own.
            for parameter in self.subject.model.parameters():
                parameter.data = parameter.new_empty(0)
        self.subject.flat = None
        # torch.export leaves the weights of what it traced in this table.
        tracer = sys.modules.get("torch.fx.experimental.proxy_tensor")
        getattr(tracer, "_FAKE_TENSOR_ID_TO_PROXY_MAP_FOR_EXPORT", {}).clear()
        if weights > _WORTH_COLLECTING:
            gc.collect()

    def paired(self, file: OpenFile, artifact: Artifact) -> Artifact:
        if not (told := self.job.case.existing):
            return artifact
        some_only = bool(self.job.case.recipe.outputs)
        inputs = pair_inputs(artifact.inputs, file, told)
        outputs = pair_outputs(artifact.outputs, file, told, some_only)
        paired = {port.name_in_file for port in outputs}
        spare = tuple(one.name for one in file.outputs if some_only and all(paired) and one.name not in paired)
        return replace(artifact, inputs=inputs, outputs=outputs, spare_outputs=spare)

    def connect(self, file: OpenFile, artifact: Artifact) -> Runner:
        return connect(file, artifact)

    def run(self, runner: Runner) -> FileOutputs:
        # A probe lies outside the ranges that a quantized file was calibrated for, and may overflow float16.
        return run_file(runner, self.subject, probes=not self.tools.is_reduced)

    def compare(self, outputs: FileOutputs, artifact: Artifact, runner: Runner, stage: Stages) -> None:
        subject, criteria = self.subject, self.job.case.criteria
        if self.tools.is_reduced:
            verdict, figures = Assessment(self.tools, criteria, subject, artifact, self.rebuild).assess(runner, outputs)
            stage.record(quantization=figures)
        else:
            verdict = judge_file(subject, outputs, self.rebuild)
            verdict = with_cpus_answer(verdict, self.tools, artifact, subject, self.rebuild)
        if subject.steps and verdict.status is Status.PASS:
            verdict, drift = with_drift(verdict, subject.steps, subject.names, subject.rule, runner)
            stage.record(drift=drift)
        elif verdict.status is Status.MISMATCH and not self.job.case.model.source.hunts:
            stage.record(hints=find_hints(self.job.case, subject, outputs, verdict, runner))
        strict = self.job.case.existing and not (self.tools.is_reduced or stage.result.hints or runner.lacks)
        if strict and _looks_quantized(verdict, criteria):
            stage.note("the file is float, so it got the strict rule. If it was meant to be quantized, it is not")
        if last := [
            one.name for one in (*runner.inputs, *runner.outputs) if one.layout == NHWC and len(one.shape) != 4
        ]:
            stage.note(f"the file has channels last in {some(last)}")
        stage.note(*describe_saturation(runner, subject, outputs))
        if runner.gpu:
            verdict = with_gpu_use(verdict, runner.gpu)
        if verdict.failing is not None:
            stage.record(failing_input=save_failing_input(subject, verdict.failing, self.job.folder))
        stage.judged(verdict)
        if subject.labels and len(outputs.ran[0]) == len(subject.names):
            expected, actual = ([one[0] for one in side] for side in (subject.expected, outputs.ran))
            counts = labels.recognise(subject.labels, expected, actual, criteria.max_errors)
            stage.record(recognition=counts)
            if (errors := counts.images - counts.converted_correct) > counts.max_errors:
                message = (
                    f"the converted model gets {errors} of {counts.images} images wrong and PyTorch "
                    f"{counts.images - counts.pytorch_correct}; --max-errors allows {counts.max_errors}"
                )
                stage.fail(Stage.COMPARE, Status.MISMATCH, message)
