"""One case, from model to result: build, convert, quantize, check, load, run, compare. It runs in a worker.

Every case goes through `run_case`. Its `Origin` makes the file for `run`, and takes the given one for `verify`.
What is compared, and how, is the list in `verdict`.
"""

import contextlib
import functools
import shutil
from collections.abc import Callable, Iterator
from dataclasses import replace

from ..core import resources
from ..core.artifact import Arithmetic, Artifact, Precision
from ..core.case import Job
from ..core.files import contents_digest, digest, sha256, write_text
from ..core.finding import Finding, FindingKind, Severity
from ..core.model_settings import Weights
from ..core.ownership import case_files
from ..core.result import FLOAT_FILE_RIGHT, Result, Stage, Status, not_compared
from ..core.status import with_findings
from ..model.fingerprint import fingerprint
from ..model.subject import Subject
from ..sources import user_code
from ..targets.interface import Model
from ..targets.wiring import Runner, connect
from ..verdict import run_checks
from ..verdict.blindness import COPY_COMPARED
from ..verdict.evidence import Evidence, Figures, open_and_run, run_file
from ..verdict.strict import judge_file
from . import building, process
from .converted import Converted, unchanged
from .external import ExternalFile
from .origin import Origin, toolchain_for
from .saved_data import DATA_SAVED, save_data, save_for_app
from .screening import is_far_off, screened
from .stages import Stages

JobAnswer = tuple[Result, tuple[str, ...]]  # a result, and the user's Python files that it depends on
Build = Callable[[Job, Stages], tuple[Origin, Subject]]  # the first stage: where the file comes from, and its reference
Compare = Callable[[Evidence], None]

WEIGHTS_BESIDE = FindingKind(
    "weights-beside", Severity.NOTE, "its weights are in {subject}, so keep the two together; that has sha256 {sha256}"
)


def answer_job(job: Job) -> JobAnswer:
    """The worker's entry for `run`."""
    return measured(lambda: run_case(job))


def measured(run: Callable[[], Result]) -> JobAnswer:
    """Add to a result what the parent needs to schedule and to resume its case."""
    resources.forget_peak()
    result = run()
    if not result.cached:
        result = replace(result, peak_memory=max(resources.peak_memory() or 0, result.peak_memory or 0) or None)
    return result, user_code.loaded_files()


def build_case(job: Job, stages: Stages, prepare: Callable[[Model], Model] = unchanged) -> tuple[Origin, Subject]:
    case = job.case
    origin: Origin
    if case.existing:
        origin = external = ExternalFile.of(case)
        subject = building.build(case, origin, defers_probes=origin.has_float_file)
        if external.is_float_after_all(subject):
            origin = replace(external, tools=replace(external.tools, precision=Precision.FP32))
            subject = building.build(case, origin)
    else:
        origin = Converted(job, toolchain_for(case), prepare=prepare)
        subject = building.build(case, origin)
        # The parent can tell whether a zoo model has changed, and a user's own target never resumes.
        if not (case.self_contained or case.target.file):
            stages.record(fingerprint=fingerprint(subject))
    _describe(job, subject, stages)
    return origin, subject


def run_case(job: Job, build: Build = build_case, compare: Compare = run_checks, known: Result | None = None) -> Result:
    """Take a case through its stages, until they end or one fails. `known` is what even a crash should report."""
    stages = Stages(not_compared(*job.case.key) if known is None else known)
    with stages.until_one_fails():
        with stages(Stage.BUILD):
            origin, subject = build(job, stages)
        if job.case.model.in_catalogue:
            stages.end_if_unchanged(job.earlier_pass)
        artifact = origin.supply(subject, stages)
        if stages.result.fingerprint and not job.case.model.in_catalogue:
            # A user's code may read anything while it is exported, so only the file shows that nothing has changed.
            stages.record(fingerprint=digest(stages.result.fingerprint, contents_digest(case_files(job.folder))))
            stages.end_if_unchanged(job.earlier_pass)
        try:
            _test_file(job, origin, subject, artifact, stages, compare)
        finally:
            if stages.has_failed and not (stages.result.quantization or stages.result.wrong_call):
                stages.add(_judge_float_file(origin, subject, artifact))
    return stages.result


def _judge_float_file(origin: Origin, subject: Subject, artifact: Artifact) -> Iterator[Finding]:
    """Where a quantized file does not even run, this says whether the converter or the quantizer is to blame."""
    if artifact.unquantized is None:
        return
    with contextlib.suppress(Exception):
        if not judge_file(subject, open_and_run(origin.tools.baseline, artifact.unquantized, subject)).has_fault:
            yield FLOAT_FILE_RIGHT(artifact.unquantized.path.name)


def _test_file(
    job: Job, origin: Origin, subject: Subject, artifact: Artifact, stages: Stages, compare: Compare
) -> None:
    tools = origin.tools
    with stages(Stage.CHECK, fatal=False):
        if job.keeps_files and artifact.path.is_file():
            stages.record(sha256=sha256(artifact.path))
        tools.check(artifact)
        for part in tools.weights_beside(artifact) if stages.result.sha256 else ():
            stages.add([WEIGHTS_BESIDE(part.name, sha256=sha256(part))])

    with contextlib.ExitStack() as open_files:
        with stages(Stage.LOAD):
            file = open_files.enter_context(tools.open(artifact))
            artifact = origin.paired(file, artifact)
            runner = connect(file, artifact)
            stages.record(file_inputs=runner.inputs, file_outputs=runner.outputs, gpu=file.gpu)

        def compared(subject: Subject) -> Evidence:
            with stages(Stage.RUN):
                evidence = _gather_evidence(job, origin, screened(subject, tools, artifact, runner), artifact, runner)
                if job.case.procedure.converts and not (tools.is_reduced or stages.has_failed):
                    evidence.test_copy = functools.partial(_test_copy, job, origin)
                evidence.counted = process.counted
            with stages(Stage.COMPARE):
                compare(evidence)
            return evidence

        # A file that is far off on its first input needs no probes, unless the checks excuse that after all.
        with stages(Stage.RUN):
            looks_wrong = subject.complete is not None and is_far_off(subject, runner)
        evidence = compared(subject) if looks_wrong else None
        if evidence is None or not evidence.has_fault:
            evidence = compared(_completed(subject, stages))

        with stages(Stage.COMPARE):
            stages.record(**evidence.figures.measured)
            stages.conclude(evidence.findings)
            # An app's data helps to debug a failure too. ONNX test data has no way to say that its file failed.
            if job.save_data and artifact.suffix == ".tflite":
                stages.record(artifact=str(save_for_app(evidence, stages.result.status)))
                stages.add([DATA_SAVED("test_data, which has a README.md")])
            elif job.save_data and stages.result.status is Status.PASS:
                save_data(artifact, evidence.subject, evidence.file.ran)


def _completed(subject: Subject, stages: Stages) -> Subject:
    if subject.complete is None:
        return subject
    with stages(Stage.BUILD):
        whole = subject.complete()
        stages.record(visibility=whole.visibility)
        stages.add(whole.findings[len(subject.findings) :])
    return whole


def _gather_evidence(job: Job, origin: Origin, subject: Subject, artifact: Artifact, runner: Runner) -> Evidence:
    """Run the file on the samples. In reduced precision, also run what it is to be set against."""
    tools = origin.tools
    figures = Figures(visibility=subject.visibility)
    if not tools.is_reduced:
        file = run_file(tools, artifact, runner, subject)
        return Evidence(job.case, job.folder, subject, file, runner, strict=file, figures=figures)
    # A probe may leave the ranges of reduced precision, so it goes to the float file where there is one.
    # Float16 is mostly emulated here, so its time says nothing.
    is_timed = tools.arithmetic is Arithmetic.FLOAT32
    file = run_file(tools, artifact, runner, subject, probes=not origin.has_float_file, timed=is_timed)
    is_quantized = artifact.precision is not Precision.FP32
    float_file = artifact.unquantized if is_quantized else artifact
    strict = None if float_file is None else open_and_run(tools.baseline, float_file, subject, timed=is_quantized)
    on_cpu = None
    if is_quantized and tools.baseline != tools:
        on_cpu = open_and_run(tools.baseline, artifact, subject, probes=False)
    return Evidence(job.case, job.folder, subject, file, runner, strict, on_cpu, figures=figures)


def _describe(job: Job, subject: Subject, stages: Stages) -> None:
    """Record what the build stage has shown, which holds however the case ends."""
    checkpoint = job.case.recipe.checkpoint
    stages.record(
        weights=subject.weights.kind.value,
        visibility=subject.visibility,
        checkpoint=str(checkpoint) if checkpoint else None,
    )
    stages.add(subject.findings)
    if subject.source:
        write_text(job.folder / "model.py", subject.source)


def _test_copy(job: Job, origin: Origin) -> Result:
    """Test the case again with weights that show every layer. Its files stay only if it fails."""
    case = replace(
        job.case, recipe=replace(job.case.recipe, weights=Weights.CONDITIONED, labels="", task=(), decode=None)
    )
    copy = Job(case, job.folder / "conditioned-copy", low_memory=job.low_memory)
    copy.folder.mkdir()
    build = functools.partial(build_case, prepare=origin.prepare if isinstance(origin, Converted) else unchanged)
    result = run_case(copy, build, known=with_findings(not_compared(*case.key), [COPY_COMPARED()]))
    if result.stage is Stage.BUILD or result.status in (Status.PASS, Status.BLIND):
        shutil.rmtree(copy.folder)
    return result
