"""One case, from model to result: build, convert, quantize, check, load, run, compare. It runs in a worker.

`run`, `verify`, `onnx-data` and `explain` differ only in how they build. After that all go through `run_stages`.
"""

import contextlib
import shutil
from collections.abc import Callable
from dataclasses import replace

from ..core import resources
from ..core.artifact import Artifact, Precision
from ..core.case import SourceKind, Weights
from ..core.errors import some
from ..core.files import contents_digest, digest, sha256, write_text
from ..core.job import Job
from ..core.ownership import case_files
from ..core.result import Result, Stage, Status, Support, Trial
from ..sources import user_code
from ..targets.interface import Workspace
from . import conditioned_copy, process
from .heap import return_free_memory
from .hunting.support import as_one_trial
from .reduced.roundings import rounds_only_as_the_model_does
from .reference import ModelReference, Reference
from .sharing import convert_once
from .stages import Stages
from .subject import build, rebuild
from .toolchain import Toolchain, toolchain_for


def run_case(job: Job) -> tuple[Result, tuple[str, ...]]:
    """The result, and the user's Python files that it depends on."""
    stage = Stages(job.case)
    steps = _test_stored_data if job.case.model.source.kind is SourceKind.DATA else _test_model
    resources.forget_peak()
    result = stage.run(lambda: steps(job, stage))
    if result.trials and not result.cached:
        result = as_one_trial(result, result.trials[0].call)
    if not result.cached:
        result = replace(result, peak_memory=resources.peak_memory())
    return result, user_code.loaded_files()


def run_stages(
    job: Job,
    tools: Toolchain,
    reference: Reference,
    stage: Stages,
    before_load: Callable[[Artifact], None] = lambda artifact: None,
) -> None:
    """Every stage after the build."""
    artifact = _convert(job, tools, reference, stage)
    if stage.result.fingerprint and not job.case.model.in_catalogue:
        # A user's code may read anything while it is exported, so only the file shows that nothing has changed.
        stage.record(fingerprint=digest(stage.result.fingerprint, contents_digest(case_files(job.folder))))
        if _resume(job, stage):
            return
    reference.converted(artifact)
    if job.low_memory:
        return_free_memory()

    with stage(Stage.CHECK, fatal=False):
        if (job.keeps_files or job.case.existing) and artifact.path.is_file():
            stage.record(sha256=sha256(artifact.path))
        tools.check(artifact)

    with contextlib.ExitStack() as open_files:
        with stage(Stage.LOAD):
            before_load(artifact)
            file = open_files.enter_context(tools.open(artifact))
            artifact = reference.paired(file, artifact)
            runner = reference.connect(file, artifact)
            stage.unchecked(*file.unchecked)
            stage.record(file_inputs=runner.inputs, file_outputs=runner.outputs, gpu=file.gpu)

        with stage(Stage.RUN):
            outputs = reference.run(runner)

        with stage(Stage.COMPARE):
            reference.compare(outputs, artifact, runner, stage)


def _resume(job: Job, stage: Stages) -> bool:
    """Take the earlier pass as the result, if it has the same fingerprint."""
    if job.earlier_pass is None or job.earlier_pass.fingerprint != stage.result.fingerprint:
        return False
    stage.result = job.earlier_pass
    return True


def _convert(job: Job, tools: Toolchain, reference: Reference, stage: Stages) -> Artifact:
    workspace = Workspace(job.folder, process.threads(), job.low_memory)
    with stage(Stage.CONVERT), reference.start(stage) as start:
        converters = tools.converters
        if isinstance(start, Artifact):
            artifact = stage.produced(start)
        else:
            first = converters.pop(0)
            made = convert_once(job.folder, job.shared_export, lambda: first.convert(start, tools.options, workspace))
            artifact = stage.produced(made)
        for converter in converters:
            artifact = converter.convert(artifact, tools.options, workspace)

    if tools.quantizes:
        with stage(Stage.QUANTIZE), reference.start(stage) as model:
            unquantized = stage.produced(artifact.set_aside())
            artifact = stage.produced(tools.quantizer.quantize(unquantized, model, tools.options, workspace))
    return artifact


def _test_stored_data(job: Job, stage: Stages) -> None:
    with stage(Stage.BUILD):
        from .stored import StoredReference  # it needs ONNX, which is an extra

        tools, reference = toolchain_for(job.case), StoredReference(job)
    run_stages(job, tools, reference, stage)


def _test_model(job: Job, stage: Stages) -> None:
    with stage(Stage.BUILD):
        tools = toolchain_for(job.case)
        subject = build(job.case, tools)
        if rounds_only_as_the_model_does(job.case, tools, subject):
            tools = replace(tools, precision=Precision.FP32)
            subject = build(job.case, tools)
        if not (job.case.self_contained or job.case.existing or job.case.target.file):
            stage.record(fingerprint=subject.fingerprint())
    if job.case.model.in_catalogue and _resume(job, stage):
        return
    if subject.source:
        write_text(job.folder / "model.py", subject.source)
        call = "the whole graph" if job.case.model.source.numbered else subject.source
        stage.record(trials=(Trial(0, call, Support.BROKEN),))  # until it is known to be something else
    checkpoint = job.case.recipe.checkpoint
    stage.record(
        weights=subject.weights.value, visibility=subject.visibility, checkpoint=checkpoint and str(checkpoint)
    )
    stage.note(*subject.notes)
    stage.unchecked(*subject.unchecked)

    run_stages(job, tools, ModelReference(job, tools, subject, lambda: rebuild(job.case, subject)), stage)
    if stage.result.cached:
        return

    shows_little = subject.hides_layers or any(output.blind for output in stage.result.outputs)
    if subject.may_be_untrained and shows_little and stage.result.status in (Status.PASS, Status.BLIND):
        _test_conditioned_copy(job, stage)
    if (sight := stage.result.visibility) and stage.result.status in (Status.PASS, Status.BLIND):
        if sight.hidden:
            count = f"{len(sight.hidden)} of {sight.layers} layers"
            # Without its float file, a quantized one is held to a budget, and other checks may still see the fault.
            effect = "may pass" if job.case.existing and tools.precision is not Precision.FP32 else "would pass"
            stage.unchecked(f"{count} are hidden, so even a gross fault there {effect}: {some(sight.hidden, 5)}")
        if sight.unmeasured:
            count = f"{len(sight.unmeasured)} of {sight.layers} layers"
            stage.unchecked(f"whether a fault would show in {count} is unmeasured: {some(sight.unmeasured, 3)}")


def _test_conditioned_copy(job: Job, stage: Stages) -> None:
    """The same again with weights that show every layer. The model's own file stays the case's artifact."""
    recipe = replace(job.case.recipe, weights=Weights.CONDITIONED, labels="")
    copy = Job(replace(job.case, recipe=recipe), job.folder / "conditioned-copy", low_memory=job.low_memory)
    second = Stages(copy.case)
    second.note(conditioned_copy.NOTE)  # for a crash, which leaves only what has been reported
    copy.folder.mkdir()
    stage.result = conditioned_copy.merge(stage.result, second.run(lambda: _test_model(copy, second)))
    if stage.result.conditioned_copy in (None, Status.PASS, Status.BLIND):
        shutil.rmtree(copy.folder)
