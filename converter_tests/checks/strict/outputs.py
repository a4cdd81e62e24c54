"""A float file's outputs are PyTorch's on every input and every probe, up to rounding."""

import functools
from collections.abc import Iterator
from dataclasses import replace

from ...compare import metrics
from ...compare.leeway import Rerun
from ...compare.output import compare_output
from ...compare.strict import Outputs
from ...core.errors import CaseError, describe, fault_of
from ...core.finding import FindingKind, Raised, Severity
from ...core.result import Stage
from ...model.flat import Flat
from ...model.rounding.reruns import reruns
from ...model.subject import Subject
from ..differences import Judgement
from ..evidence import Evidence, Figures, Observations
from ..file_run import FileRun
from .rule import judge

BEFORE_QUANTIZATION = FindingKind(
    "before-quantization", Severity.CAUSE, "before quantization, in {file}, it is already wrong"
)
IN_FLOAT32 = FindingKind("in-float32-too", Severity.CAUSE, "in float32 too, it is wrong")
FILE_RAISES = FindingKind("file-raises", Severity.FAULT, "matches on your inputs; the file fails {input}\n{error}")
FORGETS_STATE = FindingKind(
    "forgets-state",
    Severity.CAUSE,
    "the model keeps state in {state}, which the file forgets or gets wrong between calls",
)
AFTER_EARLIER_CALLS = FindingKind(
    "after-earlier-calls",
    Severity.CAUSE,
    "that was call {call} of a sequence, and the model keeps state in {state}, so earlier calls may be the cause",
)
PROBE_MAY_NOT_APPLY = FindingKind(
    "probe-may-not-apply",
    Severity.CAUSE,
    "if your inputs can never be like that, give --no-probes (the setting `probes = false`)",
)


def check_outputs(evidence: Evidence) -> Observations:
    strict = evidence.strict
    if strict is None:
        return
    judgement = judge_file(evidence.subject, strict)
    yield Figures(outputs=judgement.outputs, probes=judgement.probes)
    if judgement.has_fault and strict is not evidence.file:
        is_same_file = strict.artifact is evidence.file.artifact
        yield IN_FLOAT32() if is_same_file else BEFORE_QUANTIZATION(file=strict.artifact.path.name)
    yield from with_context(evidence, judgement)


def with_context(evidence: Evidence, judgement: Judgement) -> Observations:
    """Yield a judgement's findings, with what the user should know of the failing input. That input is saved."""
    place = judgement.failing
    if place is None:
        yield from judgement.findings
        return
    yield Figures(failing_input=evidence.save_failing_input(place))
    state = list(evidence.subject.state)
    is_probe = evidence.subject.samples[place].is_probe
    if state and place and not is_probe:
        yield FORGETS_STATE(state=state)
    yield from judgement.findings
    if state and is_probe:
        yield AFTER_EARLIER_CALLS(call=place + 1, state=state)
    if is_probe and not evidence.file.lacks:
        yield PROBE_MAY_NOT_APPLY()


def judge_file(subject: Subject, file: FileRun) -> Judgement:
    """Hold one run to the strict rule. The model is built again only if something differs."""

    @functools.cache
    def same_model() -> Flat:
        """How another model rounds says nothing about this one."""
        model = subject.model.get()
        loose = replace(subject.rule, rtol=0.1, atol=None)
        first = subject.samples[0]
        for expected, again in zip(first.expected, model.evaluate(first.inputs), strict=True):
            differing = compare_output("", expected, again, loose).figures.mismatched
            if metrics.is_float(expected) and 2 * differing > expected.size:
                raise CaseError("building the model again gives other outputs")
        return model

    def rerun(place: int, actual: Outputs) -> Iterator[Rerun]:
        sample = subject.samples[place]
        print(f"asking PyTorch whether rounding explains the difference {sample.words}", flush=True)
        try:
            yield from reruns(same_model(), sample, subject.samples[:place], actual)
        except Exception as error:  # the mismatch stands, and says that this could not be asked
            raise CaseError(describe(error)) from error

    return with_error(subject, file, judge(subject.names, subject.samples, file.outputs, subject.rule, rerun))


def with_error(subject: Subject, file: FileRun, judgement: Judgement) -> Judgement:
    """Add the error that the file raised on a probe, unless it was wrong before it came to that."""
    if file.error is None or judgement.has_fault:
        return judgement
    place, error = file.error
    raised = Raised(Stage.RUN, fault_of(error))
    finding = FILE_RAISES(raised=raised, input=subject.samples[place].words, error=describe(error))
    return replace(judgement, findings=[*judgement.findings, finding], failing=place)
