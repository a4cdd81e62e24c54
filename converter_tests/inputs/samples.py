"""Chooses the ordinary inputs to compare on, and those that a quantizer observes."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from ..compare import metrics
from ..compare.strict import agree, is_blind
from ..compare.tolerance import Rule
from ..core.errors import CaseError, UsageError, describe
from ..core.files import MIB, shown
from ..core.finding import Finding, FindingKind, Severity
from ..core.sample import Sample, SampleKind, StreamedInput
from ..model.flat import Tensors, positional_names, tensors_in, to_numpy
from ..model.state import Snapshot
from . import generate
from .feed import CANDIDATES, Feed, given_id
from .input_files import ListedInput
from .validity import evaluate_if_valid

# Seeds: inputs to compare on count up from 0, and stay clear of these.
CONDITIONING = 1000
CALIBRATION = 2000
_NUDGE = 3000
_DISTINGUISHING = 4000
_DISTINGUISHING_DRAWS = 12
_HELD_BYTES = 256 * MIB  # of inputs and outputs, past which the other inputs are streamed
_FEWEST_HELD = 4


@contextlib.contextmanager
def calling(feed: Feed, sample: Tensors) -> Iterator[None]:
    """Say which input it was, if the model raises."""
    try:
        yield
    except CaseError:
        raise
    except Exception as error:
        shapes = ", ".join("x".join(map(str, tensor.shape)) or "a scalar" for tensor in sample)
        kind = UsageError if feed.from_flags else CaseError
        raise kind(f"PyTorch cannot run the model on {shapes} (from {feed.origin}): {describe(error)}") from error


def same(first: Tensors, second: Tensors) -> bool:
    pairs = zip(first, second, strict=True)
    return all(a is b or np.array_equal(to_numpy(a), to_numpy(b), equal_nan=True) for a, b in pairs)


def choose_style(feed: Feed) -> None:
    """Generate inputs in the first of the feed's styles that the model can take, such as positive ones for a log."""
    flat = feed.flat
    flat.initial = Snapshot(flat.model)
    try:
        usual: list[np.ndarray] = []
        if feed.given:
            with calling(feed, feed.given[0]):
                usual = flat.evaluate(feed.given[0])
        for style in feed.styles:
            with contextlib.suppress(Exception):
                evaluate_if_valid(flat, style(CONDITIONING), usual)
                feed.styles = feed.styles[feed.styles.index(style) :]
                return
        if feed.given:
            feed.styles = [lambda seed: feed.given[0]]
    finally:
        flat.initial = None


def choose_samples(
    feed: Feed, rule: Rule, count: int, keep_repeats: bool, holds_all: Callable[[], bool] = lambda: False
) -> list[Sample]:
    """Return the given inputs that stay in memory, and unless those differ, generated ones up to `count`.

    `holds_all` is asked once the model has been called.
    """
    samples = list(_given_samples(feed, _HELD_BYTES if feed.listed else math.inf))
    del feed.given[len(samples) :]
    if feed.further and holds_all():
        feed.read_all()
        samples = list(_given_samples(feed, math.inf))
    keep_repeats = keep_repeats or bool(feed.further)
    varied = any(not same(feed.given[0], inputs) for inputs in feed.given[1:])
    if not varied and not keep_repeats:
        del samples[1:]
    for number in () if varied else range(bool(feed.given), count):
        drawn = _draw(feed, rule, number, samples[0].expected if samples else ())
        if drawn and not any(same(drawn[0], sample.inputs) for sample in samples):
            samples.append(_generated(feed, number, f"generated-{number}", *drawn))
    return [*samples, *_distinguishing_inputs(samples, feed, rule)]


def _given_samples(feed: Feed, most_bytes: float) -> Iterator[Sample]:
    size = 0
    for number, (inputs, words) in enumerate(zip(feed.given, feed.given_words, strict=True)):
        if size > most_bytes and number >= _FEWEST_HELD:
            return
        with calling(feed, inputs):
            sample = Sample(given_id(number), SampleKind.GIVEN, words, inputs, feed.flat.evaluate(inputs))
        size += sample.nbytes
        yield sample


def _generated(feed: Feed, number: int, name: str, inputs: Tensors, outputs: list[np.ndarray]) -> Sample:
    words = f"on generated input {number + 1}" + (", a variation of yours" if feed.given else "")
    return Sample(name, SampleKind.GENERATED, words, inputs, outputs)


def _draw(feed: Feed, rule: Rule, number: int, usual: Sequence[np.ndarray]) -> tuple[Tensors, list[np.ndarray]] | None:
    """A valid input, and for rows one on which no threshold is a near-tie, if a few draws find one."""
    valid = None
    seeds = range(number * CANDIDATES, (number + 1) * CANDIDATES)
    for style, seed in itertools.product(feed.styles, seeds):
        if valid and seed == seeds[0]:
            break
        sample = style(seed)
        try:
            known = feed.known.get(seed) if style is feed.styles[0] else None
            clean = known and all(metrics.is_float(output) and np.isfinite(output).all() for output in known)
            valid = sample, known if known and clean else evaluate_if_valid(feed.flat, sample, usual)
            if not rule.unordered:
                break
            nudged = feed.flat.evaluate(generate.nudge(sample, _NUDGE))
        except Exception:
            continue
        if agree(feed.flat.output_names, valid[1], nudged, Rule(rtol=1e-2, unordered=True, row_axes=rule.row_axes)):
            break
    if valid or usual:
        return valid
    # No input is valid. Either the model's error or its NaN says more than giving up would.
    sample = feed.draw(seeds[0])
    with calling(feed, sample):
        return sample, feed.flat.evaluate(sample)


def _distinguishing_inputs(samples: Sequence[Sample], feed: Feed, rule: Rule) -> list[Sample]:
    """Two inputs may well get the same label. Look among very different ones for some that do not."""

    def blind(expected: Sequence[Sequence[np.ndarray]]) -> list[bool]:
        return [is_blind(values[:8], rule) for values in zip(*expected, strict=True)]

    first = samples[0].expected
    still_blind = blind([sample.expected for sample in samples])
    if not all(still_blind):
        still_blind = [flag and not metrics.is_float(output) for flag, output in zip(still_blind, first, strict=True)]
    added: list[Sample] = []
    for draw, inputs in enumerate(_unlike_inputs(feed)):
        if not any(still_blind):
            break
        with contextlib.suppress(Exception):
            outputs = evaluate_if_valid(feed.flat, inputs, first)
            now_blind = [was and is_now for was, is_now in zip(still_blind, blind([first, outputs]), strict=True)]
            if now_blind != still_blind:
                added.append(_generated(feed, len(samples) + len(added), f"telling-{draw}", inputs, outputs))
                still_blind = now_blind
    return added


def _unlike_inputs(feed: Feed) -> Iterator[Tensors]:
    """Yield inputs with other floats, and then with other integers: a model may use a float only for its type."""
    seeds = range(_DISTINGUISHING, _DISTINGUISHING + _DISTINGUISHING_DRAWS)
    if not feed.given:
        yield from map(feed.draw, seeds)
        return
    for seed in seeds:
        yield feed.keeping_masks(generate.vary(feed.given[0], seed, afresh=True))
    for seed in seeds[:CANDIDATES]:
        yield feed.keeping_masks(generate.redraw_integers(feed.given[0], seed))


# The inputs that a quantizer observes, to choose its ranges.

_GENERATED = 16

CALIBRATED_ON_INPUTS = FindingKind(
    "calibrated-on-inputs", Severity.NOTE, "{count} inputs were also calibrated on, which flatters the figures"
)


def read_calibration(feed: Feed, paths: Sequence[Path], first: Sample) -> tuple[list[StreamedInput], list[Finding]]:
    """Return the user's data, which must have the shapes of the first sample."""
    names = feed.flat.input_names
    positional = positional_names(feed.flat.model)

    def load(listed: ListedInput) -> Tensors:
        args, kwargs = listed.load()
        named = {**dict(zip(positional, args, strict=False)), **kwargs}
        inputs = tuple(named[name] for name in names) if named.keys() == set(names) else tensors_in((args, kwargs))
        if [tensor.shape for tensor in inputs] != [tensor.shape for tensor in first.inputs]:
            file = shown(listed.file)
            raise UsageError(f"the calibration data in {file} does not have the shapes of the model's inputs")
        return inputs

    listed = feed.reader.listed(paths, "--calibration")
    data = [
        StreamedInput(f"calibration-{number}", shown(one.file), functools.partial(load, one))
        for number, one in enumerate(listed)
    ]
    shared = {one.file for one in listed}.intersection(feed.files)
    return data, [CALIBRATED_ON_INPUTS(count=len(shared))] if shared else []


def generate_calibration(feed: Feed) -> list[StreamedInput]:
    seeds = range(CALIBRATION, CALIBRATION + _GENERATED)
    words = f"generated, seeds {seeds[0]} to {seeds[-1]}"
    samples = (Sample(f"calibration-{seed}", SampleKind.CALIBRATION, words, feed.draw(seed)) for seed in seeds)
    return list(map(StreamedInput.of, samples))
