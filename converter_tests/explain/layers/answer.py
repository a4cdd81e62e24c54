"""The worker's entry: verifies a file, compares it layer by layer, and puts the culprit into words."""

import functools
import itertools
import traceback
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ...checks import run_checks
from ...checks.evidence import Evidence
from ...checks.hidden_layers import HIDDEN_FROM_BUDGET
from ...checks.hints import NOT_QUANTIZED
from ...checks.reduced.cost import NO_FLOAT_FILE
from ...compare import nearness
from ...core.agreement import Departure, LayerAgreement
from ...core.artifact import Precision
from ...core.errors import describe
from ...core.finding import FindingKind, Severity
from ...core.job import Job
from ...core.result import Culprit, Status
from ...core.trace import Operator
from ...core.verdict import verdict
from ...worker.pipeline import Answer, test_handed_file
from ..parts.blame import blame
from .causes import Causes
from .search import Place, find_places, only_rounds, open_steps, slight_places
from .steps import Replay, Role, Step
from .tensors import FileTensors
from .twins import Matcher, Pairs, Twin

_SLIGHT = 30.0  # dB. A place that is this much nearer than the worst one is not why the file fails
_LOSSY = 10.0  # dB. A quantized layer that keeps less of its result is to blame for a failure
_SPAN = 12  # layers that are listed

LAYER_DEPARTS = FindingKind("layer-departs", Severity.FAULT, "the file departs from PyTorch at {subject}")
NO_DEPARTURE = FindingKind(
    "no-departure", Severity.NOTE, "no layer departs from PyTorch; {count} values on the way were compared"
)
LAYERS_UNSEEN = FindingKind("layers-unseen", Severity.UNCHECKED, "its layers, which could not be compared: {error}")
LAYERS_UNPAIRED = FindingKind(
    "layers-unpaired", Severity.UNCHECKED, "the values of {layers:4}, which were not found in the file"
)


def explain_file(job: Job) -> Answer:
    return test_handed_file(job, check_and_compare_layers)


def check_and_compare_layers(evidence: Evidence) -> None:
    run_checks(evidence)
    try:
        compare_layers(evidence)
    except Exception as error:  # the verdict stands without it
        traceback.print_exc()
        evidence.findings.append(LAYERS_UNSEEN(error=describe(error)))


def compare_layers(evidence: Evidence) -> None:
    """Add each layer's agreement to evidence that has been checked, and the culprit if there is one."""
    weights = functools.partial(evidence.file.tools.inspector.stored_weights, evidence.graph)
    is_float = evidence.graph.precision is Precision.FP32
    fails = evidence.has_fault
    subject = evidence.subject
    place = _worst_input(evidence)
    *_, trace = evidence.traces(range(place + 1) if subject.state else [place])
    calls = [sample.inputs for sample in subject.samples]
    tensors = FileTensors(trace, evidence.graph.precision, () if is_float else weights())
    matcher = Matcher(Replay(subject.model.get(), calls[place], calls[:place]), tensors)
    pairs = matcher.settle({})
    places: list[Place] = []
    # Under the strict rule a pass is the finer test. Under a budget, a wrong layer may pass.
    if not is_float or verdict(evidence.findings) is not Status.PASS:
        places, pairs = find_places(
            matcher, pairs, lambda one: fails and bool(Causes(matcher, one, weights).of_layer())
        )
    if not is_float:
        places += (one for one in slight_places(matcher, pairs) if Causes(matcher, one, weights).of_weighted_layer())
    places = [one for one in places if one.twin.snr_db < one.floor_db]
    noisy = [one for one in places if only_rounds(matcher, one)]
    wrong = [one for one in places if one not in noisy]
    layers = _agreements(matcher, pairs.twins, {one.twin.step for one in wrong})
    evidence.figures.layers = tuple(layers.values())
    unpaired = open_steps(matcher, pairs)
    if wrong:
        worst = min(one.twin.snr_db for one in wrong)
        first = next(one for one in wrong if one.twin.snr_db < max(worst, 0) + _SLIGHT)
        culprit = _culprit(matcher, first, Causes(matcher, first, weights))
        evidence.figures.culprit = _with_others(matcher, culprit, (one for one in wrong if one is not first))
        evidence.findings.append(LAYER_DEPARTS(_words(culprit)))
    elif fails:
        evidence.figures.culprit = (
            _noisiest(matcher, noisy)
            or _lossiest(matcher, pairs, layers)
            or _span(matcher, pairs, unpaired)
            or _runtime(evidence)
        )
    answered = {NO_FLOAT_FILE.code, *([NOT_QUANTIZED.code] if wrong else [])}
    if evidence.has(HIDDEN_FROM_BUDGET) and not unpaired:  # they are not hidden from this comparison
        answered.add(HIDDEN_FROM_BUDGET.code)
        evidence.figures.visibility = None
    evidence.findings[:] = [one for one in evidence.findings if one.code not in answered]
    if evidence.figures.culprit:
        return
    if unpaired:
        evidence.findings.append(LAYERS_UNPAIRED(layers=_names(_layers(matcher, unpaired))[:50]))
    else:
        evidence.findings.append(NO_DEPARTURE(count=len(layers)))


def _worst_input(evidence: Evidence) -> int:
    failing = evidence.figures.failing_input
    wrong = [output.sample for output in evidence.figures.outputs if output.problem]
    place = failing.sample if failing else next(iter(wrong), 0)
    return place if evidence.file.outputs[place] is not None else 0


def _agreements(matcher: Matcher, twins: Mapping[int, Twin], wrong: set[int]) -> dict[int, LayerAgreement]:
    steps = matcher.replay.steps
    keys = {twin.key for twin in twins.values()}
    found = {}

    def visit(number: int, value: np.ndarray) -> np.ndarray | None:
        if number not in twins:
            return None
        actual = matcher.values(twins[number])
        step = _named(matcher, matcher.replay.between(twins, number))
        if step.role not in (Role.MOVES, Role.OUTPUT) or number in wrong:
            operators = _computing(matcher.tensors.operators_to(twins[number].key, keys))
            file_op = operators[0].op if operators and steps[number].role is not Role.INPUT else ""
            snr = round(nearness.snr(value, actual), 1)
            found[number] = LayerAgreement(step.module, step.op, file_op, snr, number in wrong)
        return actual

    matcher.replay.run(visit)
    return found


def _computing(operators: Sequence[Operator]) -> list[Operator]:
    return [one for one in operators if not one.only_moves] or list(operators)


def _layers(matcher: Matcher, numbers: Sequence[int]) -> list[Step]:
    steps = [matcher.replay.steps[number] for number in numbers]
    return [step for step in steps if step.role in (Role.WEIGHTED, Role.OTHER)] or steps


def _named(matcher: Matcher, numbers: Sequence[int]) -> Step:
    """Return the step after which some steps are named: the one with weights, or else the first."""
    steps = _layers(matcher, numbers)
    return next((step for step in steps if step.role is Role.WEIGHTED), steps[0])


def _culprit(matcher: Matcher, place: Place, causes: Causes) -> Culprit:
    steps = _layers(matcher, place.steps)
    cause = causes.of_last_step()
    if cause:
        steps = [matcher.replay.steps[place.twin.step]]
    culprit = _at(steps, place.operators, cause or causes.of_layer(), place.is_confirmed)
    error = f"given the same input, the two results have an SNR of {place.twin.snr_db:.1f} dB"
    notes: tuple[str, ...] = ()
    if not culprit.cause and matcher.tensors.is_in_pieces(place.operators):
        notes = ("it takes several operators that each round their result, which may be the whole cause",)
    return replace(culprit, error=error, blame="converter", notes=notes)


def _at(steps: Sequence[Step], operators: Sequence[Operator], cause: str, is_confirmed: bool) -> Culprit:
    weighted = [step for step in steps if step.role is Role.WEIGHTED]
    step = (weighted or steps)[0]
    are_one = len(_computing(operators)) == 1 or len({(one.module, one.source) for one in steps}) == 1
    folded = [one for one in steps if weighted and "batch_norm" in one.op]
    is_exact = len(steps) - len(folded) == 1 or (are_one and len({one.module for one in weighted}) <= 1)
    module = step.module
    if not is_exact:
        step = steps[0]
        levels = zip(*(one.module.split(".") for one in steps), strict=False)
        module = ".".join(names[0] for names in itertools.takewhile(lambda names: len(set(names)) == 1, levels))
    file_ops = [f"{one.op}, which writes tensor {one.outputs[0]}" for one in _computing(operators)]
    departure = Departure(_shortened(_names(steps)), _shortened(file_ops), is_exact, is_confirmed)
    return Culprit(module, (step.op,) if is_exact else (), source=step.source, cause=cause, departure=departure)


def _names(steps: Sequence[Step]) -> list[str]:
    return list(dict.fromkeys(map(str, steps)))


def _shortened(items: Sequence[str]) -> tuple[str, ...]:
    if len(items) <= _SPAN:
        return tuple(items)
    return *items[: _SPAN - 2], f"{len(items) - _SPAN + 1} more", items[-1]


def _words(culprit: Culprit) -> str:
    assert culprit.departure
    layers = culprit.departure.layers
    if culprit.departure.is_exact:
        return f"{culprit.module or 'forward'} ({culprit.ops[0]})"
    return f"a layer from {layers[0]} to {layers[-1]}"


def _with_others(matcher: Matcher, culprit: Culprit, places: Iterable[Place]) -> Culprit:
    assert culprit.departure
    others = _names([_named(matcher, one.steps) for one in places])
    return replace(culprit, departure=replace(culprit.departure, others=tuple(others)))


def _noisiest(matcher: Matcher, places: Sequence[Place]) -> Culprit | None:
    """Return the worst of the layers that depart only by their rounding."""
    if not places:
        return None
    worst, *others = sorted(places, key=lambda one: one.twin.snr_db)
    cause = "its weights or inputs are rounded too coarsely. Quantize it per channel, or keep it in float"
    culprit = _at(_layers(matcher, worst.steps), worst.operators, cause, True)
    error = f"rounding leaves an SNR of {worst.twin.snr_db:.1f} dB"
    return _with_others(matcher, replace(culprit, error=error, blame="precision"), others)


def _lossiest(matcher: Matcher, pairs: Pairs, layers: Mapping[int, LayerAgreement]) -> Culprit | None:
    """Return the first layer that computes rightly, but whose range or step loses most of its result."""
    for number, layer in layers.items():
        twin = pairs.twins[number]
        grid = matcher.tensors.grids.get(twin.key)
        if grid and layer.snr_db < _LOSSY:
            values = nearness.without_masks(matcher.capture(pairs.twins, [number])[number])
            cause = (
                f"its values run from {values.min():.3g} to {values.max():.3g}, and the file holds {grid.low:.3g} to "
                f"{grid.high:.3g} in steps of {grid.step:.3g}. Calibrate it on inputs like these, or keep it in float"
            )
            steps = _layers(matcher, matcher.replay.between(pairs.twins, number))
            culprit = _at(steps, matcher.tensors.operators_to(twin.key, pairs.keys), cause, True)
            return replace(culprit, error=f"rounding leaves an SNR of {layer.snr_db:.1f} dB", blame="precision")
    return None


def _span(matcher: Matcher, pairs: Pairs, unpaired: Sequence[int]) -> Culprit | None:
    """Return the layers that no later value vouches for."""
    later = matcher.replay.ancestors(pairs.twins)
    unpaired = [number for number in unpaired if number not in later]
    if not unpaired:
        return None
    settled = matcher.tensors.ancestors(pairs.keys)
    operators = list(dict.fromkeys(one for key, one in matcher.tensors.makers.items() if key not in settled))
    culprit = _at(_layers(matcher, unpaired), operators, "", is_confirmed=False)
    return replace(culprit, error="no value from there on is found in the file")


def _runtime(evidence: Evidence) -> Culprit | None:
    """Every layer is right as it was traced, which is without the runtime's optimisations."""
    found = blame(evidence.file.tools, evidence.subject, evidence.file.artifact) if evidence.strict else None
    if found is None or found.blame != "runtime":
        return None
    return replace(found, departure=Departure((), (), is_exact=False, is_confirmed=True))
