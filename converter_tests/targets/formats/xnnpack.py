"""Reads the graph that a ``.pte`` file hands to its XNNPACK delegate."""

import json
import math
import re
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from executorch.backends.xnnpack.serialization import xnnpack_graph_serialize as serialize
from executorch.exir._serialize._flatbuffer import _flatc_decompile

from ...core.trace import Grid, Operator, StoredWeights, unpack_bits

BACKEND = "XnnpackBackend"
_ACTIVATIONS = {"qint8": "int8", "quint8": "uint8"}
_WEIGHT_BITS = {"qint8": 8, "quint8": 8, "qcint8": 8, "qcint4": 4, "qbint4": 4}
_MOVING = ("XNNConvert", "XNNStaticTranspose", "XNNStaticReshape", "XNNStaticSlice", "XNNCopy")


@dataclass(frozen=True)
class Value:
    kind: str  # as XNNPACK calls its type, such as fp32 or qint8
    shape: tuple[int, ...]
    constant: int  # its place among the stored data, or 0 for an activation
    external: int  # its place among the arguments of the delegate's call
    parameters: Mapping[str, Any]

    @property
    def bits(self) -> int | None:
        """Those of quantized weights."""
        return _WEIGHT_BITS.get(self.kind) if self.constant else None

    @property
    def grid(self) -> Grid | None:
        if self.constant or self.kind not in _ACTIVATIONS:
            return None
        return Grid.of(float(_floats(self.parameters["scale"])), self.parameters["zero_point"], _ACTIVATIONS[self.kind])


class Delegate:
    def __init__(self, payload: bytes, named_data: Mapping[str, bytes], number: int) -> None:
        self._header = serialize.XNNHeader.from_bytes(payload[: serialize.XNNHeader.EXPECTED_LENGTH])
        self._payload = payload
        self._named_data = named_data
        self.number = number
        graph = _decompiled(payload[self._header.flatbuffer_offset :][: self._header.flatbuffer_size])
        self._stored = graph.get("constant_data", [])
        self.nodes = [(node["xnode_union_type"], node["xnode_union"]) for node in graph["xnodes"]]
        self.values: dict[int, Value] = {}
        for held in (value["xvalue_union"] for value in graph["xvalues"]):
            tensor = held.get("tensor_value", held)
            self.values[tensor["id_out"]] = Value(
                tensor["datatype"].removeprefix("xnn_datatype_"),
                tuple(tensor["dims"]),
                tensor["constant_buffer_idx"],
                tensor["external_id"],
                held.get("quant_params", {}),
            )

    def grid_at(self, place: int) -> Grid | None:
        """Return the grid of an argument of the delegate's call. A float one has that of its cast."""
        reached = [key for key, value in self.values.items() if value.external == place]
        for key in reached:
            if self.values[key].grid:
                return self.values[key].grid
            moves = ({node["input_id"], node["output_id"]} for kind, node in self.nodes if kind in _MOVING)
            reached += (other for ends in moves if key in ends for other in ends if other not in reached)
        return None

    def result_grids(self) -> list[Grid]:
        kinds = set(_MOVING) - {"XNNConvert"}
        results = (node.get("output_id") for kind, node in self.nodes if kind not in kinds)
        return list(filter(None, (self.values[key].grid for key in results if key in self.values)))

    def layers(self) -> Iterator[tuple[str, int]]:
        """Yield each operator that has stored weights, with their key."""
        for kind, node in self.nodes:
            if "filter_id" in node and self.values[node["filter_id"]].constant:
                yield kind, node["filter_id"]

    def stored_weights(self) -> Iterator[StoredWeights]:
        for kind, key in self.layers():
            found = self._real(self.values[key])
            if found:
                operator = Operator(f"weights {key} of delegate {self.number}", kind)
                yield StoredWeights.along(-1 if "Depthwise" in kind else 0, operator, *found, {(self.number, key)})

    def _real(self, value: Value) -> tuple[np.ndarray, np.ndarray | None] | None:
        """Return weights as real numbers, and the step at each. Those in a ``.ptd`` file are not read."""
        data = self._data(value.constant)
        if data is not None and value.kind in ("fp32", "fp16"):
            return np.frombuffer(data, value.kind.replace("fp", "float")).reshape(value.shape), None
        scales = self._scales(value)
        if data is None or scales is None or not value.bits:
            return None
        numbers = np.frombuffer(data, np.int8 if value.kind in ("qint8", "qcint8") else np.uint8)
        if value.bits == 4:
            numbers = unpack_bits(numbers.reshape(value.shape[0], -1), 4)[:, : math.prod(value.shape[1:])]
        zero = 8 if value.bits == 4 else value.parameters.get("zero_point", 0)
        return (numbers.reshape(value.shape).astype(np.float32) - zero) * scales, scales

    def _scales(self, value: Value) -> np.ndarray | None:
        parameters = value.parameters
        if "channel_dim" not in parameters:
            return _floats(parameters["scale"]) if "scale" in parameters else None
        data = self._data(parameters["scale_buffer_idx"]) if parameters.get("scale_buffer_idx") else None
        if data is None:
            return None
        if "group_size" in parameters:  # they are bfloat16, which is the upper half of a float32
            scales = _floats(np.frombuffer(data, np.uint16).astype(np.uint32) << 16)
            return np.repeat(scales, parameters["group_size"]).reshape(value.shape)
        along = [-1 if axis == parameters["channel_dim"] else 1 for axis in range(len(value.shape))]
        return np.frombuffer(data, np.float32).reshape(along)

    def _data(self, place: int) -> bytes | None:
        entry = self._stored[place]
        if entry.get("named_key"):
            return self._named_data.get(entry["named_key"])
        start = self._header.constant_data_offset + entry["offset"]
        return self._payload[start : start + entry["size"]]


def _decompiled(flatbuffer: bytes) -> Any:
    """The decompiler rounds floats to six decimals, so its schema is made to read their bits as integers."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "schema.fbs").write_bytes(re.sub(rb"\bfloat\b", b"uint", serialize._get_schema_bytes()))
        (folder / "graph.bin").write_bytes(flatbuffer)
        _flatc_decompile(name, str(folder / "schema.fbs"), str(folder / "graph.bin"), ["--raw-binary"])
        return json.loads((folder / "graph.json").read_bytes())


def _floats(bits: Any) -> np.ndarray:
    return np.asarray(bits, np.uint32).view(np.float32)
