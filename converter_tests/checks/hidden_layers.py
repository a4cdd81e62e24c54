"""A pass says in which layers no fault would have shown. If that is half of them, it is no pass."""

from ..core.finding import FindingKind, Severity
from .blind_outputs import ALL_BLIND
from .evidence import Evidence, Observations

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
    "{count} of {total} layers are hidden from the budget, so even a gross fault there may pass: {layers:5}",
)
UNMEASURED = FindingKind(
    "unmeasured-layers",
    Severity.UNCHECKED,
    "whether a fault would show in {count} of {total} layers is unmeasured: {layers:3}",
)
_BETTER_DATA = "Give real inputs with --input, and trained weights or --weights conditioned."
_CLOSER_LOOK = "The budget of noise is too wide for them. Raise --min-snr, or give trained weights and 100 real inputs."


def check_hidden_layers(evidence: Evidence) -> Observations:
    seen = evidence.figures.visibility
    if seen is None or evidence.has_fault:
        return
    exam = evidence.subject.exam
    # Where the task was measured on enough real inputs, a fault that stays hidden does no harm.
    is_vouched_for = exam is not None and exam.decides and exam.has_enough
    # Without its float file, a quantized one is held to a budget, and other checks may still see the fault.
    has_only_budget = evidence.strict is None
    if seen.is_mostly_hidden and not (evidence.has(ALL_BLIND) or is_vouched_for):
        used = [name for name in seen.hidden if name not in seen.unused]
        advice = _CLOSER_LOOK if has_only_budget else _BETTER_DATA
        yield MOSTLY_HIDDEN(count=len(used), total=seen.layers - len(seen.unused), layers=used, advice=advice)
    elif seen.hidden:
        kind = HIDDEN_FROM_BUDGET if has_only_budget else HIDDEN
        yield kind(count=len(seen.hidden), total=seen.layers, layers=list(seen.hidden))
    if seen.unmeasured:
        yield UNMEASURED(count=len(seen.unmeasured), total=seen.layers, layers=list(seen.unmeasured))
