"""For a model whose outputs are its next call's inputs: several steps, with each side on its own state."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from ..compare import metrics
from ..compare.output import compare_output
from ..compare.tolerance import Rule
from ..compare.verdict import Origin, Verdict
from ..core.errors import UsageError, describe, fault_of, some
from ..core.names import named, require_named
from ..core.result import Status
from ..targets.wiring import Runner
from .flat import Flat, Tensors, to_numpy
from .inputs import generate
from .inputs.samples import Samples

STEPS = 16  # or one for each given input, if those are more
_SEED = 7000
_ROUNDING = 1e-6  # of each input, in a second run of PyTorch
_MARGIN = 10  # times that run's drift, up to which the file's is rounding too


@dataclass(frozen=True)
class Steps:
    """PyTorch's side."""

    sources: Mapping[int, int]  # for each input that is state, the output that it comes from
    inputs: Sequence[Tensors]
    expected: Sequence[Sequence[np.ndarray]]
    own_drift: Sequence[float]  # how far rounding has moved PyTorch itself by each step
    stopped: str = ""  # why there are fewer steps than usual


def plan_steps(flat: Flat, samples: Samples, settings: Sequence[str]) -> Steps:
    """Also adds some steps to `samples`, where the file gets PyTorch's state, so that a fault in one step is plain."""
    if flat.state:
        raise UsageError(f"--feedback is for state that is passed in, and this model keeps its own in {flat.state[0]}")
    sources, given = _sources(flat, settings), list(samples.inputs)
    fresh = [_varied(flat, given[step % len(given)], _SEED + step) for step in range(len(given), STEPS)]
    inputs, expected, stopped = _roll(flat, [*given, *fresh], sources, 0)
    if len(inputs) < 2:
        raise UsageError(f"PyTorch cannot run the model on the outputs that --feedback names: {stopped}")
    again = _roll(flat, [*given, *fresh][: len(inputs)], sources, _ROUNDING)[1]
    own = np.maximum.accumulate([_drift(*pair) for pair in zip(expected, again, strict=False)]).tolist()
    for step in dict.fromkeys((1, len(inputs) - 1)):
        samples.add(inputs[step], expected[step], Origin(f"on step {step + 1}, from PyTorch's state"))
    return Steps(sources, inputs, expected, own + [np.inf] * (len(inputs) - len(own)), stopped)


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


def _roll(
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


def _drift(expected: Sequence[np.ndarray], actual: Sequence[np.ndarray]) -> float:
    """The largest error of any output, in units of its scale."""
    worst = 0.0
    for one, other in zip(expected, actual, strict=True):
        result = compare_output("", one, other, Rule(), plots=False)
        worst = max(worst, result.relative_error or (1.0 if result.problem else 0.0))
    return worst


def with_drift(
    verdict: Verdict, steps: Steps, names: Sequence[str], rule: Rule, runner: Runner
) -> tuple[Verdict, tuple[float, ...]]:
    """For a file that passes on single calls. Returns the verdict on the sequence, and the drift at each step."""
    actual: list[list[np.ndarray]] = []
    for step, call in enumerate(steps.inputs):
        state = {place: actual[-1][source] for place, source in steps.sources.items() if actual}
        arrays = [state[place].astype(x.dtype) if place in state else x for place, x in enumerate(map(to_numpy, call))]
        try:
            actual.append([np.array(output) for output in runner.run(arrays)])
        except Exception as error:
            message = f"the file fails on step {step + 1}, on its own state: {describe(error)}"
            return replace(verdict, status=Status.ERROR, message=message, fault=fault_of(error)), ()
    drift = tuple(float(f"{_drift(*pair):.3g}") for pair in zip(steps.expected, actual, strict=True))
    budgets = [output.min_snr_db for output in verdict.outputs]
    unchecked = [f"steps past {len(drift)}, where PyTorch fails: {steps.stopped}"] if steps.stopped else []
    if any(budget is not None for budget in budgets):
        problem = _over_budget(names, steps.expected, actual, budgets)
    else:
        problem, doubt = _past_tolerance(names, steps, actual, drift, rule)
        unchecked += filter(None, [doubt])
    if problem:
        message = f"each call matches by itself, but on its own state the file drifts away\n{problem}"
        return replace(verdict, status=Status.MISMATCH, message=message), drift
    return replace(verdict, unchecked=(*verdict.unchecked, *unchecked)), drift


def _past_tolerance(
    names: Sequence[str], steps: Steps, actual: Sequence[Sequence[np.ndarray]], drift: Sequence[float], rule: Rule
) -> tuple[str, str]:
    """The problem, or else what could not be checked."""
    for step, outputs in enumerate(actual):
        for name, expected, output in zip(names, steps.expected[step], outputs, strict=True):
            if problem := compare_output(name, expected, output, rule, plots=False).problem:
                if drift[step] <= _MARGIN * steps.own_drift[step]:
                    return "", f"the drift from step {step + 1} on, where rounding moves PyTorch itself about as far"
                return f"on step {step + 1}, output '{name}' {problem}", ""
    return "", ""


def _over_budget(
    names: Sequence[str],
    expected: Sequence[Sequence[np.ndarray]],
    actual: Sequence[Sequence[np.ndarray]],
    budgets: Sequence[float | None],
) -> str:
    """In reduced precision, the later half of the steps must meet the budget that single calls met."""
    start = len(actual) // 2
    for index, budget in enumerate(budgets):
        wanted, found = ([outputs[index] for outputs in side[start:]] for side in (expected, actual))
        if budget is not None and (snr := metrics.snr(wanted, found)) < budget:
            steps = f"on steps {start + 1} to {len(actual)}"
            return f"{steps}, output '{names[index]}' has an SNR of {snr:.1f} dB, under its budget of {budget:g}"
    return ""
