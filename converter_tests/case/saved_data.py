"""Saves a case's inputs and expected outputs: in ONNX's test data layout, or as raw bytes for a TFLite app."""

import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..compare import metrics, rows
from ..compare.tolerance import ATOL, RTOL, WIDEST, Rule
from ..core.artifact import NHWC, Artifact, TensorInfo
from ..core.files import copy_whole, write_bytes, write_text, written_whole
from ..core.finding import FindingKind, Severity
from ..core.result import Status
from ..core.text import render
from ..model.subject import Subject
from ..targets.wiring import as_in_file
from ..verdict.evidence import Evidence

HEADROOM = 2.0  # times the file's own error here, since other kernels round in other ways

DATA_SAVED = FindingKind(
    "data-saved", Severity.NOTE, "its inputs and expected outputs are beside the file, in {subject}"
)

Arrays = Sequence[np.ndarray]


@dataclass(frozen=True)
class Expectation:
    """What one output must be on each call."""

    values: Arrays
    atol: float | None
    rtol: float | None
    from_file: int = 0  # the most values of one call that are the file's own, and not PyTorch's


def strict(expected: Arrays, rule: Rule) -> Expectation:
    """Return PyTorch's values of one output, with the strict rule's tolerance as a single pair of numbers."""
    if not metrics.is_float(expected[0]):
        return Expectation(expected, 0, 0)
    atol = ATOL * _scale(expected) if rule.atol is None else rule.atol
    return Expectation(expected, atol, max(RTOL, metrics.resolution(expected[0])) if rule.rtol is None else rule.rtol)


def met_by_float_file(expected: Arrays, actual: Arrays, rule: Rule) -> Expectation:
    widest = WIDEST * _scale(expected) if metrics.is_float(expected[0]) else 0.0
    return met_by(actual, strict(expected, rule), widest)


def met_by(actual: Arrays, wanted: Expectation, widest: float) -> Expectation:
    """Return an expectation that a file which has passed meets, and that is still narrow.

    The checks may have accepted values that are far from PyTorch's: the other side of a tie, a label that noise has
    flipped, padding. A tolerance that covered those would pass anything. So errors up to `widest` widen the tolerance,
    and for the others the file's own value is expected.
    """
    atol = wanted.atol or 0
    values, excesses, counts = [], [0.0], [0]
    for expected, found in zip(wanted.values, actual, strict=True):
        if expected.shape != found.shape:  # such as another number of boxes
            values.append(found)
            counts.append(found.size)
            continue
        size = np.abs(np.nan_to_num(metrics.wide(expected), nan=0, posinf=0, neginf=0))
        excess = np.asarray(metrics.errors(expected, found) - (wanted.rtol or 0) * size)
        is_far = excess > max(widest, atol)
        values.append(np.where(is_far, found, expected).astype(expected.dtype))
        excesses.append(float(excess[~is_far].max(initial=0)))
        counts.append(int(is_far.sum()))
    return Expectation(values, max(atol, HEADROOM * max(excesses)), wanted.rtol, max(counts))


def _scale(arrays: Arrays) -> float:
    return max(float(metrics.scale_of(array).max()) for array in arrays)


def in_order_of_file(subject: Subject, ran: Sequence[Arrays]) -> list[tuple[Arrays, Arrays]]:
    """Return each output's arrays from PyTorch and from the file. Rows in no fixed order take the file's."""
    calls = list(zip(subject.ordinary, ran, strict=False))
    expected = [rows.align(subject.names, actual, sample.expected, subject.rule) for sample, actual in calls]
    return list(zip(zip(*expected, strict=True), zip(*ran[: len(calls)], strict=True), strict=True))


def save_data(artifact: Artifact, subject: Subject, passed: Sequence[Arrays] = ()) -> None:
    """It is saved before the file runs, which may crash, and again with what the file returned if it has `passed`."""
    from onnx import numpy_helper  # ONNX is an extra

    from ..targets.formats.onnx import read_model, required_inputs

    rule = subject.rule
    # Without the probes: one atol cannot serve inputs that differ a hundredfold in size.
    outputs = [strict(one, rule) for one in zip(*(sample.expected for sample in subject.ordinary), strict=True)]
    if passed:
        outputs = [met_by_float_file(*pair, rule) for pair in in_order_of_file(subject, passed)]
    model = artifact.path
    if any(port.is_count for port in artifact.outputs):
        held = [
            TensorInfo(
                port.name, port.shape, port.dtype, count=port.count, row_axis=port.row_axis, is_count=port.is_count
            )
            for port in artifact.outputs
        ]
        outputs = list(_padded(dict(zip(held, outputs, strict=False)), held, len(subject.ordinary)).values())
    graph = read_model(model).graph
    by_name = {value.name: output for value, output in zip(graph.output, outputs, strict=False)}
    for number in range(len(subject.ordinary)):
        folder = model.with_name(f"test_data_set_{number}")
        folder.mkdir(exist_ok=True)
        given = dict(zip(subject.input_names, subject.arrays(number), strict=True))
        sides = {
            "input": [(value.name, given[value.name]) for value in required_inputs(graph)],
            "output": [(name, output.values[number]) for name, output in by_name.items()],
        }
        for side, tensors in sides.items():
            for index, (name, array) in enumerate(tensors):
                write_bytes(folder / f"{side}_{index}.pb", numpy_helper.from_array(array, name).SerializeToString())
    write_text(model.with_name("data.json"), json.dumps(_rules(by_name, rule)) + "\n")


def _rules(outputs: Mapping[str, Expectation], rule: Rule) -> dict[str, object]:
    """ONNX's layout has room for one atol and one rtol, so those are the widest that any output has."""
    atol = max(output.atol or 0 for output in outputs.values())
    return {
        "rtol": max(output.rtol or 0 for output in outputs.values()),
        "atol": atol,
        "atol_by_output": {name: output.atol for name, output in outputs.items() if 0 < (output.atol or 0) < atol},
        "from_file": {name: output.from_file for name, output in outputs.items() if output.from_file},
        "unordered": rule.unordered,
        **({"row_axis": dict(rule.row_axes)} if rule.row_axes else {}),
    }


# Saves a TFLite file's inputs and expected outputs as raw bytes, with what an app's developer must know of them.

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
    from ..targets.formats.tflite import read_flatbuffer  # its schema is slow to import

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
            {"folder": str(place), "made_from": sample.label.removeprefix("on "), "shapes": shapes[place]}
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
        **({"count": tensor.count, "row_axis": tensor.row_axis} if tensor.count else {}),
        **({"is_count": True} if tensor.is_count else {}),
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
    return _padded(expectations, evidence.runner.outputs, calls=len(subject.ordinary[:_SAMPLES]))


def _padded(
    expectations: Mapping[TensorInfo, Expectation], tensors: Sequence[TensorInfo], calls: int
) -> dict[TensorInfo, Expectation]:
    """Return the expectations as a file of fixed sizes meets them: with zeros after the rows, and with the counts."""
    padded = {}
    for tensor in tensors:
        if tensor.is_count:
            counted = [(one.row_axis, of.values) for one, of in expectations.items() if one.count == tensor.name]
            counts = [values[call].shape[axis] for axis, values in counted[:1] for call in range(calls)] or [0] * calls
            padded[tensor] = Expectation([np.full(tensor.shape, count, tensor.dtype) for count in counts], 0, 0)
        elif tensor in expectations:
            values = expectations[tensor].values
            if tensor.count:
                values = [_with_rows(one, tensor.row_axis, tensor.shape, tensor.zero_point or 0) for one in values]
            padded[tensor] = replace(expectations[tensor], values=values)
    return padded


def _with_rows(array: np.ndarray, axis: int, shape: Sequence[int], zero: int = 0) -> np.ndarray:
    padded = np.full(shape, zero, array.dtype)
    rows = np.moveaxis(padded, axis, 0)
    if array.size:
        given = np.moveaxis(array, axis, 0)[: len(rows)]
        rows[: len(given)] = given
    return padded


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
