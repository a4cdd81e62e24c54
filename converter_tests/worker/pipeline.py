"""One case, from model to result: build, convert, quantize, check, load, run, compare. It runs in a worker.

`run`, `verify`, `onnx-data` and `explain` differ only in how they build. After that all go through `run_stages`.
"""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Callable
from dataclasses import replace

from ..core import resources
from ..core.artifact import Artifact
from ..core.case import Case, SourceKind, Weights
from ..core.errors import some
from ..core.files import RECORD, clear, sha256
from ..core.result import Result, Stage, Status
from ..sources import user_code
from ..targets.interface import Workspace
from . import conditioned_copy, process
from .heap import return_free_memory
from .needs import needs_of
from .reference import ModelReference, Reference
from .sharing import convert_once
from .stages import Stages
from .subject import build, rebuild
from .toolchain import Toolchain, toolchain_for


def run_case(case: Case) -> tuple[Result, tuple[str, ...]]:
    """The result, and the user's Python files that it depends on."""
    stage = Stages(case)
    steps = _test_stored_data if case.model.source.kind is SourceKind.DATA else _test_model
    resources.forget_peak()
    result = stage.run(lambda: steps(case, stage))
    return replace(result, peak_memory=resources.peak_memory()), user_code.loaded_files()


def run_stages(
    case: Case,
    tools: Toolchain,
    reference: Reference,
    stage: Stages,
    before_load: Callable[[Artifact], None] = lambda artifact: None,
) -> None:
    """Every stage after the build."""
    artifact = _convert(case, tools, reference, stage)
    reference.converted(artifact)
    if case.low_memory:
        return_free_memory()

    with stage(Stage.CHECK, fatal=False):
        if (case.keep or case.save_data or case.existing) and artifact.path.is_file():
            stage.record(sha256=sha256(artifact.path))
        tools.check(artifact)

    with contextlib.ExitStack() as open_files:
        with stage(Stage.LOAD):
            before_load(artifact)
            runner = reference.connect(open_files.enter_context(tools.open(artifact)), artifact)
            stage.record(file_inputs=runner.inputs, file_outputs=runner.outputs)

        with stage(Stage.RUN):
            outputs = reference.run(runner)

        with stage(Stage.COMPARE):
            reference.compare(outputs, artifact, runner, stage)


def _convert(case: Case, tools: Toolchain, reference: Reference, stage: Stages) -> Artifact:
    workspace = Workspace(case.folder, process.threads(), case.low_memory)
    with stage(Stage.CONVERT), reference.start(stage) as start:
        converters = tools.converters
        if isinstance(start, Artifact):
            artifact = stage.produced(start)
        else:
            first = converters.pop(0)
            made = convert_once(case.folder, case.shared_export, lambda: first.convert(start, tools.options, workspace))
            artifact = stage.produced(made)
        for converter in converters:
            artifact = converter.convert(artifact, tools.options, workspace)

    if tools.quantizes:
        with stage(Stage.QUANTIZE), reference.start(stage) as model:
            unquantized = stage.produced(artifact.set_aside())
            artifact = stage.produced(tools.quantizer.quantize(unquantized, model, tools.options, workspace))
    return artifact


def _test_stored_data(case: Case, stage: Stages) -> None:
    with stage(Stage.BUILD):
        from .stored import StoredReference  # it needs ONNX, which is an extra

        tools, reference = toolchain_for(case), StoredReference(case)
    run_stages(case, tools, reference, stage)


def _test_model(case: Case, stage: Stages) -> None:
    with stage(Stage.BUILD):
        tools = toolchain_for(case)
        subject = build(case, needs_of(case, tools))
        if not case.self_contained:
            stage.record(fingerprint=subject.fingerprint())
    if case.known_fingerprint:
        if case.known_fingerprint == stage.result.fingerprint:
            stage.record(cached=True)
            return
        clear(case.folder, (RECORD, case.log.name))
    stage.record(weights=subject.weights.value, visibility=subject.visibility)
    stage.note(*subject.notes)
    stage.unchecked(*subject.unchecked)

    run_stages(case, tools, ModelReference(case, tools, subject, lambda: rebuild(case, subject)), stage)

    shows_little = subject.hides_layers or any(output.blind for output in stage.result.outputs)
    if subject.may_be_untrained and shows_little and stage.result.status in (Status.PASS, Status.BLIND):
        _test_conditioned_copy(case, stage)
    if (sight := stage.result.visibility) and stage.result.status in (Status.PASS, Status.BLIND):
        if sight.hidden:
            count = f"{len(sight.hidden)} of {sight.layers} layers"
            stage.unchecked(f"{count} are hidden, so even a gross fault there would pass: {some(sight.hidden, 5)}")
        if sight.unmeasured:
            count = f"{len(sight.unmeasured)} of {sight.layers} layers"
            stage.unchecked(f"whether a fault would show in {count} is unmeasured: {some(sight.unmeasured, 3)}")


def _test_conditioned_copy(case: Case, stage: Stages) -> None:
    """The same again with weights that show every layer. The model's own file stays the case's artifact."""
    recipe = replace(case.recipe, weights=Weights.CONDITIONED, labels="")
    copy = replace(case, folder=case.folder / "conditioned-copy", recipe=recipe, known_fingerprint="", save_data=False)
    second = Stages(copy)
    second.note(conditioned_copy.NOTE)  # for a crash, which leaves only what has been reported
    copy.folder.mkdir()
    stage.result = conditioned_copy.merge(stage.result, second.run(lambda: _test_model(copy, second)))
    if stage.result.conditioned_copy in (None, Status.PASS, Status.BLIND):
        shutil.rmtree(copy.folder)
