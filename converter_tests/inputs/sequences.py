"""Sequences of calls, for a model that keeps state or that is given its own outputs again."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from ..compare.output import compare_output
from ..compare.strict import agree
from ..compare.tolerance import Rule
from ..core.errors import UsageError, describe, some
from ..core.sample import Sample, SampleKind
from ..core.syntax import named, require_named
from ..model.flat import Flat, Tensors
from ..model.state import Snapshot
from ..model.subject import Steps
from . import generate

# Tells a model with state from one that only fills a cache, and makes a sequence of calls for it.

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
    sequence = [replace(sample, label=f"{sample.label}, as call") for sample in samples]
    sequence += [Sample(f"call-{step}", SampleKind.GENERATED, "on call", inputs) for step, inputs in enumerate(more)]
    return [
        replace(sample, label=f"{sample.label} {place + 1} of a sequence", expected=expected[place])
        for place, sample in enumerate(sequence)
    ]


def _remembers(flat: Flat, calls: Sequence[Tensors], rule: Rule) -> bool:
    strict = replace(rule, rtol=1e-5, atol=None)
    later = zip(calls[1:], flat.evaluate_calls(calls)[1:], strict=True)
    return not all(agree(flat.output_names, flat.evaluate(sample), outputs, strict) for sample, outputs in later)


# For a model whose outputs are its next call's inputs: several steps of PyTorch, on its own state.

STEPS = 16  # or one for each given input, if those are more
_FEEDBACK_SEED = 7000
_ROUNDING = 1e-6  # of each input, in a second run of PyTorch


def plan_steps(flat: Flat, samples: Sequence[Sample], settings: Sequence[str]) -> Steps:
    if flat.state:
        raise UsageError(f"--feedback is for state that is passed in, and this model keeps its own in {flat.state[0]}")
    sources = _sources(flat, settings)
    calls = [sample.inputs for sample in samples]
    calls += [
        _varied(flat, samples[step % len(samples)].inputs, _FEEDBACK_SEED + step) for step in range(len(samples), STEPS)
    ]
    inputs, expected, stopped = _run_steps(flat, calls, sources, noise=0)
    if len(inputs) < 2:
        raise UsageError(f"PyTorch cannot run the model on the outputs that --feedback names: {stopped}")
    _, again, _ = _run_steps(flat, calls[: len(inputs)], sources, noise=_ROUNDING)
    drift = np.maximum.accumulate([drift_of(*pair) for pair in zip(expected, again, strict=False)]).tolist()
    return Steps(sources, inputs, expected, drift + [np.inf] * (len(inputs) - len(drift)), stopped)


def single_steps(steps: Steps) -> list[Sample]:
    """Return some steps as samples. The file gets PyTorch's state there, so that a fault in one step is plain."""
    return [
        Sample(
            f"step-{step}",
            SampleKind.GENERATED,
            f"on step {step + 1}, from PyTorch's state",
            steps.inputs[step],
            steps.expected[step],
        )
        for step in dict.fromkeys((1, len(steps.inputs) - 1))
    ]


def _sources(flat: Flat, settings: Sequence[str]) -> dict[int, int]:
    sources: dict[int, int] = {}
    for text in settings:
        output, _, target = (word.strip() for word in text.partition("="))
        if flat.selected is not None and not named(output, flat.output_names):
            raise UsageError(
                f"--feedback needs {output} among the outputs that are compared: {some(flat.output_names)}"
            )
        outputs = require_named(output, flat.output_names, "--feedback", "output")
        inputs = require_named(target or output, flat.input_names, "--feedback", "input")
        if len(outputs) != len(inputs):
            raise UsageError(f"--feedback {text} pairs {len(outputs)} outputs with {len(inputs)} inputs")
        sources.update(zip(inputs, outputs, strict=True))
    return sources


def _varied(flat: Flat, sample: Tensors, seed: int) -> Tensors:
    triples = zip(flat.input_names, sample, generate.vary(sample, seed), strict=True)
    return tuple(old if generate.is_named_mask(name) else new for name, old, new in triples)


def _run_steps(
    flat: Flat, calls: Sequence[Tensors], sources: Mapping[int, int], noise: float
) -> tuple[list[Tensors], list[list[np.ndarray]], str]:
    """Each step's inputs and outputs, and the error that ended them early, as a full cache does."""
    inputs: list[Tensors] = []
    outputs: list[list[np.ndarray]] = []
    for step, call in enumerate(calls):
        state = {place: torch.tensor(outputs[-1][source]) for place, source in sources.items() if outputs}
        call = tuple(state.get(place, tensor).to(tensor.dtype) for place, tensor in enumerate(call))
        try:
            outputs.append(flat.evaluate(generate.nudge(call, _FEEDBACK_SEED + step, noise) if noise else call))
        except Exception as error:
            return inputs, outputs, describe(error)
        inputs.append(call)
    return inputs, outputs, ""


def drift_of(expected: Sequence[np.ndarray], actual: Sequence[np.ndarray]) -> float:
    """Return the largest error of any output, in units of its scale."""
    worst = 0.0
    for expected_output, actual_output in zip(expected, actual, strict=True):
        difference = compare_output("", expected_output, actual_output, Rule())
        worst = max(worst, difference.figures.relative_error or (1.0 if difference.defect else 0.0))
    return worst
