"""What a ``.tflite`` file holds, read from its flatbuffer."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from ...core.artifact import Artifact, Precision
from ...core.errors import CaseError, some
from ..interface import Options

_LIMITS = {"INT8": "int8", "UINT8": "uint8", "INT16": "int16"}
_CASTS = ("QUANTIZE", "DEQUANTIZE")
# For each operator with weights, the positions of its activation, its weights and its bias.
WEIGHTED = {
    "CONV_2D": (0, 1, 2),
    "DEPTHWISE_CONV_2D": (0, 1, 2),
    "FULLY_CONNECTED": (0, 1, 2),
    "CONV_3D": (0, 1, 2),
    "TRANSPOSE_CONV": (2, 1, 3),
}


def _names(enum: type) -> dict[int, str]:
    return {value: name for name, value in vars(enum).items() if name.isupper()}


def is_quantized(tensor: Any) -> bool:
    return (
        tensor.quantization is not None and tensor.quantization.scale is not None and len(tensor.quantization.scale) > 0
    )


def layer_name(output: Any, *weights: Any) -> str:
    """The PyTorch module that made a tensor, where names say so, as litert-torch's do.

    An output of the file is named after its signature, and then its weights may still tell.
    """
    names = [(tensor.name or b"").decode(errors="replace") for tensor in (output, *weights)]
    name = next((name for name in names if "Flat_" in name), names[0])
    # A fused operator lists its parts last first: relu, batch norm, convolution. The first of them is the layer.
    scopes = [scope for scope in name.split(";") if "Flat_" in scope]
    if not scopes:
        return name[:120]
    steps = re.split(r"Flat_\w+/?", scopes[-1], maxsplit=1)[1].split("/")[1:]
    # Each step reads package.Class_attribute. Class names start with a capital; attributes may hold underscores.
    attributes = [re.sub(r"^.*?\.?_?[A-Z][A-Za-z0-9]*(_[A-Z][A-Za-z0-9]*)*_", "", step, count=1) for step in steps]
    return ".".join(attributes) or "(the model's own forward)"


class Graph:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.main = model.subgraphs[0]
        self._op_names, self._type_names = _names(schema.BuiltinOperator), _names(schema.TensorType)

    def op_name(self, op: Any) -> str:
        code = self.model.operatorCodes[op.opcodeIndex]
        return self._op_names.get(max(code.builtinCode, code.deprecatedBuiltinCode), "UNKNOWN")

    def type_name(self, tensor: Any) -> str:
        return self._type_names.get(tensor.type, "UNKNOWN")

    def data(self, tensor: Any) -> Any:
        """A constant's bytes, or None for an activation."""
        data = self.model.buffers[tensor.buffer].data
        return data if data is not None and len(data) else None

    def _ops(self) -> Iterator[tuple[str, list[Any], list[Any]]]:
        for subgraph in self.model.subgraphs:
            for op in subgraph.operators or ():
                sides = ([subgraph.tensors[i] if i >= 0 else None for i in side] for side in (op.inputs, op.outputs))
                yield self.op_name(op), next(sides), next(sides)

    @property
    def precision(self) -> Precision:
        tensors = [tensor for subgraph in self.model.subgraphs for tensor in subgraph.tensors or ()]
        quantized = [tensor for tensor in tensors if is_quantized(tensor) and "INT" in self.type_name(tensor)]
        if quantized:
            return Precision.INT8 if any(self.data(t) is None for t in quantized) else Precision.INT8_DYNAMIC
        return Precision.FP16 if any(self.type_name(tensor) == "FLOAT16" for tensor in tensors) else Precision.FP32

    @property
    def quantized_ops(self) -> int:
        """How many operators do more than cast an input or output."""
        return sum(
            any(
                t
                and (is_quantized(t) or self.type_name(t) == "FLOAT16")
                and (name not in _CASTS or self.data(t) is not None)
                for t in inputs
            )
            for name, inputs, _ in self._ops()
        )

    def float_ops(self) -> tuple[str, ...]:
        """For int8, the operators that compute in float; otherwise, those whose weights are still float32."""
        static = self.precision is Precision.INT8
        counts: Counter[str] = Counter()
        for name, inputs, outputs in self._ops():
            if static:
                counts[name] += name not in _CASTS and any(self.type_name(t) == "FLOAT32" for t in outputs)
            elif name in WEIGHTED or name in ("BATCH_MATMUL", "EMBEDDING_LOOKUP"):
                counts[name] += self.type_name(inputs[1]) == "FLOAT32" and self.data(inputs[1]) is not None
        return tuple(f"{name} x{count}" for name, count in counts.most_common() if count)

    def summary(self) -> str:
        return f"{self.quantized_ops} operators are quantized; left in float: {', '.join(self.float_ops()) or 'none'}"

    @property
    def has_quantized_io(self) -> bool:
        return any(is_quantized(self.main.tensors[index]) for index in (*self.main.inputs, *self.main.outputs))

    def inconsistencies(self) -> list[str]:
        """Kernels take a bias's scale to be its input's times its weights', whatever the file says."""
        found = []
        for name, inputs, outputs in self._ops():
            if name not in WEIGHTED or len(inputs) <= WEIGHTED[name][2]:
                continue
            activation, weights, bias = (inputs[position] for position in WEIGHTED[name])
            if (
                not bias
                or self.data(bias) is None
                or not all(map(is_quantized, (activation, weights, bias, outputs[0])))
            ):
                continue
            values = np.frombuffer(bytes(self.data(bias)), self.type_name(bias).lower())
            used = np.asarray(activation.quantization.scale[0] * np.asarray(weights.quantization.scale), float)
            steps = np.abs(values * (used - bias.quantization.scale)).max() / outputs[0].quantization.scale[0]
            if steps > 1:
                found.append(f"the bias scale of {layer_name(outputs[0])} ({name}) is off by {steps:.0f} output steps")
        return found

    def ranges(self, side: str) -> dict[str, tuple[float, float]]:
        """What each of the "inputs" or "outputs" can represent, by name. A float one has its cast's range."""
        signatures = [entry for entry in self.model.signatureDefs or () if entry.subgraphIndex == 0]
        named = {end.name: end.tensorIndex for entry in signatures for end in getattr(entry, side)} or {
            self.main.tensors[index].name: index for index in getattr(self.main, side)
        }
        casts = [op for op in self.main.operators or () if self.op_name(op) in _CASTS]
        pairs = [(int(op.inputs[0]), int(op.outputs[0])) for op in casts]
        behind = dict(pairs if side == "inputs" else (pair[::-1] for pair in pairs))
        ranges = {}
        for name, index in named.items():
            tensor = self.main.tensors[index if is_quantized(self.main.tensors[index]) else behind.get(index, index)]
            if limits := self.range_of(tensor):
                ranges[name.decode(errors="replace")] = limits
        return ranges

    def range_of(self, tensor: Any) -> tuple[float, float] | None:
        if not is_quantized(tensor) or self.type_name(tensor) not in _LIMITS:
            return None
        limits, parameters = np.iinfo(_LIMITS[self.type_name(tensor)]), tensor.quantization
        scale, zero = float(parameters.scale[0]), 0 if parameters.zeroPoint is None else int(parameters.zeroPoint[0])
        return (limits.min - zero) * scale, (limits.max - zero) * scale


def read_graph(path: Path) -> Graph:
    from ai_edge_litert.tools import flatbuffer_utils

    return Graph(flatbuffer_utils.read_model_from_bytearray(bytearray(path.read_bytes())))


def serialise(graph: Graph) -> bytes:
    from ai_edge_litert.tools import flatbuffer_utils

    return bytes(flatbuffer_utils.convert_object_to_bytearray(graph.model))


def check(artifact: Artifact, options: Options) -> None:
    with artifact.path.open("rb") as file:
        if file.read(8)[4:] != b"TFL3":
            raise CaseError(f"{artifact.path.name} is not a TFLite file")
    if artifact.precision is Precision.FP32:
        return
    graph = read_graph(artifact.path)
    if graph.precision is not artifact.precision or (artifact.unquantized and not graph.quantized_ops):
        raise CaseError(f"the file should be {artifact.precision}, but is {graph.precision}: {graph.summary()}")
    if problems := graph.inconsistencies():
        raise CaseError(f"the file's quantization parameters contradict one another: {some(problems, 2)}")
    if options.get("io") == "int" and not graph.has_quantized_io:
        raise CaseError("io=int was asked for, but none of the file's inputs and outputs is quantized")
