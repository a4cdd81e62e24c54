"""The checks of a float file, which must compute what PyTorch does on every input and probe, up to rounding."""

import functools
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..compare import metrics, rows
from ..compare.output import Defect, Difference, compare_output
from ..compare.strict import Rerunner, StrictComparison, compare_strictly, no_reruns
from ..compare.tolerance import Reach, Rerun, Rule
from ..core.errors import CaseError, describe, fault_of
from ..core.finding import Finding, FindingKind, Raised, Severity
from ..core.result import Stage, Status
from ..core.sample import Outputs, Sample
from ..core.status import verdict
from ..inputs.probes import changing_probe
from ..model.flat import Flat
from ..model.rounding.reruns import reruns
from ..model.subject import Subject
from .differences import Judgement, figures_of, finding_of, wrong_count
from .evidence import Evidence, Figures, FileRun, Observations, open_and_run

# What the strict rule has to say, from the numbers of `compare.strict`.

_NEAR = 10  # tolerances, within which a mismatch may still be rounding

ON_A_PROBE = FindingKind("on-a-probe", Severity.CAUSE, "matches on your inputs; differs {input}")
ROUNDING_UNKNOWN = FindingKind(
    "rounding-unknown", Severity.CAUSE, "rounding may be the cause, which could not be checked: {error}"
)
NEAR_MISS = FindingKind(
    "near-miss",
    Severity.CAUSE,
    "the difference is small: it is a slight fault, or rounding that goes further than PyTorch's own. "
    "If your app can bear it, accept it with --rtol and --atol",
)
ROWS_IN_ORDER = FindingKind(
    "rows-in-order",
    Severity.CAUSE,
    "{outputs} was compared in order, since its rows could lie along either axis: set `row_axis`",
)
EXCUSED = FindingKind(
    "excused",
    Severity.NOTE,
    "{subject}: {count} of {size} values differ, but rounding or the order of ties moves them as far in PyTorch, "
    "so their tolerance was widened",
)
_UNSTABLE = "PyTorch's own result is unstable {inputs:3}, so that shows nothing"
UNSTABLE_INPUTS = FindingKind("unstable-inputs", Severity.UNCHECKED, _UNSTABLE)
UNSTABLE_PROBES = FindingKind("unstable-probes", Severity.UNCHECKED, _UNSTABLE)
UNDEFINED_ROWS = FindingKind(
    "undefined-rows", Severity.UNCHECKED, "positions with nothing to attend to, whose values are undefined, {inputs:;}"
)
NAN_SPREADS = FindingKind(
    "nan-spreads",
    Severity.UNCHECKED,
    "the other positions too {inputs:;}: there the file makes the undefined ones NaN, which spreads to the rest. "
    "Never give it such an input",
)


def judge(
    names: Sequence[str],
    samples: Sequence[Sample],
    actual: Sequence[Outputs | None],
    rule: Rule,
    rerun: Rerunner = no_reruns,
) -> Judgement:
    """The arguments are those of `compare_strictly`."""
    count = wrong_count(names, (outputs for outputs in actual if outputs is not None))
    if count:
        return Judgement([count])
    comparison = compare_strictly(names, samples, actual, rule, rerun)
    shown = [place for place, outputs in enumerate(actual) if outputs is not None and place not in comparison.unstable]
    probes = tuple(samples[place].label for place in shown if samples[place].is_probe)
    if comparison.failing is None:
        outputs = tuple(difference.figures for difference in comparison.outputs)
        return Judgement(list(_limits_of_pass(comparison, samples)), outputs, probes=probes)

    sample = samples[comparison.failing]
    faults = [finding_of(difference, "" if sample.is_probe else sample.label) for difference in comparison.outputs]
    findings = [ON_A_PROBE(input=sample.label)] if sample.is_probe else []
    findings += filter(None, faults)
    findings += _rounding_as_cause(comparison)
    doubtful = rows.in_doubt(names, sample.expected, rule)
    if doubtful:
        findings.append(ROWS_IN_ORDER(outputs=doubtful))
    return Judgement(findings, tuple(map(figures_of, comparison.outputs, faults)), comparison.failing, probes)


def _limits_of_pass(comparison: StrictComparison, samples: Sequence[Sample]) -> Iterator[Finding]:
    for difference in comparison.outputs:
        if difference.figures.excused:
            yield EXCUSED(difference.figures.name, count=difference.figures.excused, size=difference.expected.size)
    unstable = [samples[place] for place in comparison.unstable]
    by_kind = {
        UNSTABLE_INPUTS: [sample for sample in unstable if not sample.is_probe],
        UNSTABLE_PROBES: [sample for sample in unstable if sample.is_probe],
        UNDEFINED_ROWS: [samples[place] for place in comparison.undefined],
        NAN_SPREADS: [samples[place] for place in comparison.spread],
    }
    for kind, chosen in by_kind.items():
        if chosen:
            yield kind(inputs=[sample.label for sample in chosen])


def _rounding_as_cause(comparison: StrictComparison) -> list[Finding]:
    """Return a word about rounding, where it cannot be ruled out."""
    wrong = [difference for difference in comparison.outputs if difference.defect]
    if any(difference.defect is not Defect.VALUES for difference in wrong):
        return []
    if comparison.doubt:
        return [ROUNDING_UNKNOWN(error=comparison.doubt)]
    return [NEAR_MISS()] if all(map(_is_slight, wrong)) else []


def _is_slight(difference: Difference) -> bool:
    if difference.figures.in_tolerances is None:  # they are integers
        return difference.figures.mismatched * 100 <= difference.expected.size
    return difference.figures.in_tolerances < _NEAR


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
    """A float file's outputs are PyTorch's on every input and every probe, up to rounding."""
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
    """Hold one run to the strict rule."""
    return with_error(
        subject, file, judge(subject.names, subject.samples, file.outputs, subject.rule, rerunner(subject))
    )


def rerunner(subject: Subject) -> Rerunner:
    """The model is built again only if something differs."""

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

    def rerun(sample: Sample, actual: Outputs) -> Iterator[Rerun | Reach]:
        before = subject.samples[: subject.samples.index(sample)] if subject.state else ()
        print(f"asking PyTorch whether rounding explains the difference {sample.label}", flush=True)
        try:
            yield from reruns(same_model(), sample, before, actual)
        except Exception as error:  # the mismatch stands, and says that this could not be asked
            raise CaseError(describe(error)) from error

    return rerun


def with_error(subject: Subject, file: FileRun, judgement: Judgement) -> Judgement:
    """Add the error that the file raised on a probe, unless it was wrong before it came to that."""
    if file.error is None or judgement.has_fault:
        return judgement
    place, error = file.error
    raised = Raised(Stage.RUN, fault_of(error))
    finding = FILE_RAISES(raised=raised, input=subject.samples[place].label, error=describe(error))
    return replace(judgement, findings=[*judgement.findings, finding], failing=place)


RIGHT_ON_CPU = FindingKind("right-on-cpu", Severity.CAUSE, "the same file is right on the CPU")
WRONG_ON_CPU = FindingKind("wrong-on-cpu", Severity.CAUSE, "the same file is wrong on the CPU too")
FAILS_ON_CPU = FindingKind("fails-on-cpu", Severity.CAUSE, "the same file fails on the CPU: {error}")


def check_gpu_against_cpu(evidence: Evidence) -> Observations:
    """Where a float file fails the strict rule on a GPU, this says whether the file or the GPU is at fault."""
    strict = evidence.strict
    if strict is None or strict.tools.on_cpu == strict.tools or verdict(evidence.findings) is not Status.MISMATCH:
        return
    try:
        on_cpu = open_and_run(strict.tools.on_cpu, strict.artifact, evidence.subject)
    except Exception as error:
        traceback.print_exc()
        yield FAILS_ON_CPU(error=describe(error))
    else:
        yield WRONG_ON_CPU() if judge_file(evidence.subject, on_cpu).has_fault else RIGHT_ON_CPU()


INPUT_LOST = FindingKind(
    "input-lost", Severity.FAULT, "the file has no input `{subject}`, but PyTorch's output changes {input}"
)
INPUT_UNREAD = FindingKind(
    "input-unread", Severity.NOTE, "the file has no input {inputs}, which did not change PyTorch's output either"
)


def check_lacking_inputs(evidence: Evidence) -> Observations:
    """A converter may drop an input that the model never reads, and no other."""
    if not evidence.file.lacks:
        return
    subject = evidence.subject
    calls = [sample.inputs for sample in subject.ordinary]
    unread = []
    for position in evidence.file.lacks:
        name = subject.input_names[position]
        probe = changing_probe(subject.model.get(), calls, position)
        if probe is None:
            unread.append(f"`{name}`")
        else:
            yield INPUT_LOST(name, input=probe.label)
    if unread:
        yield INPUT_UNREAD(inputs=unread)
