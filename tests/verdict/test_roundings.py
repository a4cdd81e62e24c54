"""A handed file gets a looser rule only for the precision that it really lost."""

import onnx
import pytest
from exported_files import onnx_file, pte_file, tflite_file
from onnxruntime.transformers.onnx_model import OnnxModel

pytest_plugins = ["running"]
pytestmark = pytest.mark.usefixtures("in_process")

MODELS = """
import torch.ao.quantization.fx._decomposed

class Plain(nn.Module):
    custom_input_shape = (4, 32)

    def __init__(self, gain=1.0):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.gain = nn.Linear(32, 32), nn.Linear(32, 20), gain
        self.register_buffer("table", torch.randn(8, 32).half())

    def middle(self, y):
        return y

    def forward(self, x):
        return self.second(self.middle(self.first(x)).tanh()).sin() * self.gain

class Rounded(Plain):
    def middle(self, y):
        return y.half().float()

class Constant(Plain):
    def middle(self, y):
        return y + torch.cat([y.half(), self.table]).float().mean(0)

class Faked(Plain):
    def middle(self, y):
        return torch.fake_quantize_per_tensor_affine(y, 0.03, 0, -128, 127)

class Decomposed(Plain):
    def middle(self, y):
        grid, ops = (0.03, 0, -128, 127, torch.int8), torch.ops.quantized_decomposed
        return ops.dequantize_per_tensor(ops.quantize_per_tensor(y, *grid), *grid)

class Integers(Plain):
    def middle(self, y):
        ops, limits = torch.ops.quantized_decomposed, (0, -128, 127, torch.int8)
        integers = ops.quantize_per_tensor(y, 0.03, *limits)
        return ops.dequantize_per_tensor(torch.maximum(integers, -integers).t(), 0.02, *limits).t()

class OnWeights(Decomposed):
    def middle(self, y):
        return y + super().middle(self.second.weight[:4] * 20)
"""


def statuses(cli, name, file):
    """Against the model that the file was made from, and against one whose output is 1% larger."""
    return [cli("verify", f"a.py:{name}(gain={gain})", file).result["status"] for gain in (1.0, 1.01)]


@pytest.mark.parametrize(
    ("export", "name"),
    [
        *((tflite_file, name) for name in ("Rounded", "Constant", "Decomposed", "OnWeights")),
        *((pte_file, name) for name in ("Integers", "OnWeights")),
        *((onnx_file, name) for name in ("Rounded", "Constant", "Faked")),
    ],
)
def test_a_rounding_that_the_model_has_too_hides_no_fault(cli, export, name):
    assert statuses(cli, name, export(MODELS, f"{name}()")) == ["pass", "mismatch"]


@pytest.mark.parametrize("name", ["Rounded", "Faked"])
def test_a_rounding_that_only_the_file_has_gets_a_budget(cli, name):
    result = cli("verify", "a.py:Plain()", onnx_file(MODELS, f"{name}()")).result
    assert (result["status"], bool(result["quantization"])) == ("pass", True)


@pytest.mark.parametrize("layers", [".*second.*", ".*"])
def test_weights_in_float16_excuse_only_the_noise_of_float16(cli, layers):
    config = {"weight_tensor_config": {"num_bits": 16, "dtype": "FLOAT"}, "compute_precision": "FLOAT"}
    rule = {"regex": layers, "operation": "FULLY_CONNECTED", "algorithm_key": "float_casting"}
    file = tflite_file(MODELS, "Plain()", [{**rule, "op_config": {**config, "explicit_dequantize": True}}])
    assert statuses(cli, "Plain", file) == ["pass", "mismatch"]


def test_an_onnx_file_that_computes_partly_in_float16(cli):
    tool = OnnxModel(onnx.load(onnx_file(MODELS, "Plain()")))
    tool.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True, op_block_list=["Gemm"])
    tool.save_model_to_file("mixed.onnx")
    assert statuses(cli, "Plain", "mixed.onnx") == ["pass", "mismatch"]
