"""Reads the weights of a ``.tflite`` file as real numbers."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ...core.trace import StoredWeights, unpack_bits
from .tflite import WEIGHTED, Graph, is_blockwise, is_quantized

_PACKED = {"INT4": 4, "UINT4": 4, "INT2": 2}  # bits
_READABLE = ("FLOAT32", "FLOAT16", "INT8", "UINT8", "INT16", *_PACKED)


def stored_weights(graph: Graph) -> Iterator[StoredWeights]:
    """Yield the weights of every layer that can be read, in the subgraphs that the signature calls too."""
    for part in graph.parts():
        ops = part.main.operators or ()
        behind = {op.outputs[0]: op.inputs[0] for op in ops if part.op_name(op) in ("DEQUANTIZE", "CAST")}
        for op in ops:
            for position, axis in _places(part, op):
                index = op.inputs[position]
                found = _dequantized(part, part.main.tensors[behind.get(index, index)])
                if found and found[0].ndim > 1:
                    sources = frozenset((part.index, int(behind.get(one, one))) for one in op.inputs)
                    yield StoredWeights.along(axis, part.describe(op), *found, sources)


def _places(graph: Graph, op: Any) -> list[tuple[int, int]]:
    """Return the inputs of an operator that may be weights, each with the axis of its output channels."""
    name = graph.op_name(op)
    if name in WEIGHTED:
        return [(WEIGHTED[name][1], -1 if name in ("DEPTHWISE_CONV_2D", "CONV_3D") else 0)]
    if name == "BATCH_MATMUL":
        left = -1 if getattr(op.builtinOptions, "adjX", False) else -2
        right = -2 if getattr(op.builtinOptions, "adjY", False) else -1
        return [(0, left), (1, right)]
    if name == "EMBEDDING_LOOKUP":
        return [(1, 0)]
    if name in ("GATHER", "GATHER_ND"):
        return [(0, getattr(op.builtinOptions, "axis", 0))]
    return []


def _numbers(graph: Graph, tensor: Any) -> np.ndarray | None:
    """Return a constant as it is stored, before any scale."""
    kind = graph.type_name(tensor)
    data = graph.data(tensor)
    if data is None or tensor.sparsity or kind not in _READABLE:
        return None
    shape = () if tensor.shape is None else tuple(tensor.shape)
    if kind not in _PACKED:
        return np.frombuffer(data, kind.lower()).reshape(shape)
    is_signed = kind.startswith("INT")
    values = np.frombuffer(data, np.int8 if is_signed else np.uint8)
    if values.size < np.prod(shape):
        values = unpack_bits(values, _PACKED[kind])[: np.prod(shape)]
    return values.reshape(shape)


def _dequantized(graph: Graph, tensor: Any) -> tuple[np.ndarray, np.ndarray | None] | None:
    """Return a constant's real values, and the step at each."""
    values = _numbers(graph, tensor)
    parameters = tensor.quantization
    if values is None:
        return None
    if values.dtype.kind == "f":
        return values, None
    if is_blockwise(tensor):
        scales = _numbers(graph, graph.main.tensors[parameters.details.scales])
        if scales is None or scales.size * parameters.details.blockSize != values.size:
            return None
        scale = np.repeat(scales.astype(np.float32), parameters.details.blockSize).reshape(values.shape)
        return values * scale, scale
    if not is_quantized(tensor):
        return None
    along = [-1 if axis == parameters.quantizedDimension else 1 for axis in range(values.ndim)]
    scale = np.reshape(parameters.scale, along).astype(np.float32)
    zero = np.reshape(0 if parameters.zeroPoint is None else parameters.zeroPoint, along).astype(np.float32)
    return (values - zero) * scale, scale
