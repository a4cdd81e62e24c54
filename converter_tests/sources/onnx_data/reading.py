"""Reads one model's folder of test data. Anything missing or damaged is an error, never a pass."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from ...compare.tolerance import Rule
from ...core.arrays import read_npz
from ...core.errors import CaseError, describe, some
from ...core.files import MIB, refuse_lfs_pointer, shown
from ...core.store import read_json
from ...targets.formats.onnx import read_model, required_inputs
from .finding import entries

# The defaults of ONNX's own test runner.
RTOL = 1e-3
ATOL = 1e-7
_MESSAGES: dict[str, Any] = {
    "tensor_type": onnx.TensorProto,
    "sequence_type": onnx.SequenceProto,
    "optional_type": onnx.OptionalProto,
    "map_type": onnx.MapProto,
}


@dataclass(frozen=True)
class DataSet:
    name: str
    inputs: dict[str, Any]  # by the graph's names: arrays, lists of them, or None for an empty optional
    outputs: dict[str, Any]


@dataclass(frozen=True)
class StoredTest:
    model: Path
    sets: list[DataSet]
    rule: Rule
    atols: dict[str, float]  # by output, where they are narrower than the rule's


def read_folder(folder: Path) -> StoredTest:
    inside = entries(folder)
    models = [path for path in inside if path.suffix.lower() == ".onnx"]
    models = [path for path in models if path.name.lower() == "model.onnx"] or models
    if len(models) != 1:
        raise CaseError(
            f"{shown(folder)} needs model.onnx or a single .onnx file, but has {some(m.name for m in models) or 'none'}"
        )
    refuse_lfs_pointer(models[0])
    graph = read_model(models[0]).graph
    sets = [
        _read_set(path, graph) for path in inside if path.name.lower().startswith("test_data_set") and path.is_dir()
    ]
    sets += [_read_legacy(path, graph) for path in inside if re.fullmatch(r"test_data_.*\.npz", path.name.lower())]
    if not sets:
        raise CaseError(
            f"{shown(folder)} has no test_data_set_* folder or test_data_*.npz file, so nothing can be compared"
        )
    return StoredTest(models[0], sets, *_rules(folder / "data.json"))


def _rules(path: Path) -> tuple[Rule, dict[str, float]]:
    data = read_json(path, MIB) if path.is_file() else {}
    try:
        rtol = float(data.get("rtol", RTOL))
        atol = float(data.get("atol", ATOL))
        atols = {name: float(value) for name, value in data.get("atol_by_output", {}).items()}
        if not all(0 <= number < math.inf for number in (rtol, atol, *atols.values())):
            raise ValueError
    except (AttributeError, TypeError, ValueError):
        raise CaseError(f"{shown(path)} must be an object whose rtol and atol are numbers of at least 0") from None
    axes = data.get("row_axis", {})
    if not (isinstance(axes, dict) and all(type(axis) is int for axis in axes.values())):
        raise CaseError(f"row_axis in {shown(path)} must be an object that gives an axis for each output's name")
    return Rule(rtol, atol, data.get("unordered") is True, needs_variation=False, row_axes=tuple(axes.items())), atols


def _read_set(folder: Path, graph: Any) -> DataSet:
    inputs = _read_side(folder, "input", required_inputs(graph), graph.input)
    return DataSet(folder.name, inputs, _read_side(folder, "output", graph.output, graph.output))


def _read_side(folder: Path, side: str, required: Sequence[Any], declared: Sequence[Any]) -> dict[str, Any]:
    matches = ((re.fullmatch(rf"{side}_(\d+)\.pb", path.name.lower()), path) for path in entries(folder))
    files = {int(match[1]): path for match, path in matches if match}
    by_position = declared if len(files) == len(declared) else required
    by_name = {value.name: value for value in declared}
    values: dict[str, Any] = {}
    for number, path in sorted(files.items()):
        refuse_lfs_pointer(path)
        data = path.read_bytes()
        # Its name is in a different field for each kind of value, and its kind is known only from the graph.
        kinds = {value.type.WhichOneof("value") for value in declared}
        names = [_name_in(data, message) for kind, message in _MESSAGES.items() if kind in kinds]
        value = next((by_name[name] for name in names if name in by_name), None)
        if value is None and number >= len(by_position):
            raise CaseError(f"{shown(path)} has no place: the model has {len(required)} {side}s")
        value = by_position[number] if value is None else value
        if value.name in values:
            raise CaseError(f"{shown(path)} is the second file for the {side} {value.name}")
        values[value.name] = _decode(path, data, value)
    absent = [value.name for value in required if value.name not in values]
    if absent:
        raise CaseError(f"{shown(folder)} has no {side}_N.pb for {some(absent)}")
    return values


def _name_in(data: bytes, message: Any) -> str:
    try:
        return str(message.FromString(data).name)
    except (DecodeError, UnicodeDecodeError):
        return ""


def _decode(path: Path, data: bytes, value: Any) -> Any:
    kind = value.type.WhichOneof("value")
    if kind not in _MESSAGES:
        raise CaseError(f"{shown(path)}: {value.name} is a {kind}, which is not supported")
    try:
        proto = _MESSAGES[kind].FromString(data)
        if kind == "tensor_type":
            if not proto.data_type:
                raise ValueError("it holds no tensor")
            return numpy_helper.to_array(proto, str(path.parent))
        if not data:
            raise ValueError("it is empty")
        readers: dict[str, Any] = {
            "sequence_type": numpy_helper.to_list,
            "optional_type": numpy_helper.to_optional,
            "map_type": numpy_helper.to_dict,
        }
        return readers[kind](proto)
    except (DecodeError, ValueError, TypeError, KeyError, OSError, onnx.checker.ValidationError) as error:
        raise CaseError(f"{shown(path)} is truncated, or its data has been stripped: {describe(error)}") from None


def _read_legacy(path: Path, graph: Any) -> DataSet:
    arrays = read_npz(path)
    sides = []
    for key, values in (("inputs", required_inputs(graph)), ("outputs", graph.output)):
        stacked = arrays.get(key)
        if stacked is None or stacked.ndim == 0 or len(stacked) != len(values):
            raise CaseError(f"{shown(path)} needs an array '{key}' that holds {len(values)}; it has {some(arrays)}")
        sides.append({value.name: stacked[index, ...] for index, value in enumerate(values)})
    return DataSet(path.name, *sides)
