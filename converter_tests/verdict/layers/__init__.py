"""Each layer of a file from elsewhere computes what PyTorch's does. Layers are paired by their values, not by names.

A budget of noise can hide a missing bias or activation, so every quantized file from elsewhere gets this check.
`explain` gives it to any file, and also gets the culprit.

PyTorch's operators are `steps`, and `pairing` finds the file's tensor for each. `search` finds where the
pairs end, `causes` says what is wrong there, and `culprit` puts it into words.
"""

import traceback
from dataclasses import replace

from ...core.errors import describe
from ...core.finding import FindingKind, Severity
from ..blindness import MOSTLY_HIDDEN
from ..evidence import Evidence, Figures, Observations
from .culprit import Comparison, in_words

_INPUTS = 3  # since a fault such as ReLU6 for ReLU shows on some inputs only

LAYER_DEPARTS = FindingKind("layer-departs", Severity.FAULT, "the file departs from PyTorch at {subject}{cause}")
NO_DEPARTURE = FindingKind(
    "no-departure", Severity.NOTE, "no layer departs from PyTorch; {count} values on the way were compared"
)
LAYERS_UNSEEN = FindingKind("layers-unseen", Severity.UNCHECKED, "its layers, which could not be compared: {error}")
LAYERS_UNPAIRED = FindingKind(
    "layers-unpaired", Severity.UNCHECKED, "the values of {layers:4}, which were not found in the file"
)


def _explains(evidence: Evidence) -> bool:
    return evidence.case.existing is not None and evidence.case.existing.by_layer


def check_layers(evidence: Evidence) -> Observations:
    has_only_budget = evidence.judges_quantized and evidence.strict is None
    can_look = evidence.file.tools.flow.runtime.shows_layers
    if not (_explains(evidence) or (has_only_budget and can_look and not evidence.has_fault)):
        return
    try:
        comparison = _compared(evidence)
        culprit = comparison.culprit
        if _explains(evidence):
            yield Figures(layers=tuple(comparison.agreements.values()), culprit=culprit)
    except Exception as error:  # not every model can be replayed, and the other checks stand without this one
        traceback.print_exc()
        yield LAYERS_UNSEEN(error=describe(error))
        return
    seen = evidence.figures.visibility
    may_pass = not (evidence.has_fault or evidence.has(MOSTLY_HIDDEN))
    if seen and seen.hidden and evidence.strict is None and may_pass and not comparison.unpaired:
        # What is hidden from the budget was not hidden from this check.
        yield Figures(visibility=replace(seen, visible=seen.visible + len(seen.hidden), hidden=(), unused=()))
    if culprit and comparison.wrong:
        cause = f": {culprit.cause}" if culprit.cause and not _explains(evidence) else ""
        yield LAYER_DEPARTS(in_words(culprit), cause=cause)
    elif not culprit and comparison.unpaired:
        yield LAYERS_UNPAIRED(layers=comparison.unpaired_layers[:50])
    elif not culprit:
        yield NO_DEPARTURE(count=len(comparison.pairs.twins))


def _compared(evidence: Evidence) -> Comparison:
    """Return the comparison on the input that fails. Otherwise it is the first on which not every layer agrees."""
    outputs = sorted(evidence.figures.outputs, key=lambda output: not output.problem)
    failing = evidence.figures.failing_input
    places = [failing.sample] if failing and evidence.file.outputs[failing.sample] is not None else []
    places += [one.sample for one in outputs[:1] if evidence.file.outputs[one.sample] is not None]
    places += [0, len(evidence.subject.ordinary) - 1]
    count = 1 if evidence.has_fault or evidence.strict else _INPUTS
    places = list(dict.fromkeys(places))[:count]
    for place in places:
        comparison = Comparison(evidence, place)
        if comparison.wrong or comparison.unpaired:  # the search for a place is slow, so it is not made on each
            break
    other = next((one for one in places if one != place), None)
    culprit = comparison.culprit
    # Chance can bring a noisy layer under its floor. A fault is gross and has a cause, or shows on other inputs too.
    if other is not None and culprit and not (culprit.cause and comparison.is_gross):
        again = Comparison(evidence, other).culprit
        if again is None or again.module != culprit.module:
            comparison.leave_open()
    return comparison
