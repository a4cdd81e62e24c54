"""Reads a ``.pte`` file as a `Graph`. The graph that it hands to each XNNPACK delegate is a body."""

import json
import math
import re
import tempfile
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from executorch.backends.xnnpack.serialization import xnnpack_graph_serialize as serialize
from executorch.exir import schema
from executorch.exir._serialize._flatbuffer import _flatc_decompile

from ...core.artifact import Precision
from ...core.trace import Grid, Operator, OperatorRole, reachable
from ..graph import Graph, GraphTensor, RealValues, WeightInput, dequantize, unpack_bits
from .executorch import PteMethod, dtype_of, read_method

_QUANTIZED = "quantized_decomposed::"
_QUANTIZE = f"{_QUANTIZED}quantize_per_tensor"
_DEQUANTIZE = f"{_QUANTIZED}dequantize_per_tensor"
_WEIGHTED = ("aten::convolution", "aten::addmm", "aten::mm", "aten::linear")
_SMALL_INTEGERS = ("int4", "int8", "uint8")
_SCALED = (*_SMALL_INTEGERS, "int16")  # the types that a quantized kernel takes with a scale
_XNNPACK_MOVING = ("XNNStaticTranspose", "XNNStaticReshape", "XNNStaticSlice", "XNNCopy")
_XNNPACK_ROLES = {"XNNConvert": OperatorRole.QUANTIZE, **dict.fromkeys(_XNNPACK_MOVING, OperatorRole.MOVE)}


def read_graph(path: Path, signature: str = "") -> Graph:
    return graph_of(read_method(path, signature))


def weights_beside(path: Path) -> list[Path]:
    """Only the file of its own name, though others may hold weights too."""
    return list(filter(Path.is_file, [path.with_suffix(".ptd")]))


def graph_of(method: PteMethod) -> Graph:
    """A tensor's key is its place among the method's values, or a delegate's number with its own there."""
    store = method.file.named_data
    named = {key: store.buffers[entry.buffer_index] for key, entry in store.pte_data.items()} if store else {}
    delegates = {
        number: _Delegate(method.file.program.backend_delegate_data[one.processed.index].data, named, number)
        for number, one in enumerate(method.plan.delegates)
        if one.id == "XnnpackBackend"
    }
    tensors: dict[Hashable, GraphTensor] = {
        place: _tensor(place, value) for place, value in enumerate(method.values) if isinstance(value, schema.Tensor)
    }
    inputs = {name: place for name, place in method.ports("inputs").items() if place in tensors}
    outputs = method.ports("outputs")
    ports = {*inputs.values(), *outputs.values()}
    known = {*inputs.values(), *(place for place, tensor in tensors.items() if tensor.is_stored)}
    operators = []
    for call in method.calls:
        if isinstance(call, schema.KernelCall):
            operators.append(_kernel(method, call, tensors))
            tensors |= _quantized_arguments(method, call, tensors)
        else:
            places = _tensor_places(method, call.args)
            reads = tuple(place for place in places if place in known)
            writes = tuple(place for place in places if place not in known)
            operators.append(Operator("", method.name_of(call), reads, writes, OperatorRole.CALL))
            for position, place in enumerate(call.args if call.delegate_index in delegates else ()):
                if place in ports and not tensors[place].grid:
                    tensors[place] = replace(tensors[place], grid=delegates[call.delegate_index].grid_at(position))
        known.update(operators[-1].outputs)
    # Integers that a kernel computes lose nothing more, whatever scale they are then read with.
    exact = (key for operator in operators if operator.role is OperatorRole.INTEGER for key in operator.outputs)
    moves = [operator for operator in operators if operator.role is OperatorRole.MOVE]
    for key in reachable(exact, lambda key: (moved for one in moves if key in one.inputs for moved in one.outputs)):
        if tensors[key].is_quantized:
            tensors[key] = replace(tensors[key], precision=Precision.FP32)
    for delegate in delegates.values():
        tensors |= delegate.tensors

    def weight_inputs() -> Iterator[WeightInput]:
        for delegate in delegates.values():
            yield from delegate.weight_inputs()

    bodies = [delegate.operators for delegate in delegates.values()]
    return Graph(operators, bodies, tensors, inputs, outputs, weight_inputs, method)


def _tensor(place: int, value: Any) -> GraphTensor:
    dtype = dtype_of(value)
    is_beside = value.extra_tensor_info and value.extra_tensor_info.location == schema.TensorDataLocation.EXTERNAL
    return GraphTensor(
        f"constant {place}",
        dtype,
        tuple(value.sizes),
        Precision.FP16 if dtype == "float16" else Precision.FP32,
        is_reduced=dtype in (*_SMALL_INTEGERS, "float16"),
        is_stored=not value.allocation_info and bool(value.data_buffer_idx or is_beside),
    )


def _tensor_places(method: PteMethod, arguments: list[int]) -> list[int]:
    """Return the tensors among these arguments, and those in their lists."""
    places = []
    for place in arguments:
        value = method.values[place]
        if isinstance(value, schema.TensorList):
            places += value.items
        elif isinstance(value, schema.Tensor):
            places.append(place)
    return places


def _kernel(method: PteMethod, call: Any, tensors: Mapping[Hashable, GraphTensor]) -> Operator:
    """The last argument is what the kernel returns."""
    name = method.name_of(call)
    writes = tuple(_tensor_places(method, call.args[-1:]))
    reads = tuple(place for place in _tensor_places(method, call.args[:-1]) if place not in writes)
    role = OperatorRole.MOVE if "copy" in name or name == "aten::cat" else OperatorRole.COMPUTE
    if name.startswith(_QUANTIZED) and "quantize_per" in name:
        role = OperatorRole.QUANTIZE
    dtypes = {tensors[place].dtype for place in (*reads, *writes)}
    if role is OperatorRole.COMPUTE and not dtypes.isdisjoint(_SCALED) and dtypes.isdisjoint(("float16", "bfloat16")):
        role = OperatorRole.INTEGER
    return Operator("", name, reads, writes, role, name in _WEIGHTED and tensors[call.args[0]].dtype == "float32")


def _quantized_arguments(
    method: PteMethod, call: Any, tensors: Mapping[Hashable, GraphTensor]
) -> dict[Hashable, GraphTensor]:
    """Return the tensors that a kernel takes with a scale, with what that tells of them."""
    name = method.name_of(call)
    if not name.startswith(_QUANTIZED):
        return {}
    if name in (_QUANTIZE, _DEQUANTIZE):
        scale, zero = (method.values[place] for place in call.args[1:3])
        if not tensors[call.args[0]].is_stored and isinstance(scale, schema.Double):
            place = call.args[-1 if name == _QUANTIZE else 0]
            grid = tensors[place].grid or Grid.of(scale.double_val, zero.int_val, tensors[place].dtype)
            return {place: replace(tensors[place], precision=Precision.INT8, grid=grid)}
    integers = (place for place in _tensor_places(method, call.args) if tensors[place].dtype in _SCALED)
    return {
        place: replace(tensors[place], precision=Precision.INT8_DYNAMIC)
        for place in integers
        if not tensors[place].is_quantized
    }


class _Delegate:
    def __init__(self, payload: bytes, named_data: Mapping[str, bytes], number: int) -> None:
        self._header = serialize.XNNHeader.from_bytes(payload[: serialize.XNNHeader.EXPECTED_LENGTH])
        self._payload = payload
        self._named_data = named_data
        self._number = number
        graph = _decompiled(payload[self._header.flatbuffer_offset :][: self._header.flatbuffer_size])
        self._stored = graph.get("constant_data", [])
        self._nodes = [(node["xnode_union_type"], node["xnode_union"]) for node in graph["xnodes"]]
        self._values: dict[Hashable, Any] = {}
        for held in (value["xvalue_union"] for value in graph["xvalues"]):
            value = {**held.get("tensor_value", held), "quant_params": held.get("quant_params", {})}
            self._values[number, value["id_out"]] = value
        self.tensors = {key: self._tensor(value) for key, value in self._values.items()}
        self.operators = [self._operator(kind, node) for kind, node in self._nodes]

    def _tensor(self, value: Mapping[str, Any]) -> GraphTensor:
        # A quantized type starts with q. Then c stands for a scale for each channel, b for each block, and d for one
        # that is found at run time.
        kind = value["datatype"].removeprefix("xnn_datatype_")
        dtype = re.sub(r"^q[cbdp]?", "", kind).replace("fp", "float")
        is_stored = bool(value["constant_buffer_idx"])
        precision = Precision.FP16 if kind == "fp16" else Precision.FP32
        grid = None
        if kind in ("qint8", "quint8") and not is_stored:
            precision = Precision.INT8
            grid = Grid.of(float(_floats(value["quant_params"]["scale"])), value["quant_params"]["zero_point"], dtype)
        elif kind.startswith("q"):
            precision = Precision.INT8_DYNAMIC
        name = f"constant {value['id_out']} of delegate {self._number}"
        is_reduced = dtype in (*_SMALL_INTEGERS, "float16")
        return GraphTensor(name, dtype, tuple(value["dims"]), precision, is_reduced, is_stored, kind == "qbint4", grid)

    def _operator(self, kind: str, node: Mapping[str, Any]) -> Operator:
        keys = {field: (self._number, node[field]) for field in node if field.endswith("_id")}
        keys = {field: key for field, key in keys.items() if key in self.tensors}  # an optional one may be absent
        reads = tuple(key for field, key in keys.items() if not field.startswith("output"))
        writes = tuple(key for field, key in keys.items() if field.startswith("output"))
        weights = self.tensors.get(keys.get("filter_id"))
        if weights is None or not weights.is_stored:
            return Operator("", kind, reads, writes, _XNNPACK_ROLES.get(kind, OperatorRole.COMPUTE))
        module = f"weights {node['filter_id']} of delegate {self._number}"
        return Operator(module, kind, reads, writes, in_float=weights.dtype == "float32")

    def grid_at(self, position: int) -> Grid | None:
        """Return the grid of an argument of the delegate's call. A float one may be moved before it is cast."""
        moves = [(*operator.inputs, *operator.outputs) for operator in self.operators if operator.only_moves]
        arguments = (key for key, value in self._values.items() if value["external_id"] == position)
        linked = reachable(arguments, lambda key: (other for move in moves if key in move for other in move))
        return next(filter(None, (self.tensors[key].grid for key in linked)), None)

    def weight_inputs(self) -> Iterator[WeightInput]:
        for (kind, node), operator in zip(self._nodes, self.operators, strict=True):
            key = self._number, node.get("filter_id")
            if key in self.tensors and self.tensors[key].is_stored:
                yield WeightInput(operator, self._real(key), -1 if "Depthwise" in kind else 0, [key])

    def _real(self, key: Hashable) -> RealValues | None:
        """Weights in a ``.ptd`` file are not read."""
        tensor = self.tensors[key]
        parameters = self._values[key]["quant_params"]
        data = self._data(self._values[key]["constant_buffer_idx"])
        if data is not None and tensor.dtype in ("float32", "float16"):
            return RealValues(np.frombuffer(data, tensor.dtype).reshape(tensor.shape))
        scales = self._scales(parameters)
        if data is None or scales is None or not tensor.is_quantized or tensor.dtype not in _SMALL_INTEGERS:
            return None
        if tensor.dtype == "int4":
            packed = np.frombuffer(data, np.uint8).reshape(tensor.shape[0], -1)
            values, zero = unpack_bits(packed, 4)[:, : math.prod(tensor.shape[1:])], 8
        else:
            values, zero = np.frombuffer(data, tensor.dtype), parameters.get("zero_point", 0)
        values = values.reshape(tensor.shape)
        if "group_size" in parameters:
            return dequantize(values, scales.reshape(*tensor.shape[:-1], -1), zero, -1, parameters["group_size"])
        return dequantize(values, scales, zero, parameters.get("channel_dim", 0))

    def _scales(self, parameters: Mapping[str, Any]) -> np.ndarray | None:
        if "channel_dim" not in parameters:
            return _floats(parameters["scale"]) if "scale" in parameters else None
        data = self._data(parameters["scale_buffer_idx"]) if parameters.get("scale_buffer_idx") else None
        if data is None:
            return None
        if "group_size" in parameters:  # they are bfloat16, which is the upper half of a float32
            return _floats(np.frombuffer(data, np.uint16).astype(np.uint32) << 16)
        return np.frombuffer(data, np.float32)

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
