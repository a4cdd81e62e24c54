"""Whether a pass means anything: the outputs tell inputs apart, and a fault would show in most layers."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..core.files import shown
from ..core.finding import Finding, FindingKind, Raised, Severity
from ..core.result import OutputResult, Result, Stage, Status, Visibility
from .evidence import Evidence, Figures, Observations

ALL_BLIND = FindingKind(
    "all-outputs-blind",
    Severity.BLIND,
    "this comparison could not have failed: every output is empty, NaN, or within the tolerance of zero or of its "
    "value for other inputs. Use trained weights or --weights conditioned, real inputs, or a tighter tolerance.",
)
SOME_BLIND = FindingKind(
    "blind-outputs", Severity.UNCHECKED, "blind outputs, which do not tell the inputs apart: {outputs}"
)


def check_blind_outputs(evidence: Evidence) -> Observations:
    """A comparison that could not have failed is no pass."""
    if evidence.has_fault:
        return
    quantization = evidence.figures.quantization
    yield from blindness(evidence.figures.outputs)
    if quantization and quantization.float_outputs:
        yield from blindness(quantization.float_outputs)


def blindness(outputs: Sequence[OutputResult]) -> Iterator[Finding]:
    blind = [output.name for output in outputs if output.blind]
    if len(blind) == len(outputs):
        yield ALL_BLIND()
    elif blind:
        yield SOME_BLIND(outputs=blind)


MOSTLY_HIDDEN = FindingKind(
    "mostly-hidden",
    Severity.BLIND,
    "this comparison shows too little: even a gross fault would pass in {count} of {total} layers: {layers:5}. "
    "{advice}",
)
HIDDEN = FindingKind(
    "hidden-layers",
    Severity.UNCHECKED,
    "{count} of {total} layers are hidden, so even a gross fault there would pass: {layers:5}",
)
HIDDEN_FROM_BUDGET = FindingKind(
    "hidden-from-budget",
    Severity.UNCHECKED,
    "even a gross fault in {count} of {total} layers would be too small to see beside the noise: {layers:5}",
)
UNMEASURED = FindingKind(
    "unmeasured-layers",
    Severity.UNCHECKED,
    "whether a fault would show in {count} of {total} layers is unmeasured: {layers:3}",
)
_BETTER_DATA = "Give real inputs with --input, and trained weights or --weights conditioned."
_CLOSER_LOOK = "To check them, raise --min-snr, or give trained weights and 100 real inputs."


def check_hidden_layers(evidence: Evidence) -> Observations:
    """If no fault would have shown in half of the layers, it is no pass."""
    seen = evidence.figures.visibility
    if seen is None or evidence.has_fault:
        return
    evaluation = evidence.subject.evaluation
    # Where the task was measured on enough real inputs, a fault that stays hidden does no harm.
    is_vouched_for = evaluation is not None and evaluation.decides and evaluation.has_enough
    # Without its float file, a quantized one is held to a budget, and other checks may still see the fault.
    has_only_budget = evidence.strict is None
    if seen.is_mostly_hidden and not (evidence.has(ALL_BLIND) or is_vouched_for):
        used = [name for name in seen.hidden if name not in seen.unused]
        advice = _CLOSER_LOOK if has_only_budget else _BETTER_DATA
        yield MOSTLY_HIDDEN(count=len(used), total=seen.layers - len(seen.unused), layers=used, advice=advice)


def note_hidden_layers(evidence: Evidence) -> Observations:
    """A pass says in which layers no fault would have shown."""
    seen = evidence.figures.visibility
    if seen is None or evidence.has_fault:
        return
    if seen.hidden and not evidence.has(MOSTLY_HIDDEN):
        kind = HIDDEN_FROM_BUDGET if evidence.strict is None else HIDDEN
        yield kind(count=len(seen.hidden), total=seen.layers, layers=list(seen.hidden))
    if seen.unmeasured:
        yield UNMEASURED(count=len(seen.unmeasured), total=seen.layers, layers=list(seen.unmeasured))


# Weights that may hide a fault are tested again: a conditioned copy of the model is converted and compared too.
#
# What either of the two shows counts as shown. The model's own file stays the case's artifact, whichever fails.

COPY_COMPARED = FindingKind(
    "copy-compared",
    Severity.NOTE,
    "its own weights may hide a fault, so a conditioned copy was converted and compared as well",
)
COPY_BLIND = FindingKind(
    "copy-blind", Severity.NOTE, "its own weights may hide a fault, and a conditioned copy is blind too"
)
COPY_UNBUILT = FindingKind(
    "copy-unbuilt",
    Severity.UNCHECKED,
    "faults that its own weights may hide, since a conditioned copy cannot be built: {error}",
)
COPY_FAILS = FindingKind(
    "copy-fails",
    Severity.CAUSE,
    "its own weights show no fault, but a conditioned copy, which shows more of its layers, fails:",
)
COPY_ERROR = FindingKind("copy-error", Severity.FAULT, "{error}")
COPY_FILE = FindingKind("copy-file", Severity.CAUSE, "the copy's file is {file}")
ONLY_IN_COPY = FindingKind(
    "only-in-copy", Severity.UNCHECKED, "blind with the model's own weights, so only the copy shows anything: {outputs}"
)


def _may_hide_a_fault(evidence: Evidence) -> bool:
    weights = evidence.subject.weights
    visibility = evidence.figures.visibility
    if visibility and visibility.is_mostly_hidden:
        return weights.may_be_conditioned
    shows_little = weights.hide_layers or any(output.blind for output in evidence.figures.outputs)
    return weights.may_be_untrained and shows_little


def check_conditioned_copy(evidence: Evidence) -> Observations:
    """Weights may hide a fault if an output is blind, a layer is faint, or a parameter is all one value.

    Those that are known to be trained get a conditioned copy only if half of the layers are hidden.
    """
    if evidence.test_copy is None or evidence.has_fault or not _may_hide_a_fault(evidence):
        return
    copy = evidence.test_copy()
    if copy.stage is Stage.BUILD:
        yield COPY_UNBUILT(error=copy.message.partition("\n")[0])
    elif copy.status in (Status.PASS, Status.BLIND):
        yield from _merged(evidence.figures, copy)
    else:
        yield from _failure(copy)


def _merged(figures: Figures, copy: Result) -> Observations:
    """An output is blind, and a layer hidden, only if it is so in both. Later checks report what is left."""
    seen = {output.name for output in copy.outputs if not output.blind}
    rescued = [output.name for output in figures.outputs if output.blind and output.name in seen]
    yield Figures(outputs=tuple(replace(one, blind=False) if one.name in rescued else one for one in figures.outputs))
    if not seen:
        yield COPY_BLIND()
        return
    yield Figures(conditioned_copy=copy.status, visibility=_either(figures.visibility, copy.visibility))
    yield COPY_COMPARED()
    if rescued:
        yield ONLY_IN_COPY(outputs=rescued)


def _either(own: Visibility | None, copy: Visibility | None) -> Visibility | None:
    if own is None or copy is None:
        return own
    unseen = {*copy.hidden, *copy.unmeasured}
    hidden = tuple(name for name in own.hidden if name in unseen)
    unmeasured = tuple(name for name in own.unmeasured if name in unseen)
    unused = tuple(name for name in own.unused if name in unseen)
    return Visibility(own.layers, own.layers - len(hidden) - len(unmeasured), hidden, unmeasured, unused)


def _failure(copy: Result) -> Observations:
    yield Figures(conditioned_copy=copy.status, outputs=copy.outputs, failing_input=copy.failing_input)
    yield COPY_FAILS()
    if copy.status is Status.MISMATCH:
        yield from (finding for finding in copy.findings if finding.severity in (Severity.FAULT, Severity.CAUSE))
    else:
        yield COPY_ERROR(raised=Raised(copy.stage or Stage.COMPARE, copy.fault), error=copy.message)
    if copy.artifact:
        yield COPY_FILE(file=shown(copy.artifact))
