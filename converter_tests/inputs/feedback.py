"""For a model whose outputs are its next call's inputs: several steps of PyTorch, on its own state."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from ..compare.output import compare_output
from ..compare.tolerance import Rule
from ..core.errors import UsageError, describe, some
from ..core.names import named, require_named
from ..core.sample import Sample, SampleKind
from ..model.flat import Flat, Tensors
from ..model.subject import Steps
from . import generate

STEPS = 16  # or one for each given input, if those are more
_SEED = 7000
_ROUNDING = 1e-6  # of each input, in a second run of PyTorch


def plan_steps(flat: Flat, samples: Sequence[Sample], settings: Sequence[str]) -> Steps:
    if flat.state:
        raise UsageError(f"--feedback is for state that is passed in, and this model keeps its own in {flat.state[0]}")
    sources = _sources(flat, settings)
    calls = [sample.inputs for sample in samples]
    calls += [_varied(flat, samples[step % len(samples)].inputs, _SEED + step) for step in range(len(samples), STEPS)]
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
            outputs.append(flat.evaluate(generate.nudge(call, _SEED + step, noise) if noise else call))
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
