"""Sound quantized files whose layers are easily paired or judged wrongly. Each stands for a published model."""

import numpy as np
import onnx
import pytest
import torch
from conftest import codes
from onnxruntime.quantization import QuantType, quantize_dynamic
from onnxruntime.transformers.float16 import convert_float_to_float16
from torch import nn

from converter_tests import verify


def faint_bias():
    """The bias changes less than the rounding before it does, as the tanh in a text encoder's pooler may."""
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 8, 3))
    for layer in model[::2]:
        layer.bias.data *= 0.01
    return model


def large_bias():
    """As in MobileNetV3's stem, rounding the bias to float16 costs more than rounding the weights."""
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.Hardswish(), nn.Conv2d(16, 8, 1))
    model[0].bias.data.uniform_(3, 17)
    return model


@pytest.mark.parametrize(("make", "is_float16"), [(faint_bias, False), (large_bias, True)])
def test_no_layer_departs(make, is_float16):
    torch.manual_seed(1)
    model = make().eval()
    torch.onnx.export(model, (torch.randn(1, 3, 8, 8),), "file.onnx", dynamo=False)
    if is_float16:
        onnx.save(convert_float_to_float16(onnx.load("file.onnx"), keep_io_types=True), "file.onnx")
    else:
        quantize_dynamic("file.onnx", "file.onnx", weight_type=QuantType.QUInt8)
    np.save("x.npy", torch.randn(1, 3, 8, 8).numpy())
    assert "no-departure" in codes(verify(model, "file.onnx", input=["x.npy"], probes=False, min_snr=15))
