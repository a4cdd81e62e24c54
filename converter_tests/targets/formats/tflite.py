"""What a ``.tflite`` file holds, read from its flatbuffer."""

import copy
import functools
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from ...core.artifact import Artifact, Precision
from ...core.errors import CaseError, some
from ...core.trace import Grid, Operator, ReducedConstant, Roundings
from ..interface import Options
from .tflite_names import layer_name, sole_scopes

_WITH_GRIDS = ("INT8", "UINT8", "INT16")
_CASTS = ("QUANTIZE", "DEQUANTIZE")
# These only move values, so they round nothing.
_MOVING = {"RESHAPE", "TRANSPOSE", "SQUEEZE", "EXPAND_DIMS", "SLICE", "STRIDED_SLICE", "GATHER", "GATHER_ND", "TILE"}
_MOVING |= {"CONCATENATION", "SPLIT", "PAD", "BROADCAST_TO", "SHAPE"}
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


def is_blockwise(tensor: Any) -> bool:
    """Its scales are another tensor, with one for each block of a row."""
    return isinstance(getattr(tensor.quantization, "details", None), schema.BlockwiseQuantizationT)


class Graph:
    """One signature of a file, and the subgraphs that it calls. By default it is the first."""

    def __init__(self, model: Any, signature: str = "") -> None:
        self.model = model
        entries = model.signatureDefs or ()
        self.signature = next((entry for entry in entries if signature.encode() in (b"", entry.signatureKey)), None)
        self.index = self.signature.subgraphIndex if self.signature else 0
        self.main = model.subgraphs[self.index]
        self._op_names = _names(schema.BuiltinOperator)
        self._type_names = _names(schema.TensorType)

    def op_name(self, op: Any) -> str:
        code = self.model.operatorCodes[op.opcodeIndex]
        return self._op_names.get(max(code.builtinCode, code.deprecatedBuiltinCode), "UNKNOWN")

    def type_name(self, tensor: Any) -> str:
        return self._type_names.get(tensor.type, "UNKNOWN")

    def data(self, tensor: Any) -> Any:
        """A constant's bytes, or None for an activation."""
        data = self.model.buffers[tensor.buffer].data
        return data if data is not None and len(data) else None

    def stored_shape(self, key: int) -> tuple[int, ...]:
        tensor = self.main.tensors[key]
        return () if self.data(tensor) is None or tensor.shape is None else tuple(map(int, tensor.shape))

    def constants(self) -> set[int]:
        """The tensors that do not depend on the input: stored ones, and what is computed from those alone."""
        known = {index for index, tensor in enumerate(self.main.tensors) if self.data(tensor) is not None}
        for op in self.main.operators or ():
            if len(op.inputs) and known.issuperset(index for index in op.inputs if index >= 0):
                known.update(op.outputs)
        return known

    @functools.cached_property
    def _sole_scopes(self) -> set[str]:
        parts = self.model.subgraphs
        return sole_scopes(part.tensors[index] for part in parts for op in part.operators or () for index in op.outputs)

    def describe(self, op: Any) -> Operator:
        inputs = tuple(int(index) for index in op.inputs if index >= 0)
        stored = [self.main.tensors[index] for index in inputs if self.data(self.main.tensors[index]) is not None]
        two = len(inputs) == 2 and not stored and self.op_name(op) in ("ADD", "SUB", "MUL", "DIV")
        made = [self.main.tensors[index] for index in op.outputs[:1]]
        name = layer_name(*made, *stored, of_two_activations=two, taken=self._sole_scopes) if made else ""
        only_moves = self.op_name(op) in (*_MOVING, *_CASTS)
        return Operator(name, self.op_name(op), inputs, tuple(map(int, op.outputs)), only_moves)

    def parts(self) -> Iterator["Graph"]:
        """Yield a graph for the signature's own subgraph, and one for each subgraph that it calls."""
        reached = [self.index]
        for index in reached:
            part = copy.copy(self)
            part.index = index
            part.main = self.model.subgraphs[index]
            yield part
            for op in part.main.operators or ():
                settings = (vars(options) for options in (op.builtinOptions, op.builtinOptions2) if options)
                called = {value for one in settings for key, value in one.items() if key.endswith("SubgraphIndex")}
                reached += called.difference(reached)

    def _ops(self) -> Iterator[tuple[str, list[Any], list[Any]]]:
        for subgraph in (part.main for part in self.parts()):
            for op in subgraph.operators or ():
                sides = ([subgraph.tensors[i] if i >= 0 else None for i in side] for side in (op.inputs, op.outputs))
                yield self.op_name(op), next(sides), next(sides)

    def _tensors(self) -> list[Any]:
        return [tensor for _, inputs, outputs in self._ops() for tensor in (*inputs, *outputs) if tensor]

    def _is_integer(self, tensor: Any) -> bool:
        return (is_quantized(tensor) or is_blockwise(tensor)) and "INT" in self.type_name(tensor)

    def _is_reduced(self, tensor: Any) -> bool:
        return self._is_integer(tensor) or self.type_name(tensor).startswith(("FLOAT16", "BFLOAT16", "FLOAT8"))

    def reduced_tensors(self) -> set[int]:
        """Those of less precision than float32, and the constants that are computed from them."""
        reduced = {index for index, tensor in enumerate(self.main.tensors) if self._is_reduced(tensor)}
        constants = self.constants()
        for op in self.main.operators or ():
            if not reduced.isdisjoint(op.inputs):
                reduced |= constants.intersection(op.outputs)
        return reduced

    def reduced_constants(self) -> list[ReducedConstant]:
        found = []
        for part in self.parts():
            read = {int(index) for op in part.main.operators or () for index in op.inputs if index >= 0}
            for index in sorted(read):
                tensor = part.main.tensors[index]
                if self._is_reduced(tensor) and self.data(tensor) is not None:
                    size = 1 if tensor.shape is None else int(np.prod(tensor.shape))
                    found.append(ReducedConstant((part.index, index), layer_name(tensor), size))
        return found

    def roundings(self) -> Roundings | None:
        """Return None if the file stores quantized weights or computes in reduced precision."""
        for name, inputs, _ in self._ops():
            if name not in (*_CASTS, "CAST", *_MOVING) and any(map(self._is_reduced, filter(None, inputs))):
                return None
        reduced = list(filter(self._is_reduced, self._tensors()))
        stored = [tensor for tensor in reduced if self.data(tensor) is not None]
        if any(self.type_name(tensor) != "FLOAT16" for tensor in stored):
            return None
        results = [tensor for tensor in reduced if self.data(tensor) is None]
        return Roundings(
            constants=[np.frombuffer(self.data(tensor), np.float16) for tensor in stored],
            to_float16=not all(map(self._is_integer, results)),
            grids=len({self.grid_of(tensor) for tensor in results if self._is_integer(tensor)}),
        )

    @property
    def precision(self) -> Precision:
        """Whose budget applies."""
        tensors = self._tensors()
        quantized = list(filter(self._is_integer, tensors))
        if quantized:
            return Precision.INT8 if any(self.data(t) is None for t in quantized) else Precision.INT8_DYNAMIC
        return Precision.FP16 if any(self.type_name(tensor) == "FLOAT16" for tensor in tensors) else Precision.FP32

    @property
    def label(self) -> str:
        """The precision, or a finer word for it."""
        quantized = list(filter(self._is_integer, self._tensors()))
        activations = {self.type_name(tensor) for tensor in quantized if self.data(tensor) is None}
        weights = {self.type_name(tensor) for tensor in quantized if self.data(tensor) is not None}
        bits = min((int(name.rpartition("INT")[2]) for name in weights), default=8)
        if activations:
            kind = "int16" if "INT16" in activations else "int8"
            return f"{kind} with int{bits} weights" if bits < 8 else kind
        kind = "blockwise" if any(map(is_blockwise, quantized)) else "dynamic"
        return f"int{bits}-{kind}" if quantized else self.precision.value

    @property
    def quantized_ops(self) -> int:
        """How many operators do more than cast an input or output."""
        return sum(
            any(
                t
                and (self._is_integer(t) or self.type_name(t) == "FLOAT16")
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
    def quantized_io(self) -> set[str]:
        """The types of the quantized inputs and outputs."""
        ends = (self.main.tensors[index] for index in (*self.main.inputs, *self.main.outputs))
        return {self.type_name(tensor) for tensor in ends if is_quantized(tensor)}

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

    def ends(self, side: str) -> dict[bytes, int]:
        """The tensors of the "inputs" or the "outputs", by name."""
        if self.signature:
            return {end.name: end.tensorIndex for end in getattr(self.signature, side)}
        return {self.main.tensors[index].name or b"": index for index in getattr(self.main, side)}

    def place_of(self, side: str, name: str) -> int:
        """Return the number by which the interpreter knows an input or an output, given its name in an `OpenFile`."""
        ends = self.ends(side)
        if name.encode() not in ends:  # it has no name of its own
            return int(name.rpartition("#")[2])
        return list(getattr(self.main, side)).index(ends[name.encode()])

    def ranges(self, side: str) -> dict[str, Grid]:
        """What each of the "inputs" or "outputs" can represent, by name. A float one has its cast's range."""
        casts = [op for op in self.main.operators or () if self.op_name(op) in _CASTS]
        pairs = [(int(op.inputs[0]), int(op.outputs[0])) for op in casts]
        behind = dict(pairs if side == "inputs" else (pair[::-1] for pair in pairs))
        ranges = {}
        for name, index in self.ends(side).items():
            tensor = self.main.tensors[index if is_quantized(self.main.tensors[index]) else behind.get(index, index)]
            grid = self.grid_of(tensor)
            if grid:
                ranges[name.decode(errors="replace")] = grid
        return ranges

    def grid_of(self, tensor: Any) -> Grid | None:
        if not is_quantized(tensor) or self.type_name(tensor) not in _WITH_GRIDS:
            return None
        parameters = tensor.quantization
        zero = 0 if parameters.zeroPoint is None else int(parameters.zeroPoint[0])
        return Grid.of(float(parameters.scale[0]), zero, self.type_name(tensor).lower())

    def activation_grids(self) -> list[Grid]:
        results = (tensor for name, _, outputs in self._ops() if name not in _MOVING for tensor in outputs)
        return list(filter(None, map(self.grid_of, results)))


def read_graph(path: Path, signature: str = "") -> Graph:
    from ai_edge_litert.tools import flatbuffer_utils

    model = flatbuffer_utils.read_model_from_bytearray(bytearray(path.read_bytes()))
    for buffer in model.buffers:
        # Those that lie outside the flatbuffer come as bytes, which would be written back one at a time.
        if isinstance(buffer.data, bytearray):
            buffer.data = np.frombuffer(buffer.data, np.uint8)
    return Graph(model, signature)


def serialise(graph: Graph) -> bytes:
    from ai_edge_litert.tools import flatbuffer_utils

    return bytes(flatbuffer_utils.convert_object_to_bytearray(graph.model))


def check(artifact: Artifact, options: Options) -> None:
    with artifact.path.open("rb") as file:
        if file.read(8)[4:] != b"TFL3":
            raise CaseError(f"{artifact.path.name} is not a TFLite file")
    if artifact.precision is Precision.FP32:
        return
    graph = read_graph(artifact.path, options.get("signature", ""))
    if graph.precision is not artifact.precision or (artifact.unquantized and not graph.quantized_ops):
        raise CaseError(f"the file should be {artifact.precision}, but is {graph.label}: {graph.summary()}")
    problems = graph.inconsistencies()
    if problems:
        raise CaseError(f"the file's quantization parameters contradict one another: {some(problems, 2)}")
    io = options.get("io", "float")
    if io != "float" and not any(io.upper() in kind for kind in graph.quantized_io):
        raise CaseError(f"io={io} was asked for, but none of the file's inputs and outputs is of that type")
