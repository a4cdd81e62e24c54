"""A handed file gets a looser rule only for the precision that it really lost."""

import json
from pathlib import Path

import onnx
import pytest
from conftest import QUICK, write
from onnxruntime.transformers.onnx_model import OnnxModel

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
"""


def statuses(cli, name, file):
    """Against the model that the file was made from, and against one whose output is 1% larger."""
    return [cli("verify", f"a.py:{name}(gain={gain})", file).result["status"] for gain in (1.0, 1.01)]


@pytest.mark.parametrize(
    ("target", "name"),
    [
        *(("litert", name) for name in ("Rounded", "Constant", "Decomposed")),
        *((QUICK, name) for name in ("Rounded", "Constant", "Faked")),
    ],
)
def test_a_rounding_that_the_model_has_too_hides_no_fault(cli, converted, target, name):
    write("a.py", MODELS)
    assert statuses(cli, name, converted(f"a.py:{name}()", target)) == ["pass", "mismatch"]


@pytest.mark.parametrize("name", ["Rounded", "Faked"])
def test_a_rounding_that_only_the_file_has_gets_a_budget(cli, converted, name):
    write("a.py", MODELS)
    result = cli("verify", "a.py:Plain()", converted(f"a.py:{name}()", QUICK)).result
    assert (result["status"], bool(result["quantization"])) == ("pass", True)


@pytest.mark.parametrize("layers", [".*second.*", ".*"])
def test_weights_in_float16_excuse_only_the_noise_of_float16(cli, converted, layers):
    write("a.py", MODELS)
    config = {"weight_tensor_config": {"num_bits": 16, "dtype": "FLOAT"}, "compute_precision": "FLOAT"}
    rule = {"regex": layers, "operation": "FULLY_CONNECTED", "algorithm_key": "float_casting"}
    Path("recipe.json").write_text(json.dumps([{**rule, "op_config": {**config, "explicit_dequantize": True}}]))
    file = converted("a.py:Plain()", "litert:precision=fp16,recipe=recipe.json")
    assert statuses(cli, "Plain", file) == ["pass", "mismatch"]


def test_an_onnx_file_that_computes_partly_in_float16(cli, converted):
    write("a.py", MODELS)
    tool = OnnxModel(onnx.load(converted("a.py:Plain()", QUICK)))
    tool.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True, op_block_list=["Gemm"])
    tool.save_model_to_file("mixed.onnx")
    assert statuses(cli, "Plain", "mixed.onnx") == ["pass", "mismatch"]
