"""Compares a file with PyTorch layer by layer on one input, and puts the culprit into words."""

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ...core.artifact import Precision
from ...core.result import Culprit, Departure, LayerAgreement, Status
from ...core.status import verdict
from ...core.trace import Operator
from ..evidence import Evidence
from . import nearness
from .causes import Causes
from .pairing import FileTensors, Matcher, Pairs, Twin
from .search import (
    Place,
    find_places,
    first_not_finite,
    float_places,
    is_equalised,
    only_rounds,
    open_steps,
    slight_places,
)
from .steps import RecordedStep, Replay, Role

_SLIGHT = 30.0  # dB. A place that is this much nearer than the worst one is not why the file fails
_LOSSY = 10.0  # dB. A quantized layer that keeps less of its result is to blame for a failure
_GROSS = 20.0  # dB
_SPAN = 12  # layers that are listed


class Comparison:
    def __init__(self, evidence: Evidence, place: int) -> None:
        """`place` is that of the sample. The evidence has had the other checks."""
        self._weights = evidence.graph.stored_weights
        self._fails = evidence.has_fault
        is_float = evidence.graph.precision is Precision.FP32
        subject = evidence.subject
        *_, trace = evidence.traces(range(place + 1) if subject.state else [place])
        calls = [sample.inputs for sample in subject.samples]
        tensors = FileTensors(trace, evidence.graph.precision, () if is_float else self._weights())
        self._matcher = matcher = Matcher(Replay(subject.model.get(), calls[place], calls[:place]), tensors)
        self.pairs = matcher.settle({})
        places = list(first_not_finite(matcher, self.pairs)) if self._fails else []
        # Under the strict rule a pass is the finer test. Under a budget, a wrong layer may pass.
        if not places and (not is_float or verdict(evidence.findings) is not Status.PASS):
            places, self.pairs = find_places(
                matcher, self.pairs, lambda one: self._fails and bool(self._causes(one).of_layer())
            )
        if not is_float:
            places += (one for one in slight_places(matcher, self.pairs) if self._causes(one).of_weighted_layer())
            places += float_places(matcher, self.pairs)
        places = [one for one in places if one.twin.snr_db < one.floor_db]
        equalised = [one for one in places if not is_float and is_equalised(matcher, self.pairs, one)]
        places = [one for one in places if one not in equalised]
        self._noisy = [one for one in places if only_rounds(matcher, one)]
        self.wrong = [one for one in places if one not in self._noisy]
        self.unpaired = sorted({*open_steps(matcher, self.pairs), *(step for one in equalised for step in one.steps)})

    def _causes(self, place: Place) -> Causes:
        return Causes(self._matcher, place, self._weights)

    @functools.cached_property
    def agreements(self) -> dict[int, LayerAgreement]:
        return _agreements(self._matcher, self.pairs.twins, {one.twin.step for one in self.wrong})

    @property
    def unpaired_layers(self) -> list[str]:
        return _names(_layers(self._matcher, self.unpaired))

    @property
    def is_gross(self) -> bool:
        return any(place.twin.snr_db < _GROSS for place in self.wrong)

    def leave_open(self) -> None:
        """Count the layers that were found wrong as not compared."""
        self.unpaired = sorted({*self.unpaired, *(step for place in self.wrong for step in place.steps)})
        self.wrong = []
        del self.culprit

    @functools.cached_property
    def culprit(self) -> Culprit | None:
        """Return the first layer that is wrong. If none is and the file fails, return the likeliest reason."""
        matcher = self._matcher
        if self.wrong:
            worst = min(one.twin.snr_db for one in self.wrong)
            first = next(one for one in self.wrong if one.twin.snr_db < max(worst, 0) + _SLIGHT)
            culprit = _culprit(matcher, first, self._causes(first))
            return _with_others(matcher, culprit, (one for one in self.wrong if one is not first))
        if not self._fails:
            return None
        return (
            _noisiest(matcher, self._noisy)
            or _lossiest(matcher, self.pairs, self.agreements)
            or _span(matcher, self.pairs, self.unpaired)
        )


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


def _layers(matcher: Matcher, numbers: Sequence[int]) -> list[RecordedStep]:
    steps = [matcher.replay.steps[number] for number in numbers]
    return [step for step in steps if step.role in (Role.WEIGHTED, Role.OTHER)] or steps


def _named(matcher: Matcher, numbers: Sequence[int]) -> RecordedStep:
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


def _at(steps: Sequence[RecordedStep], operators: Sequence[Operator], cause: str, is_confirmed: bool) -> Culprit:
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


def _names(steps: Sequence[RecordedStep]) -> list[str]:
    return list(dict.fromkeys(map(str, steps)))


def _shortened(items: Sequence[str]) -> tuple[str, ...]:
    if len(items) <= _SPAN:
        return tuple(items)
    return *items[: _SPAN - 2], f"{len(items) - _SPAN + 1} more", items[-1]


def in_words(culprit: Culprit) -> str:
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
