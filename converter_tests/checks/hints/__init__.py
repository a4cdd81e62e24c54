"""What would explain a mismatch. A hint is given only if undoing the difference removes nearly all of the error."""

import functools
import math
from collections.abc import Iterator, Sequence

from ...core.finding import Finding, FindingKind, Severity
from ...core.result import Status
from ...core.verdict import verdict
from ..evidence import Evidence, Observations
from . import inputs, outputs
from .trial import Trial

_OUTPUTS = 3  # the most that get a hint
_REORDERED = 32  # the most outputs whose order is looked into

HINT_SOME_OUTPUTS = FindingKind(
    "hint-some-outputs",
    Severity.CAUSE,
    "if the file is meant to have only some of {outputs}, name those with --outputs",
)
HINT_WITHOUT = FindingKind(
    "hint-without-input",
    Severity.CAUSE,
    'if the file is meant to lack that input, add (without="{inputs}") to the model\'s name',
)
HINT_ORDER = FindingKind("hint-output-order", Severity.CAUSE, "the outputs would match in another order: {moves}{flag}")
NOT_QUANTIZED = FindingKind(
    "not-quantized",
    Severity.NOTE,
    "the error is as small and as widespread as quantizing gives, but the file is float, so it got the strict rule",
)


def find_hints(evidence: Evidence) -> Observations:
    if verdict(evidence.findings) is not Status.MISMATCH or evidence.case.procedure.is_hunt:
        return
    found = list(_hints(evidence))
    yield from found
    if not found and _looks_quantized(evidence):
        yield NOT_QUANTIZED()


def _hints(evidence: Evidence) -> Iterator[Finding]:
    case = evidence.case
    subject = evidence.subject
    count = len(evidence.file.ran[0])
    if count != len(subject.names):
        if count < len(subject.names) and not case.procedure.converts:
            yield HINT_SOME_OUTPUTS(outputs=list(subject.names))
        return
    if evidence.file.lacks and case.model.source.hub:
        yield HINT_WITHOUT(inputs=",".join(subject.input_names[place] for place in evidence.file.lacks))
        return
    trial = Trial(evidence)
    wrong = [index for index in range(count) if not trial.passes(index, trial.expected[index], trial.actual[index])]
    if not wrong or subject.rule.unordered:
        return
    order = _output_order(evidence, trial, wrong)
    if order:
        yield order
        return
    # The built-in converters get the model's own inputs, so only somebody else's file can want others.
    if (case.target.file or not case.procedure.converts) and not subject.state:
        other = next(inputs.other_inputs(evidence, trial), None)
        if other:
            yield other
            return
    for index in wrong[:_OUTPUTS]:
        tests = outputs.Tests(functools.partial(trial.passes, index), functools.partial(trial.explains, index))
        hint = outputs.relation(subject.names[index], trial.expected[index], trial.actual[index], tests)
        if hint:
            yield hint


def _output_order(evidence: Evidence, trial: Trial, wrong: Sequence[int]) -> Finding | None:
    names = evidence.subject.names
    order = list(range(len(names)))
    for index in wrong[:_REORDERED]:
        fitting = (other for other in wrong if trial.explains(index, trial.expected[index], trial.actual[other]))
        order[index] = next(fitting, -1)
    if sorted(order) != list(range(len(order))) or any(order[index] == index for index in wrong):
        return None
    moves = [f"'{names[index]}' is where '{names[order[index]]}' should be" for index in wrong[:_OUTPUTS]]
    flag = ""
    if not evidence.case.procedure.converts:
        flag = f"; give --output-order {','.join(evidence.runner.outputs[place].name for place in order)}"
    return HINT_ORDER(moves=moves, flag=flag)


def _looks_quantized(evidence: Evidence) -> bool:
    """Whether a float file from elsewhere is off nearly everywhere, by about as much as quantizing would be."""
    criteria = evidence.case.criteria
    if evidence.case.procedure.converts or evidence.file.tools.is_reduced or evidence.file.lacks:
        return False
    wrong = [output for output in evidence.figures.outputs if output.problem]
    slight = all((one.relative_error or 1) < 0.1 and 2 * one.mismatched > math.prod(one.shape) for one in wrong)
    return bool(wrong) and slight and criteria.rtol is None and criteria.atol is None
