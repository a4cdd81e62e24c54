"""The compare stage of a quantized file. Is the conversion right, and what did quantization cost?"""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..compare.budget import MIN_LAYER_SNR, MIN_SNR, judge_quantized
from ..compare.verdict import Verdict
from ..core.errors import UsageError, describe, some, suggest
from ..core.result import LayerNoise, Quantization, Status
from ..targets.backend import Backend, Runner
from ..targets.formats.tflite import Graph, read_graph
from ..targets.formats.tflite_inspector import layer_noise, wrong_weights
from ..targets.tflite import TFLiteBackend
from .comparison import FileOutputs, judge_file, run_file, with_lacking_inputs
from .flat import Flat
from .subject import Subject

_LAYER_INPUTS = 2
_LAYERS_SHOWN = 20

Batch = list[list[np.ndarray]]


def assess(
    backend: Backend,
    subject: Subject,
    path: Path,
    runner: Runner,
    ran: FileOutputs,
    float_file: Path | None,
    rebuild: Callable[[], Flat],
) -> tuple[Verdict, Quantization]:
    """`float_file` is None when only the quantized file is at hand."""
    assert isinstance(backend, TFLiteBackend)
    criteria, graph = backend.case.criteria, read_graph(path)
    # A probe lies outside the calibrated ranges, so only the float file gets those.
    inputs, expected = list(map(subject.arrays, range(subject.ordinary))), subject.expected[: subject.ordinary]
    budgets = _budgets(dict(criteria.min_snr), subject.names, MIN_SNR[backend.precision])
    verdict = judge_quantized(subject.names, expected, ran.ran, budgets, subject.rule, criteria.max_flips)
    figures = Quantization(
        backend.precision.value,
        path.stat().st_size,
        _latency(runner, inputs[0]),
        float_ops=graph.float_ops(),
        calibration=tuple(subject.calibration_order),
        saturated=_saturated(graph, runner, inputs, expected),
    )
    notes = [f"{name} saturates on {count} of {len(inputs)} inputs" for name, count in figures.saturated.items()]
    notes += [f"left in float: {', '.join(figures.float_ops)}"] * bool(figures.float_ops)
    if float_file is None:
        limit = "without the float file, the conversion is checked only as closely as the budget allows"
        verdict = replace(verdict, notes=(*verdict.notes, *notes), unchecked=(*verdict.unchecked, limit))
        return with_lacking_inputs(verdict, subject, ran, functools.cache(rebuild)), figures

    float_runner = backend.load(float_file)
    strict = judge_file(subject, run_file(float_runner, subject), rebuild)
    figures = replace(
        figures,
        float_size=float_file.stat().st_size,
        float_latency_ms=_latency(float_runner, inputs[0]),
        float_outputs=strict.outputs,
    )
    if strict.status is not Status.PASS:
        return replace(strict, message=f"before quantization, in {float_file.name}: {strict.message}"), figures

    unchecked = [*strict.unchecked, *verdict.unchecked]
    try:
        layers = _layers(backend, path, float_file, graph, inputs)
    except (RuntimeError, ValueError) as error:
        layers = []
        unchecked.append(f"the layers could not be checked one by one: {describe(error)}")
    # A recipe may choose 4 bits for a layer, so only its author can say what a layer should reach.
    default = None if backend.options.get("recipe") else MIN_LAYER_SNR[backend.precision]
    budget = default if criteria.min_layer_snr is None else criteria.min_layer_snr
    # Nor need a recipe round to the nearest step.
    weights = [] if backend.options.get("recipe") else wrong_weights(float_file, graph)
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


def _saturated(graph: Graph, runner: Runner, inputs: Batch, expected: Batch) -> dict[str, int]:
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


def _layers(backend: TFLiteBackend, path: Path, float_file: Path, graph: Graph, inputs: Batch) -> list[LayerNoise]:
    file, runner = backend.open(path, "builtin", keep_tensors=True)

    def run(arrays: Sequence[np.ndarray]) -> Any:
        runner.reset()
        runner.run(arrays)
        return file.interpreter

    runs = [functools.partial(run, arrays) for arrays in inputs[:_LAYER_INPUTS]]
    return layer_noise(float_file, graph, runs, backend.options["runtime"])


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
