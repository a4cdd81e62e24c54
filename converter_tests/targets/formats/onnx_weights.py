"""Reads the weights of an ``.onnx`` file as real numbers, in whatever form its operators take them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...core.trace import StoredWeights, unpack_bits
from .onnx_graph import DEQUANTIZE, QUANTIZE, Graph
from .onnx_operators import FUSED, PRODUCTS, WEIGHTED, Slot, attribute, channel_axis, input_at


@dataclass(frozen=True)
class _Real:
    values: np.ndarray
    steps: np.ndarray | None = None  # it broadcasts against the values. Floats have none


def stored_weights(graph: Graph) -> Iterator[StoredWeights]:
    """Yield the weights of every layer that can be read, in loops and branches too."""
    for node in graph.nodes:
        layers = [(real, axis) for real, axis in _weights_of(graph, node) if real and real.values.ndim > 1]
        for real, axis in layers:
            yield StoredWeights.along(axis, graph.describe(node), real.values, real.steps, _sources(graph, node))


def _sources(graph: Graph, node: Any) -> frozenset[str]:
    """Return the constants that a node reads, and those from which they are computed."""
    names = [name for name in node.input if name in graph.constants]
    if node.op_type.endswith("Integer"):
        names.append(_later_scale(graph, node))
    for name in names:
        if name in graph.makers:
            names += set(graph.makers[name].input).difference(names)
    return frozenset(names)


def _weights_of(graph: Graph, node: Any) -> list[tuple[_Real | None, int]]:
    """Return each of a node's weights with the axis of its output channels. None stands for one that cannot be read."""
    kind = node.op_type
    if kind in WEIGHTED or kind in FUSED:
        if node.input[0] in graph.constants and "Conv" not in kind:
            return [(_real(graph, node.input[0]), -1 if attribute(node, "transA") else -2)]
        return [(_real(graph, node.input[1]), channel_axis(node))]
    if kind == "Gather":
        return [(_table(graph, node), attribute(node, "axis", 0))]
    if kind == "GatherBlockQuantized":
        return [(_blockwise_table(graph, node), attribute(node, "gather_axis", 0))]
    if kind == "MatMulNBits":
        return [(_packed_rows(graph, node), 0)]
    # An LSTM's gates are in another order than PyTorch's, and attention joins three layers, so neither would be found.
    if kind in PRODUCTS and kind not in ("DynamicQuantizeLSTM", "QAttention"):
        return [(_integers(graph, node, PRODUCTS[kind][0]), channel_axis(node))]
    return []


def _real(graph: Graph, name: str) -> _Real | None:
    """Return a constant that is stored as floats, or that casts and transposes make of a stored one."""
    if name not in graph.constants:
        return None
    values = graph.array(name)
    if values is not None:
        return _Real(values) if values.dtype.kind == "f" else None
    maker = graph.makers[name]
    if maker.op_type == DEQUANTIZE:
        return _dequantized(graph, maker)
    real = _real(graph, maker.input[0]) if maker.op_type in ("Cast", "Identity", "Transpose") else None
    if not real:
        return None
    if maker.op_type != "Transpose":
        return real
    order = attribute(maker, "perm")
    steps = None if real.steps is None else np.broadcast_to(real.steps, real.values.shape).transpose(order)
    return _Real(real.values.transpose(order), steps)


def _dequantized(graph: Graph, node: Any) -> _Real | None:
    """Return the result of a DequantizeLinear."""
    values = _quantized(graph, node.input[0])
    return _scaled(graph, values, *_parameters(node), attribute(node, "axis", 1), attribute(node, "block_size", 0))


def _parameters(cast: Any) -> tuple[str, str]:
    return input_at(cast, 1), input_at(cast, 2)


def _quantized(graph: Graph, name: str) -> np.ndarray | None:
    """Return a constant's integers, which the file stores or which a QuantizeLinear makes of stored floats."""
    node = graph.makers.get(name)
    if node is None or node.op_type != QUANTIZE:
        return graph.array(name)
    floats = _real(graph, node.input[0])
    limits = graph.limits_of(node.output[0])
    if floats is None or limits is None:
        return None
    axis = attribute(node, "axis", 1)
    origin = _scaled(graph, np.zeros_like(floats.values), *_parameters(node), axis, attribute(node, "block_size", 0))
    if origin is None or origin.steps is None:
        return None
    return np.asarray(np.clip(np.rint(floats.values / origin.steps) - np.rint(origin.values / origin.steps), *limits))


def _scaled(graph: Graph, values: np.ndarray | None, scale: str, zero: str, axis: int, block: int = 0) -> _Real | None:
    """Apply the scale and zero point that have these names. The zero point's may be empty."""
    scales = graph.array(scale)
    zeros = graph.array(zero) if zero else np.zeros(())
    if values is None or scales is None or zeros is None:
        return None
    if "float" in values.dtype.name and values.itemsize == 1:
        return None  # float8 and float4 have no even steps
    return _apply(values, scales, zeros, axis, block)


def _apply(values: np.ndarray, scales: np.ndarray, zeros: np.ndarray, axis: int, block: int) -> _Real:
    def spread(parameter: np.ndarray) -> np.ndarray:
        parameter = parameter.astype(np.float32)
        if parameter.size == 1:
            return parameter.reshape(())
        if block:
            return parameter.take(np.arange(values.shape[axis]) // block, axis)
        if parameter.ndim == values.ndim:
            return parameter
        return parameter.reshape([-1 if place == axis % values.ndim else 1 for place in range(values.ndim)])

    steps = spread(scales)
    return _Real((values.astype(np.float32) - spread(zeros)) * steps, np.abs(steps))


def _integers(graph: Graph, node: Any, slot: Slot) -> _Real | None:
    scale = _later_scale(graph, node) if slot.scale is None else input_at(node, slot.scale)
    return _scaled(
        graph, _quantized(graph, node.input[slot.values]), scale, input_at(node, slot.zero), channel_axis(node)
    )


def _later_scale(graph: Graph, node: Any) -> str:
    """Return the weights' scale for a product of integers: its result is cast and multiplied by two scales' product."""
    for cast in graph.readers(node.output[0], "Cast"):
        for product in graph.readers(cast.output[0], "Mul"):
            for name in product.input:
                scales = graph.makers.get(name)
                if scales is not None and scales.op_type == "Mul":
                    stored = [str(one) for one in scales.input if one in graph.constants]
                    if len(stored) > 1:  # the input has a fixed scale too, so only ONNX Runtime's names tell them apart
                        stored = [one for one in stored if one == f"{node.input[1].removesuffix('_quantized')}_scale"]
                    return stored[0] if stored else ""
    return ""


def _table(graph: Graph, node: Any) -> _Real | None:
    """Return an embedding. Its rows may be dequantized after they are gathered."""
    if node.input[1] in graph.constants:
        return None
    for cast in graph.readers(node.output[0], DEQUANTIZE):
        if not graph.grid_of(cast):
            return None
        values = _quantized(graph, node.input[0])
        return _scaled(graph, values, *_parameters(cast), axis=0)
    return _real(graph, node.input[0])


def _blockwise_table(graph: Graph, node: Any) -> _Real | None:
    values = graph.array(node.input[0])
    scales = graph.array(node.input[2])
    zeros = graph.array(node.input[3]) if input_at(node, 3) else np.zeros(())
    if values is None or scales is None or zeros is None or "float" in values.dtype.name:
        return None
    if values.dtype == np.uint8:  # several values may be packed in a byte, along the last axis
        bits = attribute(node, "bits", 4)
        values = unpack_bits(values, bits)
        zeros = unpack_bits(zeros, bits)[..., : scales.shape[-1]] if zeros.ndim else np.array(2 ** (bits - 1))
    return _apply(values, scales, zeros, attribute(node, "quantize_axis", 1), attribute(node, "block_size", 128))


def _packed_rows(graph: Graph, node: Any) -> _Real | None:
    """Return the weights of MatMulNBits, with a row for each output channel and a scale for each block of a row."""
    rows = attribute(node, "N")
    bits = attribute(node, "bits", 4)
    packed = graph.array(node.input[1])
    scales = graph.array(node.input[2])
    zeros = graph.array(node.input[3]) if input_at(node, 3) else np.array(2 ** (bits - 1))
    is_reordered = input_at(node, 4) or attribute(node, "weight_prepacked")
    if packed is None or scales is None or zeros is None or is_reordered or 8 % bits:
        return None
    scales = scales.reshape(rows, -1)
    if zeros.dtype == np.uint8:
        zeros = unpack_bits(zeros.reshape(rows, -1), bits)[:, : scales.shape[1]]
    elif zeros.ndim:
        zeros = zeros.reshape(rows, -1)
    values = unpack_bits(packed.reshape(rows, -1), bits)[:, : attribute(node, "K")]
    return _apply(values, scales, zeros, axis=1, block=attribute(node, "block_size"))
