"""Sound quantized files whose layers are easily paired or judged wrongly. Each stands for a published model."""

import copy
import inspect
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from conftest import QUICK, codes, write
from onnxruntime.quantization import QuantType, quantize_dynamic, quantize_static
from onnxruntime.transformers.float16 import convert_float_to_float16
from torch import nn

from converter_tests import verify

pytest_plugins = ["running"]
pytestmark = pytest.mark.usefixtures("in_process")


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


class Residual(nn.Module):
    """As in RegNet, the ReLU that is fused into the sum hardly ever has anything to do."""

    def __init__(self):
        super().__init__()
        self.first, self.branch = nn.Conv2d(3, 32, 3), nn.Conv2d(32, 32, 1)

    def forward(self, x):
        x = self.first(x)
        return (x + 1.7 + 0.1 * self.branch(x)).relu()


def test_a_fused_activation_that_hardly_acts_is_not_blamed_on_the_sum(cli):
    write("m.py", inspect.getsource(Residual), "def net():\n    torch.manual_seed(0)\n    return Residual()")
    flags = ("--input-shape", "1x3x16x16", "--no-probes")
    file = cli("run", "m.py:net", "--target", "litert:precision=fp16", "--keep", *flags).result["artifact"]
    assert "no-departure" in cli("verify", "m.py:net", file, *flags).codes


class Cube(nn.Module):
    def __init__(self, is_read=False):
        super().__init__()
        self.layer, self.is_read = nn.Linear(16, 16), is_read

    def forward(self, x):
        y = 100 * self.layer(x)
        cube = 0.001 * y**3
        return y * cube.tanh() + (cube.clamp(-200, 200) if self.is_read else 0)


@pytest.mark.parametrize("is_read", [False, True])
def test_an_overflow_that_only_a_tanh_reads_is_harmless(cli, is_read):
    write("m.py", inspect.getsource(Cube))
    flags = ("--input-shape", "4x16", "--no-probes", "--weights", "untouched")
    assert (
        "overflow" in cli("run", f"m.py:Cube({is_read})", "--target", f"{QUICK},precision=fp16", *flags).codes
    ) == is_read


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


@pytest.mark.parametrize("is_undone", [True, False])
def test_channels_with_factors_of_their_own_are_a_fault_unless_the_next_layer_takes_them_out(is_undone):
    """The scaled channels count for little, so the next layer nearly agrees from either side's values."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.ReLU(), nn.Conv2d(32, 8, 1)).eval()
    model[4].weight.data[:, :16] *= 0.02
    other = copy.deepcopy(model)
    factors = torch.cat([torch.linspace(1.3, 3, 16), torch.ones(16)])
    for layer in (other[0], other[2]):
        layer.weight.data *= factors.view(-1, 1, 1, 1)
        layer.bias.data *= factors
    for layer in (other[2], other[4]) if is_undone else (other[2],):
        layer.weight.data /= factors.view(1, -1, 1, 1)
    x = torch.randn(1, 3, 16, 16)
    torch.onnx.export(other, (x,), "float.onnx", dynamo=False, input_names=["x"])
    feeds = iter([{"x": 2 * x.numpy()}])
    types = {"weight_type": QuantType.QUInt8, "activation_type": QuantType.QUInt8}
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    quantize_static("float.onnx", "file.onnx", reader, per_channel=True, **types)
    np.save("x.npy", x.numpy())
    result = verify(model, "file.onnx", input=["x.npy"], probes=False, min_snr=5)
    assert ("layers-unpaired" if is_undone else "layer-departs") in codes(result)
