"""Where the operators of ONNX and of ONNX Runtime take their weights."""

from dataclasses import dataclass
from typing import Any

from onnx import helper


@dataclass(frozen=True)
class Slot:
    """The positions, among a node's inputs, of one tensor and of its quantization parameters."""

    values: int
    scale: int | None = None
    zero: int | None = None


# These multiply integers. The scale of the first two is applied by later nodes.
PRODUCTS = {
    "ConvInteger": (Slot(1, zero=3),),
    "MatMulInteger": (Slot(1, zero=3),),
    "QLinearConv": (Slot(3, 4, 5),),
    "QLinearConvTranspose": (Slot(3, 4, 5),),
    "QLinearMatMul": (Slot(3, 4, 5),),
    "QGemm": (Slot(3, 4, 5),),
    "MatMulIntegerToFloat": (Slot(1, 3, 5),),
    "DynamicQuantizeMatMul": (Slot(1, 2, 3),),
    "QAttention": (Slot(1, 4, 7),),
    "DynamicQuantizeLSTM": (Slot(1, 8, 9), Slot(2, 10, 11)),
}
# These take real numbers as their second input, which a DequantizeLinear may make.
WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")
FUSED = ("FusedConv", "NhwcFusedConv", "FusedGemm", "FusedMatMul")


def attribute(node: Any, name: str, default: Any = None) -> Any:
    return next((helper.get_attribute_value(one) for one in node.attribute if one.name == name), default)


def input_at(node: Any, position: int | None) -> str:
    """Return the name of an optional input, which is empty if the node does not have it."""
    if position is None or position >= len(node.input):
        return ""
    return str(node.input[position])


def channel_axis(node: Any) -> int:
    """Return the axis of a node's weights along which its output channels lie."""
    if "ConvTranspose" in node.op_type:
        return 1
    if "Conv" in node.op_type:
        return 0
    return -2 if attribute(node, "transB") else -1
