"""Tells a model with state from one that only fills a cache, and makes a sequence of calls for it."""

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import replace

import torch

from ..compare.strict import agree
from ..compare.tolerance import Rule
from ..core.sample import Sample, SampleKind
from ..model.flat import Flat, Tensors
from ..model.state import Snapshot
from . import generate

_SEED = 5000
_MORE_CALLS = (3, 1, 0)  # enough for one state to reach an output by way of another; fewer where a cache is full
_LONG = 32  # more calls, for what goes on changing without showing in those


def find_state(flat: Flat, samples: list[Sample], rule: Rule) -> list[Sample]:
    """`samples` as a sequence of calls, if what the model changed while they were evaluated reaches its outputs.

    `flat` must have been resetting itself after each. Afterwards it does so only if there is anything to reset, and
    its `changed` holds what goes on changing.
    """
    if not flat.changed:
        flat.initial = None
        return samples
    runs_twice = False
    # Integers that count up come first, since a cache that is always written at one position shows nothing.
    for count, counting in itertools.product(_MORE_CALLS, (True, False)):
        try:
            sequence = _sequence(flat, samples, rule, count, counting)
        except Exception:
            continue
        if sequence:
            return sequence
        runs_twice = True
        if not counting or not generate.integers_of(samples[0].inputs):
            break
    if runs_twice:  # It is a cache, or something kept for inspection. Converters do best once that has been filled.
        with torch.no_grad():
            flat(*(tensor.clone() for tensor in samples[0].inputs))
        fresh = flat.initial
        flat.initial = Snapshot(flat.model)
        flat.changed = {}
        flat.evaluate(samples[0].inputs)
        if fresh and flat.changed:  # It goes on changing, as a counter does, or a window that has yet to fill.
            flat.initial = fresh
            fresh.restore()
            with contextlib.suppress(Exception):
                return _sequence(flat, samples, rule, _LONG, counting=False) or samples
    return samples


def _sequence(flat: Flat, samples: list[Sample], rule: Rule, count: int, counting: bool) -> list[Sample] | None:
    """`samples` and `count` more as consecutive calls, unless no output of those depends on the calls before it."""
    more = [generate.vary(samples[0].inputs, _SEED + step) for step in range(count)]
    if counting:
        more = [generate.count_up(sample, step) for step, sample in enumerate(more, 1)]
    calls = [sample.inputs for sample in samples]
    if not _remembers(flat, [*calls[:4], *more], rule):
        return None
    expected = flat.evaluate_calls([*calls, *more])
    flat.state = tuple(flat.changed)
    sequence = [replace(sample, words=f"{sample.words}, as call") for sample in samples]
    sequence += [Sample(f"call-{step}", SampleKind.GENERATED, "on call", inputs) for step, inputs in enumerate(more)]
    return [
        replace(sample, words=f"{sample.words} {place + 1} of a sequence", expected=expected[place])
        for place, sample in enumerate(sequence)
    ]


def _remembers(flat: Flat, calls: Sequence[Tensors], rule: Rule) -> bool:
    strict = replace(rule, rtol=1e-5, atol=None)
    later = zip(calls[1:], flat.evaluate_calls(calls)[1:], strict=True)
    return not all(agree(flat.output_names, flat.evaluate(sample), outputs, strict) for sample, outputs in later)
