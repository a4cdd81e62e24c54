"""Finds the places at which a file departs from PyTorch.

A step without a twin is no fault by itself, since converters fuse and rewrite layers. So each suspect is put to a test:
PyTorch is given the file's value there. If the steps that follow then agree with the file, that was the place.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from ...compare import metrics
from ...core.trace import Operator
from . import nearness
from .pairing import FLOAT_FLOOR, Matcher, Pairs, Twin
from .steps import Role

_PLACES = 5  # that are looked for
_TRIALS = 40  # for each place
_STEPS_A_TENSOR = 5
_REACH = 16  # operators past the last twins, within which a suspect may lie
_HORIZON = 60  # steps after a suspect, within which the agreement must return
_BY_CHANCE = 0.3  # a correlation under this says nothing
_BETTER = 3.0  # dB
_SAME = 1.0  # dB
_AS_ROUNDING = 6.0  # dB, within which an error is what rounding predicts
_OVER_ROUNDING = 10.0  # dB, past which it is suspect


@dataclass(frozen=True)
class Place:
    twin: Twin  # the step and the tensor that should have been twins
    steps: list[int]  # from the last twins up to it
    operators: list[Operator]  # the same in the file
    known: Mapping[int, Twin]  # the twins that were found without it
    floor_db: float
    is_confirmed: bool = True


def find_places(matcher: Matcher, pairs: Pairs, has_cause: Callable[[Place], bool]) -> tuple[list[Place], Pairs]:
    """Return the places in their order, and the pairs once the file's values are put in at each of them."""
    places: list[Place] = []
    while len(places) < _PLACES:
        suspects = list(_suspects(matcher, pairs))
        twin = _first_confirmed(matcher, pairs, suspects)
        if twin is None:
            break
        places.append(_place(matcher, pairs, twin))
        pairs = matcher.settle(_with(matcher, pairs, twin))
    if not places and open_steps(matcher, pairs):
        # When every layer is wrong, as with other weights, no agreement returns. The fault's kind may still show.
        unconfirmed = (replace(_place(matcher, pairs, group[0]), is_confirmed=False) for group in suspects[:_REACH])
        places += [place for place in [next(filter(has_cause, unconfirmed), None)] if place]
    return places, pairs


def slight_places(matcher: Matcher, pairs: Pairs) -> Iterator[Place]:
    """Yield the layers with weights that agree, but far less well than the rounding in them explains."""
    for number, twin in sorted(pairs.twins.items()):
        sound_db = _rounding_db(matcher, twin, pairs.twins)
        if sound_db is not None and -math.inf < twin.snr_db < sound_db - _OVER_ROUNDING:
            others = Pairs({other: one for other, one in pairs.twins.items() if other != number})
            yield replace(_place(matcher, others, twin), floor_db=sound_db)


def float_places(matcher: Matcher, pairs: Pairs) -> Iterator[Place]:
    """Yield the layers that a quantized file leaves in float32, and that agree only as well as a quantized one must."""
    # A tensor stands for the last of the steps that are fused into it, though an earlier one may agree with it too.
    last = {twin.key: number for number, twin in sorted(pairs.twins.items()) if matcher.computes(number)}
    for number, twin in sorted(pairs.twins.items()):
        if -math.inf < twin.snr_db < FLOAT_FLOOR and last.get(twin.key, number) == number:
            others = Pairs({other: one for other, one in pairs.twins.items() if other != number})
            steps = [matcher.replay.steps[one] for one in matcher.replay.between(others.twins, number)]
            is_float = matcher.tensors.is_in_float32(twin.key, others.keys) and not any(one.is_narrow for one in steps)
            if is_float and not (_is_within_noise(matcher, others, twin) or _is_undone(matcher, pairs, number)):
                yield replace(_place(matcher, others, twin), floor_db=FLOAT_FLOOR)


def _is_within_noise(matcher: Matcher, known: Pairs, twin: Twin) -> bool:
    """Whether the error is no larger than the noise of the quantized layers that lead to it.

    Within that noise, such a layer cannot be told from itself with a small bias or a folded factor. So its twin may lie
    one operator too early or too late.
    """
    steps = matcher.replay.steps
    sources = (known.twins[one] for one in matcher.replay.ancestors([twin.step], known.twins) & known.twins.keys())
    noisy = {
        one.step
        for one in sources
        if steps[one.step].role is not Role.INPUT and (one.snr_db < FLOAT_FLOOR or one.key in matcher.tensors.grids)
    }
    if not noisy:
        return False
    exact = {number: one for number, one in known.twins.items() if number not in noisy}
    with_noise, without = (matcher.capture(twins, [twin.step])[twin.step] for twins in (exact, known.twins))
    return abs(nearness.snr(with_noise, matcher.values(twin)) - nearness.snr(without, matcher.values(twin))) > _SAME


def _is_undone(matcher: Matcher, pairs: Pairs, number: int) -> bool:
    """Whether the layers that follow a twin agree better from PyTorch's own value there than from the file's.

    They do where a converter has moved a factor from one layer to the next.
    """
    return _improvement(matcher, pairs, number, None) > _SAME


def is_equalised(matcher: Matcher, pairs: Pairs, place: Place) -> bool:
    """Whether each channel has a factor there that the following layers take out again."""
    number = place.twin.step
    actual = matcher.values(place.twin)
    if actual.ndim < 2 or not metrics.is_float(actual) or number not in pairs.twins:
        return False
    expected = matcher.capture(place.known, [number])[number].astype(float)
    for channels in {1, actual.ndim - 1}:
        rest = tuple(axis for axis in range(actual.ndim) if axis != channels)
        shared, own = ((expected * side).sum(rest, keepdims=True) for side in (actual, expected))
        restored = actual * np.divide(own, shared, out=np.ones_like(own), where=shared > 0)
        explains = nearness.snr(expected, restored) > nearness.snr(expected, actual) + _BETTER
        if explains and _improvement(matcher, pairs, number, restored.astype(actual.dtype)) > 0:
            return True
    return False


def _improvement(matcher: Matcher, pairs: Pairs, number: int, value: np.ndarray | None) -> float:
    """Return by how many dB a next twin agrees better from this value than from the file's. None is PyTorch's own."""
    later = matcher.replay.descendants(number) & pairs.twins.keys()
    following = [one for one in later if number in matcher.replay.ancestors([one], pairs.twins)]
    if not following:
        return 0
    others: dict[int, Twin | np.ndarray] = {other: one for other, one in pairs.twins.items() if other != number}
    from_file = matcher.capture(pairs.twins, following)
    from_value = matcher.capture(others if value is None else {**others, number: value}, following)
    changes = (
        nearness.snr(from_value[one], actual) - nearness.snr(from_file[one], actual)
        for one in from_file.keys() & from_value.keys()
        for actual in [matcher.values(pairs.twins[one])]
    )
    return max((one for one in changes if not math.isnan(one)), default=0)


def first_not_finite(matcher: Matcher, pairs: Pairs) -> Iterator[Place]:
    """Yield the place at which the file first has a NaN or overflows, unless PyTorch does so too.

    The usual test cannot confirm it: given a NaN, the layers that follow agree on nothing.
    """
    tensors = matcher.tensors
    broken = [key for key, values in tensors.values.items() if nearness.is_broken(values).any()]
    if not broken or broken[0] not in tensors.makers or matcher.replay.is_broken:
        return
    key = broken[0]
    known = Pairs({number: twin for number, twin in pairs.twins.items() if twin.key not in broken})
    sources = tensors.ancestors([key], known.keys) & known.keys
    steps = matcher.replay.steps
    options = []
    for number in pairs.samples.keys() - matcher.replay.ancestors(known.twins):
        between = matcher.replay.between(known.twins, number)
        given = {known.twins[one].key for step in between for one in steps[step].parents if one in known.twins}
        if given == sources and matcher.may_pair(number, key):
            for strength, how in matcher.likeness(number, key, pairs.samples[number]):
                # With nothing but NaN, no step is more alike than another, and the nearest is the place.
                options.append(((round(strength, 1) * (strength > _BY_CHANCE), -len(between), -number), number, how))
    if options:
        _, number, how = max(options, key=lambda option: option[0])
        yield replace(_place(matcher, known, Twin(number, key, how)), is_confirmed=False)


def only_rounds(matcher: Matcher, place: Place) -> bool:
    """Whether the rounding in a layer with weights explains its error, as where one scale serves all its channels."""
    sound_db = _rounding_db(matcher, place.twin, place.known)
    if sound_db is None:
        return False
    expected = matcher.capture(place.known, [place.twin.step])[place.twin.step]
    found_db = nearness.snr(expected, matcher.values(place.twin), matcher.tensors.grids.get(place.twin.key))
    return found_db > sound_db - _AS_ROUNDING


def _rounding_db(matcher: Matcher, twin: Twin, known: Mapping[int, Twin]) -> float | None:
    """Return the SNR that rounding should leave, if one layer with weights leads to the twin."""
    keys = {one.key for one in known.values()}
    if not matcher.replay.layers_to(known, twin.step) == matcher.tensors.layers_to(twin.key, keys) == 1:
        return None
    return metrics.decibels(nearness.signal_power(matcher.values(twin)), matcher.tensors.rounding_noise(twin.key, keys))


def open_steps(matcher: Matcher, pairs: Pairs) -> list[int]:
    """Return the steps that an output depends on, and for which no twin vouches."""
    replay = matcher.replay
    outputs = [number for number, step in enumerate(replay.steps) if step.role is Role.OUTPUT]
    settled = replay.ancestors(_vouching(matcher, pairs), pairs.twins)
    return sorted(replay.ancestors(outputs) - settled - pairs.twins.keys())


def _vouching(matcher: Matcher, pairs: Pairs) -> list[int]:
    """Return the twins that show the steps before them to be right.

    In reduced precision a fault can drown in a sum, or fade over some layers. So there, a twin vouches only for a layer
    with weights that leads straight to it.
    """
    steps = matcher.replay.steps

    def vouches(number: int) -> bool:
        weighted = {one for one in matcher.replay.between(pairs.twins, number) if steps[one].role is Role.WEIGHTED}
        while number not in weighted and len(steps[number].parents) == 1:
            (number,) = steps[number].parents
        return weighted <= {number}

    return [number for number in pairs.twins if matcher.tensors.is_exact or vouches(number)]


def _with(matcher: Matcher, pairs: Pairs, twin: Twin) -> dict[int, Twin]:
    """Return the twins with one more, and without those that follow from it."""
    later = matcher.replay.descendants(twin.step)
    return {**{number: one for number, one in pairs.twins.items() if number not in later}, twin.step: twin}


def _place(matcher: Matcher, pairs: Pairs, twin: Twin) -> Place:
    expected = matcher.capture(pairs.twins, [twin.step])[twin.step]
    return Place(
        matcher.measured(twin, expected),
        # If it had a twin, then the file has done something more to it.
        [twin.step] if twin.step in pairs.twins else matcher.replay.between(pairs.twins, twin.step),
        [] if twin.key in pairs.keys else matcher.tensors.operators_to(twin.key, pairs.keys),
        pairs.twins,
        matcher.floor(twin, pairs),
    )


def _suspects(matcher: Matcher, pairs: Pairs) -> Iterator[list[Twin]]:
    """Yield, for each tensor near the last twins and in the file's order, the steps that it may stand for."""
    tensors = matcher.tensors
    steps = matcher.replay.steps
    depths: dict[int, int] = {}
    for number in open_steps(matcher, pairs):
        before = max((depths.get(parent, 0) for parent in steps[number].parents), default=-1)
        depths[number] = max(before + matcher.replay.strides[number], min(before + 1, 1))
    last = {parent for number in depths for parent in steps[number].parents if parent in pairs.twins}
    depths |= dict.fromkeys(last, 0)
    settled = tensors.ancestors((pairs.twins[one].key for one in _vouching(matcher, pairs)), pairs.keys) | pairs.keys
    reached: dict[Hashable, int] = {}
    for key in tensors.values:
        if key not in settled:
            reached[key] = 1 + max((reached.get(parent, 0) for parent in tensors.parents(key)), default=0)
    usual = Counter(twin.arrangement.order for twin in pairs.twins.values())
    for key in tensors.values:
        near = [twin for twin in pairs.near.values() if twin.key == key]
        numbers = []
        if reached.get(key, math.inf) <= _REACH:
            numbers = [number for number, depth in depths.items() if depth <= _REACH]
        elif key in settled:  # the file may leave out the step that follows
            own = {number for number in last if pairs.twins[number].key == key}
            numbers = [number for number in depths if steps[number].parents & own and depths[number]]
        ranked = []
        for number in (number for number in numbers if number in pairs.samples and matcher.may_pair(number, key)):
            options = [
                (strength if strength > _BY_CHANCE else 0, -depths[number], usual[how.order], how)
                for strength, how in matcher.likeness(number, key, pairs.samples[number])
            ]
            if options and not _is_copy(matcher, key, pairs.twins.get(number)):
                best = max(options, key=lambda option: option[:3])
                ranked.append((best[:3], Twin(number, key, best[3])))
        ranked.sort(key=lambda entry: entry[0], reverse=True)
        group = list(dict.fromkeys([*near, *(twin for _, twin in ranked[:_STEPS_A_TENSOR])]))
        if group:
            yield group


def _first_confirmed(matcher: Matcher, pairs: Pairs, suspects: list[list[Twin]]) -> Twin | None:
    trials = 0
    for group in suspects:
        gains = [_gain(matcher, pairs, twin) for twin in group]
        if max(gains) > 0:
            return group[gains.index(max(gains))]
        trials += len(group)
        if trials >= _TRIALS:
            break
    return None


def _gain(matcher: Matcher, pairs: Pairs, suspect: Twin) -> float:
    """Return how many more of the later steps agree, or agree better, once PyTorch has the file's value there."""
    later = matcher.replay.descendants(suspect.step)
    distances = itertools.accumulate(matcher.replay.strides[number] for number in sorted(later))
    until = max(
        (one for one, far in zip(sorted(later), distances, strict=True) if far <= _HORIZON), default=suspect.step
    )
    try:
        after = matcher.settle(_with(matcher, pairs, suspect), until, later).twins
    except (RuntimeError, IndexError, ValueError, AssertionError):  # the model may refuse such values
        return 0
    before = {number: twin for number, twin in pairs.twins.items() if number in later and number <= until}
    is_output = any(_is_copy(matcher, key, suspect) for key in matcher.tensors.outputs & matcher.tensors.values.keys())
    gain = int(is_output and matcher.replay.steps[suspect.step].role is Role.OUTPUT)
    keys = {twin.key for twin in after.values()}
    # If the file needs layers with weights that PyTorch now does without, the suspect has only faded on the way.
    for twin in (after[number] for number in sorted(later & after.keys())[:1]):
        spare = matcher.tensors.layers_to(twin.key, keys) - matcher.replay.layers_to(after, twin.step)
        if spare > (0 if suspect.key in pairs.keys else 1):  # a converter may write one other step as such a layer
            return 0
    taken = pairs.keys
    idle = 0
    for number in later & after.keys():
        twin = after[number]
        if is_output and matcher.replay.steps[number].role is Role.OUTPUT:
            gain += number not in before or twin.snr_db > before[number].snr_db + _BETTER
        elif _is_copy(matcher, twin.key, suspect):
            # Meeting the value that was put in proves nothing. Between equals, the step that meets it is the place.
            idle += matcher.replay.steps[number].role is Role.OTHER
        else:
            is_better = before.get(number) == twin and twin.snr_db > before[number].snr_db + _BETTER
            gain += is_better or (number not in before and twin.key not in taken)
    return gain - len(before.keys() - after.keys()) - idle / _HORIZON / 2


def _is_copy(matcher: Matcher, key: Hashable, twin: Twin | None) -> bool:
    """Whether a tensor holds just the values of a twin, in any order."""
    if twin is None:
        return False
    one, other = (matcher.tensors.values[each] for each in (key, twin.key))
    if one.size != other.size:
        return False
    sums = [np.square(nearness.without_masks(values) + 1, dtype=float).sum() for values in (one, other)]
    return math.isclose(*sums, rel_tol=1e-9)
