"""The compare stage of a quantized file, in any format. Is the conversion right, and what did quantization cost?"""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..compare.budget import MIN_LAYER_SNR, MIN_SNR, judge_quantized
from ..compare.verdict import Verdict
from ..core.artifact import Artifact
from ..core.case import Criteria
from ..core.errors import UsageError, describe, some, suggest
from ..core.result import LayerNoise, Quantization, Status
from ..targets.wiring import Runner, connect
from . import process
from .comparison import FileOutputs, judge_file, run_file, with_lacking_inputs
from .flat import Flat
from .subject import Subject
from .toolchain import Toolchain

_LAYER_INPUTS = 2
_LAYERS_SHOWN = 20

Batch = list[list[np.ndarray]]


def assess(
    tools: Toolchain,
    criteria: Criteria,
    subject: Subject,
    artifact: Artifact,
    runner: Runner,
    ran: FileOutputs,
    rebuild: Callable[[], Flat],
) -> tuple[Verdict, Quantization]:
    inputs, expected = list(map(subject.arrays, range(subject.ordinary))), subject.expected[: subject.ordinary]
    budgets = _budgets(dict(criteria.min_snr), subject.names, MIN_SNR[artifact.precision])
    verdict = judge_quantized(subject.names, expected, ran.ran, budgets, subject.rule, criteria.max_flips)
    graph = tools.inspector.read_graph(artifact.path) if tools.inspector else None
    figures = Quantization(
        artifact.precision.value,
        artifact.path.stat().st_size,
        _latency(runner, inputs[0]),
        float_ops=graph.float_ops() if graph else (),
        calibration=tuple(subject.calibration_order),
        saturated=_saturated(graph, runner, inputs, expected) if graph else {},
    )
    notes = [f"{name} saturates on {count} of {len(inputs)} inputs" for name, count in figures.saturated.items()]
    if figures.float_ops:
        notes.append(f"left in float: {', '.join(figures.float_ops)}")
    if (unquantized := artifact.unquantized) is None:
        limit = "without the float file, the conversion is checked only as closely as the budget allows"
        verdict = replace(verdict, notes=(*verdict.notes, *notes), unchecked=(*verdict.unchecked, limit))
        return with_lacking_inputs(verdict, subject, ran, functools.cache(rebuild)), figures

    with tools.open(unquantized) as file:
        float_runner = connect(file, unquantized)
        strict = judge_file(subject, run_file(float_runner, subject), rebuild)
        figures = replace(
            figures,
            float_size=unquantized.path.stat().st_size,
            float_latency_ms=_latency(float_runner, inputs[0]),
            float_outputs=strict.outputs,
            float_failed=strict.status is not Status.PASS,
        )
    if figures.float_failed:
        return replace(strict, message=f"before quantization, in {unquantized.path.name}: {strict.message}"), figures

    # A recipe may choose 4 bits for a layer, and need not round to the nearest step. Only its author can say.
    has_recipe = bool(tools.options.get("recipe"))
    budget = criteria.min_layer_snr
    if budget is None and not has_recipe:
        budget = MIN_LAYER_SNR[artifact.precision]
    unchecked = [*strict.unchecked, *verdict.unchecked]
    layers: list[LayerNoise] = []
    weights: list[str] = []
    if inspector := tools.inspector:
        weights = [] if has_recipe else inspector.wrong_weights(graph, artifact)
        try:
            layers = inspector.layer_noise(graph, artifact, inputs[:_LAYER_INPUTS], tools.options, process.threads())
        except (RuntimeError, ValueError) as error:
            unchecked.append(f"the layers could not be checked one by one: {describe(error)}")
    else:
        unchecked.append(f"the layers of a {artifact.suffix} file are not checked one by one")
    verdict = _with_layers(verdict, layers, budget, weights)
    by_arithmetic = sorted(layers, key=lambda layer: layer.arithmetic_snr_db)[:3]
    listed = tuple(dict.fromkeys([*layers[:_LAYERS_SHOWN], *by_arithmetic]))
    figures = replace(figures, layers=listed, min_layer_snr_db=budget)
    notes = [*strict.notes, *verdict.notes, *notes]
    return replace(verdict, notes=tuple(notes), unchecked=tuple(unchecked), probes=strict.probes), figures


def _budgets(given: dict[str, float], names: Sequence[str], default: float) -> dict[str, float]:
    if unknown := given.keys() - {"", *names}:
        raise UsageError(
            f"--min-snr names no output: {min(unknown)}.{suggest(min(unknown), names) or f' They are: {some(names)}'}"
        )
    return {name: given.get(name, given.get("", default)) for name in names}


def _latency(runner: Runner, arrays: Sequence[np.ndarray]) -> float:
    """The median of three calls, in milliseconds. The runner is already warm."""
    times = []
    for _ in range(3):
        started = time.perf_counter()
        runner.run(arrays)
        times.append(time.perf_counter() - started)
    return round(1000 * statistics.median(times), 2)


def _saturated(graph: Any, runner: Runner, inputs: Batch, expected: Batch) -> dict[str, int]:
    """On how many inputs a value lies outside what its tensor can represent, by more than a step of int8."""
    counts = {}
    for side, tensors, values in (("input", runner.inputs, inputs), ("output", runner.outputs, expected)):
        ranges = graph.ranges(f"{side}s")
        for position, tensor in enumerate(tensors if len(tensors) == len(values[0]) else ()):
            if tensor.name in ranges and values[0][position].dtype.kind == "f":
                low, high = ranges[tensor.name]
                step = (high - low) / 255
                arrays = [sample[position] for sample in values]
                counts[f"{side} {tensor.name}"] = sum(
                    bool(((a < low - step) | (a > high + step)).any()) for a in arrays
                )
    return {name: count for name, count in counts.items() if count}


def _with_layers(verdict: Verdict, layers: Sequence[LayerNoise], budget: float | None, weights: list[str]) -> Verdict:
    lines = [verdict.message] if verdict.status is Status.MISMATCH else []
    if lines and layers:
        lines.append("the noisiest layers: " + some(f"{one.name} ({one.op}, {one.snr_db} dB)" for one in layers[:3]))
    faulty = sorted(
        (one for one in layers if budget is not None and one.arithmetic_snr_db < budget),
        key=lambda one: one.arithmetic_snr_db,
    )
    lines += [
        f"layer {one.name} ({one.op}) computes with an SNR of {one.arithmetic_snr_db} dB, "
        f"under the {budget:g} dB of --min-layer-snr"
        for one in faulty[:3]
    ]
    lines += weights[:3]
    return replace(verdict, status=Status.MISMATCH, message="\n".join(lines)) if lines else verdict
