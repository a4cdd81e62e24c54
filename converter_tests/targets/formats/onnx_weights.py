"""Reads the weights of an ``.onnx`` file as real numbers, in whatever form its operators take them."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...core.trace import Operator
from ..graph import RealValues, WeightInput, dequantize, unpack_bits
from .onnx import DEQUANTIZE, FUSED, PRODUCTS, QUANTIZE, WEIGHTED, IndexedModel, Slot, attribute, input_at


def weight_inputs(file: IndexedModel, operators: Sequence[Operator]) -> Iterator[WeightInput]:
    """`operators` has one for each of the file's nodes."""
    for node, operator in zip(file.nodes, operators, strict=True):
        real, axis = _weights_of(file, node)
        later = [_later_scale(file, node)] if node.op_type.endswith("Integer") else []
        yield WeightInput(operator, real, axis, [*operator.inputs, *later])


def _weights_of(file: IndexedModel, node: Any) -> tuple[RealValues | None, int]:
    """Return a node's weights, if it has any that can be read, with the axis of their output channels."""
    kind = node.op_type
    if kind in WEIGHTED or kind in FUSED:
        if node.input[0] in file.constants and "Conv" not in kind:
            return _real(file, node.input[0]), -1 if attribute(node, "transA") else -2
        return _real(file, node.input[1]), _channel_axis(node)
    if kind == "Gather":
        return _table(file, node), attribute(node, "axis", 0)
    if kind == "GatherBlockQuantized":
        return _blockwise_table(file, node), attribute(node, "gather_axis", 0)
    if kind == "MatMulNBits":
        return _packed_rows(file, node), 0
    # An LSTM's gates are in another order than PyTorch's, and attention joins three layers, so neither would be found.
    if kind in PRODUCTS and kind not in ("DynamicQuantizeLSTM", "QAttention"):
        return _integers(file, node, PRODUCTS[kind][0]), _channel_axis(node)
    return None, 0


def _channel_axis(node: Any) -> int:
    """Return the axis of a node's weights along which its output channels lie."""
    if "ConvTranspose" in node.op_type:
        return 1
    if "Conv" in node.op_type:
        return 0
    return -2 if attribute(node, "transB") else -1


def _real(file: IndexedModel, name: str) -> RealValues | None:
    """Return a constant that is stored as floats, or that casts and transposes make of a stored one."""
    if name not in file.constants:
        return None
    values = file.array(name)
    if values is not None:
        return RealValues(values) if values.dtype.kind == "f" else None
    maker = file.makers[name]
    if maker.op_type == DEQUANTIZE:
        return _dequantized(file, maker)
    real = _real(file, maker.input[0]) if maker.op_type in ("Cast", "Identity", "Transpose") else None
    if not real:
        return None
    if maker.op_type != "Transpose":
        return real
    order = attribute(maker, "perm")
    steps = None if real.steps is None else np.broadcast_to(real.steps, real.values.shape).transpose(order)
    return RealValues(real.values.transpose(order), steps)


def _dequantized(file: IndexedModel, node: Any) -> RealValues | None:
    """Return the result of a DequantizeLinear."""
    values = _quantized(file, node.input[0])
    return _scaled(file, values, *_parameters(node), attribute(node, "axis", 1), attribute(node, "block_size", 0))


def _parameters(cast: Any) -> tuple[str, str]:
    return input_at(cast, 1), input_at(cast, 2)


def _quantized(file: IndexedModel, name: str) -> np.ndarray | None:
    """Return a constant's integers, which the file stores or which a QuantizeLinear makes of stored floats."""
    node = file.makers.get(name)
    if node is None or node.op_type != QUANTIZE:
        return file.array(name)
    floats = _real(file, node.input[0])
    limits = file.limits_of(node.output[0])
    if floats is None or limits is None:
        return None
    axis = attribute(node, "axis", 1)
    origin = _scaled(file, np.zeros_like(floats.values), *_parameters(node), axis, attribute(node, "block_size", 0))
    if origin is None or origin.steps is None:
        return None
    return np.asarray(np.clip(np.rint(floats.values / origin.steps) - np.rint(origin.values / origin.steps), *limits))


def _scaled(
    file: IndexedModel, values: np.ndarray | None, scale: str, zero: str, axis: int, block: int = 0
) -> RealValues | None:
    """Apply the scale and zero point that have these names. The zero point's may be empty."""
    scales = file.array(scale)
    zeros = file.array(zero) if zero else np.zeros(())
    if values is None or scales is None or zeros is None:
        return None
    if "float" in values.dtype.name and values.itemsize == 1:
        return None  # float8 and float4 have no even steps
    return dequantize(values, scales, zeros, axis, block)


def _integers(file: IndexedModel, node: Any, slot: Slot) -> RealValues | None:
    scale = _later_scale(file, node) if slot.scale is None else input_at(node, slot.scale)
    return _scaled(
        file, _quantized(file, node.input[slot.values]), scale, input_at(node, slot.zero), _channel_axis(node)
    )


def _later_scale(file: IndexedModel, node: Any) -> str:
    """Return the weights' scale for a product of integers: its result is cast and multiplied by two scales' product."""
    for cast in file.readers(node.output[0], "Cast"):
        for product in file.readers(cast.output[0], "Mul"):
            for name in product.input:
                scales = file.makers.get(name)
                if scales is not None and scales.op_type == "Mul":
                    stored = [str(one) for one in scales.input if one in file.constants]
                    if len(stored) > 1:  # the input has a fixed scale too, so only ONNX Runtime's names tell them apart
                        stored = [one for one in stored if one == f"{node.input[1].removesuffix('_quantized')}_scale"]
                    return stored[0] if stored else ""
    return ""


def _table(file: IndexedModel, node: Any) -> RealValues | None:
    """Return an embedding. Its rows may be dequantized after they are gathered."""
    if node.input[1] in file.constants:
        return None
    for cast in file.readers(node.output[0], DEQUANTIZE):
        if not file.grid_of(cast):
            return None
        values = _quantized(file, node.input[0])
        return _scaled(file, values, *_parameters(cast), axis=0)
    return _real(file, node.input[0])


def _blockwise_table(file: IndexedModel, node: Any) -> RealValues | None:
    values = file.array(node.input[0])
    scales = file.array(node.input[2])
    zeros = file.array(node.input[3]) if input_at(node, 3) else np.zeros(())
    if values is None or scales is None or zeros is None or "float" in values.dtype.name:
        return None
    if values.dtype == np.uint8:  # several values may be packed in a byte, along the last axis
        bits = attribute(node, "bits", 4)
        values = unpack_bits(values, bits)
        zeros = unpack_bits(zeros, bits)[..., : scales.shape[-1]] if zeros.ndim else np.array(2 ** (bits - 1))
    return dequantize(values, scales, zeros, attribute(node, "quantize_axis", 1), attribute(node, "block_size", 128))


def _packed_rows(file: IndexedModel, node: Any) -> RealValues | None:
    """Return the weights of MatMulNBits, with a row for each output channel and a scale for each block of a row."""
    rows = attribute(node, "N")
    bits = attribute(node, "bits", 4)
    packed = file.array(node.input[1])
    scales = file.array(node.input[2])
    zeros = file.array(node.input[3]) if input_at(node, 3) else np.array(2 ** (bits - 1))
    is_reordered = input_at(node, 4) or attribute(node, "weight_prepacked")
    if packed is None or scales is None or zeros is None or is_reordered or 8 % bits:
        return None
    scales = scales.reshape(rows, -1)
    if zeros.dtype == np.uint8:
        zeros = unpack_bits(zeros.reshape(rows, -1), bits)[:, : scales.shape[1]]
    elif zeros.ndim:
        zeros = zeros.reshape(rows, -1)
    values = unpack_bits(packed.reshape(rows, -1), bits)[:, : attribute(node, "K")]
    return dequantize(values, scales, zeros, axis=1, block=attribute(node, "block_size"))
