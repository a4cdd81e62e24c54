"""Saves a TFLite file's inputs and expected outputs as raw bytes, with what an app's developer must know of them."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..checks.evidence import Evidence
from ..compare import metrics
from ..compare.tolerance import Rule
from ..core.artifact import NHWC, TensorInfo
from ..core.atomic import copy_whole, written_whole
from ..core.files import write_text
from ..core.result import Status
from ..core.text import render
from ..targets.formats.tflite import read_flatbuffer
from ..targets.wiring import as_in_file
from .saving import HEADROOM, Expectation, in_order_of_file, met_by, met_by_float_file, strict

_SAMPLES = 8
_WIDEST = 1 / 8  # of what an output varies by. With the headroom, a file that ignores its input still fails
_MOST_MISMATCHED = 1 / 4  # of an output's values


def save_for_app(evidence: Evidence, status: Status) -> Path:
    """Write the folder `test_data`, and return the file that lies beside it."""
    file = evidence.file.artifact.path
    if file.parent != evidence.folder:
        copy_whole(file, evidence.folder / "model.tflite")
        file = evidence.folder / "model.tflite"
    with written_whole(evidence.folder / "test_data") as folder:
        _write(folder, file, evidence, status)
    return file


def _write(folder: Path, file: Path, evidence: Evidence, status: Status) -> None:
    subject = evidence.subject
    graph = read_flatbuffer(file, evidence.file.tools.options.get("signature", ""))
    samples = subject.ordinary[:_SAMPLES]
    expectations = _expectations(evidence, status)
    calls = evidence.at_ends("inputs")[:_SAMPLES]
    held: dict[str, dict[TensorInfo, Sequence[np.ndarray]]] = {
        "inputs": {one: [as_in_file(call[one.name], one) for call in calls] for one in evidence.runner.inputs},
        "outputs": {tensor: expectation.values for tensor, expectation in expectations.items()},
    }
    described: dict[str, list[dict[str, Any]]] = {"inputs": [], "outputs": []}
    shapes: list[dict[str, Any]] = [{} for _ in samples]
    for side, word in (("inputs", "input"), ("outputs", "expected")):
        for tensor, arrays in held[side].items():
            index = graph.place_of(side, tensor.name)
            name = f"{word}_{index}.bin"
            for place, array in enumerate(arrays):
                (folder / str(place)).mkdir(parents=True, exist_ok=True)
                (folder / str(place) / name).write_bytes(array.tobytes())
                shapes[place][name] = array.shape
            facts = _facts(tensor, index, name, graph.main.tensors[getattr(graph.main, side)[index]].name or b"")
            described[side].append(facts | (_tolerance(expectations[tensor]) if side == "outputs" else {}))
        described[side].sort(key=lambda facts: facts["index"])
    description = {
        "file": file.name,
        "status": status.value,
        "weights": subject.weights.kind.value,
        "signature": graph.signature.signatureKey.decode() if graph.signature else None,
        "preprocessing": subject.preprocessing or None,
        "consecutive": bool(subject.state),
        "unordered": subject.rule.unordered,
        **described,
        "samples": [
            {"folder": str(place), "made_from": sample.words.removeprefix("on "), "shapes": shapes[place]}
            for place, sample in enumerate(samples)
        ],
    }
    write_text(folder / "description.json", json.dumps(description, indent=1) + "\n")
    command = _benchmark_command(file.name, described["inputs"], shapes[0])
    write_text(
        folder / "README.md", render(Path(__file__).with_name("app_data.md.jinja"), command=command, **description)
    )


def _facts(tensor: TensorInfo, index: int, file: str, name: bytes) -> dict[str, Any]:
    return {
        "index": index,
        "file": file,
        "name": tensor.name,
        "tensor": name.decode(errors="replace"),
        "model_name": tensor.model_name,
        "dtype": tensor.dtype,
        "shape": tensor.shape,
        "channels": "last" if tensor.layout == NHWC else "first" if tensor.layout else None,
        "scale": tensor.scale,
        "zero_point": tensor.zero_point,
    }


def _expectations(evidence: Evidence, status: Status) -> dict[TensorInfo, Expectation]:
    """Return what each of the file's outputs must be, in the layout and the units of the saved bytes."""
    subject = evidence.subject
    is_reduced = evidence.file.tools.is_reduced
    is_accepted = status in (Status.PASS, Status.BLIND)  # otherwise its errors must not become the measure
    ran = evidence.file.ran if is_accepted else [sample.expected for sample in subject.ordinary]
    outputs = dict(zip(subject.names, in_order_of_file(subject, ran[:_SAMPLES]), strict=True))
    expectations = {}
    for tensor in evidence.runner.outputs:
        if tensor.model_name not in outputs:
            continue
        expected, actual = ([as_in_file(array, tensor) for array in side] for side in outputs[tensor.model_name])
        if not (is_reduced and metrics.is_float(outputs[tensor.model_name][0][0])):
            exact = strict(expected, subject.rule)
            expectations[tensor] = met_by_float_file(expected, actual, subject.rule) if is_accepted else exact
        elif is_accepted:
            expectations[tensor] = met_by_reduced_file(expected, actual, step=int(tensor.scale is not None))
        else:
            expectations[tensor] = Expectation(expected, None, None)
    return expectations


def met_by_reduced_file(expected: Sequence[np.ndarray], actual: Sequence[np.ndarray], step: int) -> Expectation:
    """`step` is 1 for real numbers that are stored as integers, which other kernels may round the other way."""
    met = met_by(actual, strict(expected, Rule(rtol=0)), _WIDEST * _variation(expected))
    return replace(met, atol=(met.atol or 0) + step)


def _variation(arrays: Sequence[np.ndarray]) -> float:
    """Return the most that a value differs between calls, or else within them. Masks and NaN do not count."""
    values = [np.where(metrics.countable(np.abs(one)), one, 0) for one in map(metrics.wide, arrays)]
    between = [np.abs(one - values[0]).max(initial=0) for one in values if one.shape == values[0].shape]
    return float(max(between) or max((np.ptp(one.real) for one in values if one.size), default=0))


def _tolerance(expectation: Expectation) -> dict[str, float | None]:
    size = max(array.size for array in expectation.values)
    return {
        "atol": expectation.atol,
        "rtol": expectation.rtol,
        "from_file": expectation.from_file,
        # Values that were in doubt here may fall otherwise on other kernels.
        "max_mismatched": int(min(HEADROOM * expectation.from_file, _MOST_MISMATCHED * size)),
    }


def _benchmark_command(file: str, inputs: Sequence[dict[str, Any]], shapes: dict[str, Any]) -> str:
    names = [one["tensor"] for one in inputs]
    values = (f"{name.replace(':', '::')}:0/{one['file']}" for name, one in zip(names, inputs, strict=True))
    words = [
        "benchmark_model",
        f"--graph=../{file}",
        f"--input_layer={','.join(names)}",
        "--input_layer_shape=" + ":".join(",".join(map(str, shapes[one["file"]])) for one in inputs),
        f"--input_layer_value_files={','.join(values)}",
        "--output_filepath=outputs.bin",
    ]
    return shlex.join(words)
