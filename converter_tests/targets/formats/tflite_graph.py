"""Reads a ``.tflite`` file as a `Graph`, and checks that it is what was asked for."""

import functools
import math
import re
from collections.abc import Collection, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from ...core.artifact import Artifact, Precision
from ...core.errors import CaseError
from ...core.trace import OWN_FORWARD, Grid, Operator, OperatorRole
from ..graph import Graph, GraphTensor, RealValues, WeightInput, dequantize, refuse_contradictions, unpack_bits
from ..interface import Options
from ..scopes import attribute_in
from .tflite import WEIGHTED, Flatbuffer, dtype_of, is_quantized, name_of, read_flatbuffer, shape_of

_MOVING = {"RESHAPE", "TRANSPOSE", "SQUEEZE", "EXPAND_DIMS", "SLICE", "STRIDED_SLICE", "GATHER", "GATHER_ND", "TILE"}
_MOVING |= {"CONCATENATION", "SPLIT", "PAD", "BROADCAST_TO", "SHAPE"}
_ROLES = {
    "QUANTIZE": OperatorRole.QUANTIZE,
    "DEQUANTIZE": OperatorRole.QUANTIZE,
    "CAST": OperatorRole.CAST,
    **dict.fromkeys(_MOVING, OperatorRole.MOVE),
}
_WITH_GRIDS = ("int8", "uint8", "int16")
_PACKED = {"int4": 4, "uint4": 4, "int2": 2}  # bits
_READABLE = ("float32", "float16", "int32", "int64", *_WITH_GRIDS, *_PACKED)
_SCOPE = re.compile(r"[\w.<>]*\w\._?[A-Z]\w*(/|$)")  # package.Class/package.Class_attribute/...
_WEIGHTED_STEP = re.compile(r"torch\.nn\.modules\.(linear|conv)\.")


def read_graph(path: Path, signature: str = "") -> Graph:
    """A tensor's key is its number in the signature's subgraph. In any other, that subgraph's number comes first."""
    file = read_flatbuffer(path, signature)
    subgraphs = file.subgraphs()
    tensors = {
        _key(file, number, index): _tensor(file, tensor)
        for number, subgraph in subgraphs.items()
        for index, tensor in enumerate(subgraph.tensors or ())
    }
    is_int8 = any(tensor.precision is Precision.INT8 for tensor in tensors.values())
    taken = _sole_scopes(file)
    bodies = [
        [_operator(file, number, op, is_int8, taken) for op in subgraph.operators or ()]
        for number, subgraph in subgraphs.items()
    ]
    weights = functools.partial(_weight_inputs, file, bodies)
    return Graph(bodies[0], bodies[1:], tensors, file.ports("inputs"), file.ports("outputs"), weights, file)


def _key(file: Flatbuffer, subgraph: int, index: int) -> Hashable:
    return int(index) if subgraph == file.index else (subgraph, int(index))


def _is_blockwise(tensor: Any) -> bool:
    """Its scales are another tensor, with one for each block of a row."""
    return isinstance(getattr(tensor.quantization, "details", None), schema.BlockwiseQuantizationT)


def _tensor(file: Flatbuffer, tensor: Any) -> GraphTensor:
    dtype = dtype_of(tensor)
    is_stored = file.data(tensor) is not None
    precision = Precision.FP16 if dtype == "float16" else Precision.FP32
    if "int" in dtype and (is_quantized(tensor) or _is_blockwise(tensor)):
        precision = Precision.INT8_DYNAMIC if is_stored else Precision.INT8
    grid = None
    if is_quantized(tensor) and dtype in _WITH_GRIDS:
        zeros = tensor.quantization.zeroPoint
        grid = Grid.of(float(tensor.quantization.scale[0]), 0 if zeros is None else int(zeros[0]), dtype)
    is_reduced = precision is not Precision.FP32 or dtype.startswith(("bfloat16", "float8"))
    name = _layer_name(tensor) if is_stored else name_of(tensor)
    load = functools.partial(_load, file, tensor)
    return GraphTensor(
        name, dtype, shape_of(tensor), precision, is_reduced, is_stored, _is_blockwise(tensor), grid, load
    )


def _operator(file: Flatbuffer, subgraph: int, op: Any, is_int8: bool, taken: Collection[str]) -> Operator:
    tensors = file.model.subgraphs[subgraph].tensors
    kind = file.op_name(op)
    role = _ROLES.get(kind, OperatorRole.COMPUTE)
    inputs = [index for index in op.inputs if index >= 0]
    stored = [tensors[index] for index in inputs if file.data(tensors[index]) is not None]
    results = [tensors[index] for index in op.outputs]
    two = len(inputs) == 2 and not stored and kind in ("ADD", "SUB", "MUL", "DIV")
    module = _layer_name(results[0], *stored, of_two_activations=two, taken=taken) if results else ""
    if is_int8:  # every operator has an integer kernel, or falls back to float
        in_float = role is not OperatorRole.QUANTIZE and any(dtype_of(tensor) == "float32" for tensor in results)
    elif kind in (*WEIGHTED, "BATCH_MATMUL", "EMBEDDING_LOOKUP"):
        weights = tensors[op.inputs[1]]
        in_float = dtype_of(weights) == "float32" and file.data(weights) is not None
    else:
        in_float = False
    reads, writes = (tuple(_key(file, subgraph, index) for index in side) for side in (inputs, op.outputs))
    return Operator(module, kind, reads, writes, role, in_float)


# The PyTorch module that made a tensor, where its name says so, as litert-torch's names do.


def _kind_of(scope: str) -> str:
    step = scope.rpartition("/")[2]
    return "weighted" if _WEIGHTED_STEP.match(step) else re.sub(r"(\._?[A-Z][A-Za-z0-9]*)_.*", r"\1", step)


def _candidates(tensor: Any) -> list[str]:
    """A fused operator lists its parts last first: relu, batch norm, convolution. The first of them is the layer.

    It also lists other layers of that kind, with which it shares a constant or a reshape.
    """
    scopes = [part for part in name_of(tensor).split(";") if _SCOPE.match(part)]
    return [scope for scope in scopes if _kind_of(scope) == _kind_of(scopes[-1])]


def _sole_scopes(file: Flatbuffer) -> set[str]:
    """Return the layers that some operator's result names beyond doubt."""
    parts = file.model.subgraphs
    results = (part.tensors[index] for part in parts for op in part.operators or () for index in op.outputs)
    return {scopes[0] for scopes in map(_candidates, results) if len(scopes) == 1}


def _layer_name(output: Any, *weights: Any, of_two_activations: bool = False, taken: Collection[str] = ()) -> str:
    """An output of the file is named after its signature, and then its weights may still tell.

    `taken` are the layers that have operators of their own.
    """
    scopes = next(filter(None, map(_candidates, (output, *weights))), None)
    if not scopes:
        return name_of(output)[:120]
    scope = next((one for one in scopes if one not in taken), scopes[0])
    # The first step is the model itself. Ours is inside a wrapper, or inside two.
    steps = re.split(r"\.Flat(?:_\w+)?/?", scope, maxsplit=1)[-1].split("/")[1:]
    if of_two_activations and steps and _WEIGHTED_STEP.match(steps[-1]):
        steps.pop()  # it was moved across that layer's reshape, and got the reshape's name
    return ".".join(map(attribute_in, steps)) or OWN_FORWARD


# Weights.


def _weight_inputs(file: Flatbuffer, bodies: Sequence[Sequence[Operator]]) -> Iterator[WeightInput]:
    for subgraph, operators in zip(file.subgraphs().values(), bodies, strict=True):
        ops = subgraph.operators or ()
        behind = {op.outputs[0]: op.inputs[0] for op in ops if file.op_name(op) in ("DEQUANTIZE", "CAST")}
        for op, operator in zip(ops, operators, strict=True):
            for position, axis in _weight_positions(operator.op, op.builtinOptions):
                index = op.inputs[position]
                real = _real(file, subgraph, subgraph.tensors[behind.get(index, index)])
                yield WeightInput(operator, real, axis, operator.inputs)


def _weight_positions(kind: str, options: Any) -> list[tuple[int, int]]:
    """Return the inputs of an operator that may be weights, each with the axis of its output channels."""
    if kind in WEIGHTED:
        return [(WEIGHTED[kind][1], -1 if kind in ("DEPTHWISE_CONV_2D", "CONV_3D") else 0)]
    if kind == "BATCH_MATMUL":
        left = -1 if getattr(options, "adjX", False) else -2
        right = -2 if getattr(options, "adjY", False) else -1
        return [(0, left), (1, right)]
    if kind == "EMBEDDING_LOOKUP":
        return [(1, 0)]
    if kind in ("GATHER", "GATHER_ND"):
        return [(0, getattr(options, "axis", 0))]
    return []


def _load(file: Flatbuffer, tensor: Any) -> np.ndarray | None:
    dtype = dtype_of(tensor)
    data = file.data(tensor)
    if data is None or tensor.sparsity or dtype not in _READABLE:
        return None
    shape = shape_of(tensor)
    if dtype not in _PACKED:
        return np.frombuffer(data, dtype).reshape(shape)
    values = np.frombuffer(data, np.int8 if dtype.startswith("int") else np.uint8)
    if values.size < math.prod(shape):
        values = unpack_bits(values, _PACKED[dtype])[: math.prod(shape)]
    return values.reshape(shape)


def _real(file: Flatbuffer, subgraph: Any, tensor: Any) -> RealValues | None:
    values = _load(file, tensor)
    parameters = tensor.quantization
    if values is None or values.ndim < 2:
        return None
    if values.dtype.kind == "f":
        return RealValues(values)
    if _is_blockwise(tensor):
        block = parameters.details.blockSize
        scales = _load(file, subgraph.tensors[parameters.details.scales])
        if scales is None or scales.size * block != values.size or values.shape[-1] % block:
            return None
        return dequantize(values, scales.reshape(*values.shape[:-1], -1), 0, axis=-1, block=block)
    if not is_quantized(tensor):
        return None
    zeros = 0 if parameters.zeroPoint is None else parameters.zeroPoint
    return dequantize(values, parameters.scale, zeros, parameters.quantizedDimension)


# The stage `check`.


def check(artifact: Artifact, options: Options) -> None:
    with artifact.path.open("rb") as file:
        if file.read(8)[4:] != b"TFL3":
            raise CaseError(f"{artifact.path.name} is not a TFLite file")
    if artifact.precision is Precision.FP32:
        return
    graph = read_graph(artifact.path, options.get("signature", ""))
    count = sum(_is_quantized_operator(graph, operator) for operator in graph.all_operators)
    if graph.precision is not artifact.precision or (artifact.unquantized and not count):
        raise CaseError(
            f"the file should be {artifact.precision}, but is {graph.label}: "
            f"{count} operators are quantized; left in float: {', '.join(graph.float_ops()) or 'none'}"
        )
    refuse_contradictions(list(_wrong_bias_scales(graph.native)))
    io = options.get("io", "float")
    ports = [graph.tensors[key] for key in (*graph.inputs.values(), *graph.outputs.values())]
    if io != "float" and not any(tensor.is_quantized and io in tensor.dtype for tensor in ports):
        raise CaseError(f"io={io} was asked for, but none of the file's inputs and outputs is of that type")


def _is_quantized_operator(graph: Graph, operator: Operator) -> bool:
    """A cast of an input or an output does not count."""
    reduced = (graph.tensors[key] for key in operator.inputs if graph.tensors[key].precision is not Precision.FP32)
    return any(operator.role is not OperatorRole.QUANTIZE or tensor.is_stored for tensor in reduced)


def _wrong_bias_scales(file: Flatbuffer) -> Iterator[str]:
    """Kernels take a bias's scale to be its input's times its weights', whatever the file says."""
    for subgraph in file.subgraphs().values():
        for op in subgraph.operators or ():
            kind = file.op_name(op)
            if kind not in WEIGHTED or len(op.inputs) <= WEIGHTED[kind][2] or op.inputs[WEIGHTED[kind][2]] < 0:
                continue
            activation, weights, bias = (subgraph.tensors[op.inputs[position]] for position in WEIGHTED[kind])
            result = subgraph.tensors[op.outputs[0]]
            if file.data(bias) is None or not all(map(is_quantized, (activation, weights, bias, result))):
                continue
            values = np.frombuffer(bytes(file.data(bias)), dtype_of(bias))
            if values.size != math.prod(shape_of(bias)):
                yield f"the bias of {_layer_name(result)} ({kind}) has {values.size} values, for {shape_of(bias)}"
                continue
            used = np.asarray(activation.quantization.scale[0] * np.asarray(weights.quantization.scale), float)
            steps = np.abs(values * (used - bias.quantization.scale)).max() / result.quantization.scale[0]
            if steps > 1:
                yield f"the bias scale of {_layer_name(result)} ({kind}) is off by {steps:.0f} output steps"
