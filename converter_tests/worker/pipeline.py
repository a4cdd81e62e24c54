"""One case, from model to result: build, convert, quantize, check, load, run, compare. It runs in a worker."""

from __future__ import annotations

import ctypes
import gc
import shutil
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from .. import targets
from ..compare.budget import MIN_SNR
from ..core import resources
from ..core.case import Case, Precision, SourceKind, Weights
from ..core.errors import some
from ..core.files import sha256
from ..core.result import Result, Stage, Status
from ..run.cache import RECORD
from ..run.local import clear
from ..sources import user_code
from ..targets.backend import Backend
from . import tracing
from .comparison import judge_file, run_file, save_failing_input
from .conditioned_copy import NOTE, merge
from .flat import Flat
from .heap import plug_holes
from .inputs import labels
from .quantized import assess
from .saving import save_data
from .stages import Stages
from .stored import run_stored_data
from .subject import Needs, Subject, build, rebuild


def run_case(case: Case) -> tuple[Result, tuple[str, ...]]:
    """The result, and the user's source files that it depends on."""
    stage = Stages(case)
    steps = run_stored_data if case.model.source.kind is SourceKind.DATA else _run_model
    resources.forget_peak()
    result = stage.run(lambda: steps(case, stage))
    return replace(result, peak_memory=resources.peak_memory()), user_code.loaded_files()


def _run_model(case: Case, stage: Stages) -> None:
    with stage(Stage.BUILD):
        backend = targets.create(case)
        subject = build(case, needs_of(backend))
        truth = []
        if case.recipe.labels:
            truth = labels.read_labels(case.recipe, subject.files, labels.class_count(subject.expected[0][0]))
        if not case.self_contained:
            stage.record(fingerprint=subject.fingerprint())
    if case.known_fingerprint:
        if case.known_fingerprint == stage.result.fingerprint:
            stage.record(cached=True)
            return
        clear(case.folder, (RECORD, case.log.name))
    actual = convert_and_compare(case, backend, subject, stage, lambda: rebuild(case, subject))
    if truth and len(actual[0]) == len(subject.names):
        _recognise(case, stage, truth, subject, actual)
    shows_little = subject.hides_layers or any(output.blind for output in stage.result.outputs)
    if subject.may_be_untrained and shows_little and stage.result.status in (Status.PASS, Status.BLIND):
        _check_conditioned_copy(case, stage)
    if (sight := stage.result.visibility) and stage.result.status in (Status.PASS, Status.BLIND):
        if sight.hidden:
            count = f"{len(sight.hidden)} of {sight.layers} layers"
            stage.unchecked(f"{count} are hidden, so even a gross fault there would pass: {some(sight.hidden, 5)}")
        if sight.unmeasured:
            count = f"{len(sight.unmeasured)} of {sight.layers} layers"
            stage.unchecked(f"whether a fault would show in {count} is unmeasured: {some(sight.unmeasured, 3)}")


def _check_conditioned_copy(case: Case, stage: Stages) -> None:
    """The same again with weights that show every layer. The model's own file stays the case's artifact."""
    recipe = replace(case.recipe, weights=Weights.CONDITIONED, labels="")
    copy = replace(case, folder=case.folder / "conditioned-copy", recipe=recipe, known_fingerprint="")
    second = Stages(copy)
    second.note(NOTE)  # for a crash, which leaves only what has been reported
    copy.folder.mkdir()
    stage.result = merge(stage.result, second.run(lambda: _run_model(replace(copy, save_data=False), second)))
    if stage.result.conditioned_copy in (None, Status.PASS, Status.BLIND):
        shutil.rmtree(copy.folder)


def needs_of(backend: Backend) -> Needs:
    quantized, budget = backend.precision is not Precision.FP32, None
    if quantized and backend.case.existing:
        budget = dict(backend.case.criteria.min_snr).get("", MIN_SNR[backend.precision])
    return Needs(quantized, backend.needs_calibration, backend.dynamic_axes, budget)


def convert_and_compare(
    case: Case,
    backend: Backend,
    subject: Subject,
    stage: Stages,
    rebuild: Callable[[], Flat],
    before_load: Callable[[Path], None] = lambda path: None,
) -> list[list[np.ndarray]]:
    """Every stage after the build. `rebuild` makes the model anew, since it is freed on the way."""
    stage.record(weights=subject.weights.value, visibility=subject.visibility)
    stage.note(*subject.notes)
    stage.unchecked(*subject.unchecked)
    quantized = backend.precision is not Precision.FP32
    float_file: Path | None = None

    with stage(Stage.CONVERT):
        plugs = plug_holes(subject.model)
        with tracing.traced_lines() as frozen, subject.model.called():
            path = stage.produced(backend.convert(subject.model, subject.example(), case.folder))
        del plugs
        stage.unchecked(*tracing.in_words(frozen))
        if case.save_data:
            save_data(path, subject)
    if quantized and not case.existing:
        with stage(Stage.QUANTIZE), subject.model.called():
            float_file, path = path, stage.produced(backend.quantize(subject, path))
    _release(subject, case)

    with stage(Stage.CHECK, fatal=False):
        if (case.keep or case.save_data or case.existing) and path.is_file():
            stage.record(sha256=sha256(path))
        backend.check(path)

    with stage(Stage.LOAD):
        before_load(path)
        runner = backend.load(path)
        stage.record(file_inputs=runner.inputs, file_outputs=runner.outputs)

    with stage(Stage.RUN):
        ran = run_file(runner, subject, probes=not quantized)

    with stage(Stage.COMPARE):
        if quantized:
            verdict, figures = assess(backend, subject, path, runner, ran, float_file, rebuild)
            stage.record(quantization=figures)
        else:
            verdict = judge_file(subject, ran, rebuild)
        stage.record(probes=verdict.probes)
        if verdict.failing is not None:
            stage.record(failing_input=save_failing_input(subject, verdict.failing, case.folder))
        stage.judged(verdict)
    return ran.ran


def _recognise(
    case: Case, stage: Stages, truth: list[set[int]], subject: Subject, actual: list[list[np.ndarray]]
) -> None:
    scores = ([outputs[0] for outputs in side] for side in (subject.expected, actual))
    counts = labels.recognise(truth, next(scores), next(scores), case.criteria.max_errors)
    stage.record(recognition=counts)
    if (errors := counts.images - counts.converted_correct) > counts.max_errors:
        message = (
            f"the converted model gets {errors} of {counts.images} images wrong and PyTorch "
            f"{counts.images - counts.pytorch_correct}; --max-errors allows {counts.max_errors}"
        )
        stage.fail(Stage.COMPARE, Status.MISMATCH, message)


def _release(subject: Subject, case: Case) -> None:
    """Free the model before the runtime loads its own copy of the weights."""
    if case.model.in_catalogue and not case.target.file:
        # The ONNX optimiser's rules keep the parameters of their last match. Users' code may still need its own.
        for parameter in subject.model.parameters():
            parameter.data = parameter.new_empty(0)
    subject.flat = None
    # torch.export leaves the weights of what it traced in this table.
    tracer = sys.modules.get("torch.fx.experimental.proxy_tensor")
    getattr(tracer, "_FAKE_TENSOR_ID_TO_PROXY_MAP_FOR_EXPORT", {}).clear()
    gc.collect()
    if case.low_memory and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
