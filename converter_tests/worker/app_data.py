"""Saves a TFLite file's inputs and expected outputs as raw bytes, with what an app's developer must know of them."""

import json
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..checks.evidence import Evidence
from ..compare import metrics, rows
from ..compare.tolerance import ATOL, RTOL
from ..core.artifact import NHWC, TensorInfo
from ..core.files import write_text
from ..core.finding import FindingKind, Severity
from ..core.result import Status
from ..core.text import render
from ..targets.formats.tflite import read_graph
from ..targets.wiring import as_in_file

_SAMPLES = 8
_HEADROOM = 2.0  # times the largest error of a reduced file here, since other kernels round in other ways

DATA_SAVED = FindingKind(
    "data-saved", Severity.NOTE, "its inputs and expected outputs are in test_data beside the file; see README.md there"
)


def save_for_app(evidence: Evidence, status: Status) -> Path:
    """Write the folder `test_data`, and return the file that lies beside it."""
    subject = evidence.subject
    file = evidence.file.artifact.path
    if file.parent != evidence.folder:
        file = Path(shutil.copyfile(file, evidence.folder / "model.tflite"))
    graph = read_graph(file, evidence.file.tools.options.get("signature", ""))
    samples = subject.ordinary[:_SAMPLES]
    folder = evidence.folder / "test_data"
    described: dict[str, list[dict[str, Any]]] = {"inputs": [], "outputs": []}
    shapes: list[dict[str, Any]] = [{} for _ in samples]
    for side, word in (("inputs", "input"), ("outputs", "expected")):
        calls = evidence.at_ends(side)[:_SAMPLES]
        for tensor in getattr(evidence.runner, side):
            if tensor.name not in calls[0]:
                continue
            index = graph.place_of(side, tensor.name)
            name = f"{word}_{index}.bin"
            for place, call in enumerate(calls):
                held = as_in_file(call[tensor.name], tensor)
                (folder / str(place)).mkdir(parents=True, exist_ok=True)
                (folder / str(place) / name).write_bytes(held.tobytes())
                shapes[place][name] = held.shape
            facts = _facts(tensor, index, name, graph.main.tensors[getattr(graph.main, side)[index]].name or b"")
            if side == "outputs":
                facts |= _tolerance(evidence, subject.names.index(tensor.model_name), tensor, status)
            described[side].append(facts)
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
    return file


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


def _tolerance(evidence: Evidence, output: int, tensor: TensorInfo, status: Status) -> dict[str, float | None]:
    """Return the error that each value may have, in the units of the saved bytes."""
    subject = evidence.subject
    samples = subject.ordinary[:_SAMPLES]
    expected = [sample.expected[output] for sample in samples]
    if not metrics.is_float(expected[0]):
        return {"atol": 0, "rtol": 0}
    atol = subject.rule.atol
    if atol is None:
        atol = ATOL * max(float(metrics.scale_of(array).max()) for array in expected)
    rtol = RTOL if subject.rule.rtol is None else subject.rule.rtol
    is_reduced = evidence.file.tools.is_reduced
    if status not in (Status.PASS, Status.BLIND):  # its errors must not become the measure
        return {"atol": None, "rtol": None} if is_reduced else {"atol": atol, "rtol": rtol}
    ran = zip(samples, evidence.file.ran, strict=False)
    actual = [rows.align(subject.names, one.expected, outputs, subject.rule)[output] for one, outputs in ran]
    worst = _largest_excess(expected, actual, 0.0 if is_reduced else rtol)
    if is_reduced:
        return {"atol": _HEADROOM * worst / (tensor.scale or 1) + (tensor.scale is not None), "rtol": 0}
    return {"atol": max(atol, _HEADROOM * worst), "rtol": rtol}


def _largest_excess(expected: Sequence[np.ndarray], actual: Sequence[np.ndarray], rtol: float) -> float:
    pairs = [(wanted, found) for wanted, found in zip(expected, actual, strict=True) if wanted.shape == found.shape]
    excesses = [np.abs(found - wanted) - rtol * np.abs(wanted) for wanted, found in pairs]
    return max((float(one[np.isfinite(one)].max(initial=0)) for one in excesses), default=0.0)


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
