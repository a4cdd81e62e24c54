"""`verify` on files of reduced precision, which come without their float files."""

import json
from pathlib import Path
from types import SimpleNamespace

import faults
import numpy as np
import onnx_faults
import pytest
import torch
from ai_edge_quantizer import qtyping, quantizer, recipe
from conftest import QUICK, ROOT, codes, finding, python, stored, write
from converter_tests.targets.formats.tflite_inspector import stored_weights
from onnxruntime.quantization import QuantFormat, quantize_static

from converter_tests.checks.reduced.weights_of_model import _are_rounded, _Suspect
from converter_tests.targets.formats.tflite import read_graph, serialise

WIDE = """
class Wide(nn.Sequential):
    custom_input_shape = (1, 64)

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 40))

class Folded(Wide):
    def forward(self, x):
        return self[2](self[1](self[0](x) * 3)) * 0.25
"""

EMBEDDED = """
class Embedded(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(50, 64)
        self.heads = nn.Parameter(torch.randn(2, 32, 24))

    def example_inputs(self):
        return (torch.arange(0, 48, 3),)

    def forward(self, ids):
        return self.table(ids).view(16, 2, 32).transpose(0, 1) @ self.heads
"""

NEGATIVE_GAINS = """
def negative():
    model = fixed()
    model.body[1].weight.data = torch.tensor([1.0, -0.7, 0.5, -1.2])
    return model
"""

TWO_SIGNATURES = """
import litert_torch
from a import Folded, Wide
x = (torch.randn(1, 64),)
litert_torch.signature("plain", Wide().eval(), x).signature("folded", Folded().eval(), x).convert().export("two.tflite")
"""


def test_a_quantized_file_is_recognised_and_its_scales_applied(cli, converted):
    model = ("custom/FlattenAfterConv", "--weights=conditioned")
    file = converted(model[0], "litert:precision=int8,io=int")
    result = cli("verify", *model, file).result
    assert (result["status"], result["quantization"]["precision"], result["file_inputs"][0]["dtype"]) == (
        "pass",
        "int8",
        "int8",
    )
    faults.plant(file, faults.weight_scales(lambda scales: 3 * scales), ("FULLY_CONNECTED", 0), file)
    assert "snr-under-budget" in cli("verify", *model, file).codes


def test_int16_inputs_and_outputs(cli, converted):
    Path("recipe.json").write_text(json.dumps(recipe.static_wi8_ai16()))
    file = converted("custom/FlattenAfterConv", "litert:precision=int8,recipe=recipe.json")
    result = cli("verify", "custom/FlattenAfterConv", file, "--weights=conditioned").result
    assert (result["status"], result["file_outputs"][0]["dtype"]) == ("pass", "int16")
    assert result["quantization"]["precision"] == "int16"


@pytest.mark.parametrize("precision", ["fp16", "int8-dynamic", "int8"])
def test_an_onnx_file_is_recognised_and_gets_its_budget(cli, converted, precision):
    model = ("custom/FlattenAfterConv", "--weights=conditioned")
    file = converted(model[0], f"{QUICK},precision={precision}")
    result = cli("verify", *model, file).result
    assert (result["status"], result["quantization"]["precision"]) == ("pass", precision)
    assert finding(cli("verify", *model, file, "--min-snr=95").result, "snr-under-budget")["budget"] == 95


@pytest.mark.parametrize("target", ["litert:", f"{QUICK},"])
def test_tolerances_do_not_change_the_rule_of_a_quantized_file(cli, converted, target):
    file = converted("net.py:fixed", f"{target}precision=int8-dynamic")
    result = cli("verify", "net.py:fixed", file, "--atol=1e-7").result
    assert (result["status"], result["quantization"]["precision"]) == ("pass", "int8-dynamic")
    assert "tolerances-idle" in codes(result)


@pytest.mark.parametrize(
    ("rules", "label"),
    [(recipe.dynamic_wi4b32_afp32, "int4-blockwise"), (recipe.dynamic_wi4_afp32, "int4-dynamic")],
)
def test_four_bit_weights(cli, converted, rules, label):
    write("a.py", WIDE)
    Path("recipe.json").write_text(json.dumps(rules()))
    file = converted("a.py:Wide", "litert:precision=int8-dynamic,recipe=recipe.json")
    assert cli("verify", "a.py:Wide", file).result["status"] == "pass"
    assert stored()[0]["quantization"]["precision"] == label
    weights = next(stored_weights(read_graph(file)))
    torch.manual_seed(0)
    assert np.abs(weights.rows - torch.nn.Linear(64, 64).weight.detach().numpy()).max() <= weights.step.max()


def test_precision_is_that_of_the_signature_that_runs(cli):
    write("a.py", WIDE)
    assert python(write("make.py", TWO_SIGNATURES)).status == 0
    tool = quantizer.Quantizer("two.tflite")
    tool.add_dynamic_config(".*(Folded|folded).*", qtyping.TFLOperationName.FULLY_CONNECTED, 8)
    tool.quantize().export_model("mixed.tflite")
    plain, folded = (
        cli("verify", f"a.py:{n}", "mixed.tflite", "--signature", s).result
        for n, s in (("Wide", "plain"), ("Folded", "folded"))
    )
    assert (plain["status"], plain["quantization"]) == ("pass", None)
    assert (folded["status"], folded["quantization"]["precision"]) == ("pass", "int8-dynamic")
    # Its weights hold the factors 3 and 0.25, which the converter was right to fold in.
    assert not [code for code in codes(folded) if code.startswith("weights-")]


@pytest.mark.parametrize(("target", "planter"), [("litert:", faults), (f"{QUICK},", onnx_faults)])
def test_a_wrong_scale_that_the_budget_passes_is_found_by_its_weights(cli, converted, target, planter):
    write("a.py", WIDE)
    file, fault = converted("a.py:Wide", f"{target}precision=int8-dynamic"), planter.weight_scales(lambda s: 1.06 * s)
    planter.plant(file, fault, planter.sites(file, fault)[0], file)
    result = cli("verify", "a.py:Wide", file).result
    assert result["message"] == "layer 0 has weights 1.06 times PyTorch's, and the outputs show it"


def test_an_embedding_and_a_batch_of_matrices_are_read(cli, converted):
    write("a.py", EMBEDDED)
    file = converted("a.py:Embedded", "litert:precision=int8-dynamic")
    graph = read_graph(file)
    assert {one.operator.op for one in stored_weights(graph)} == {"EMBEDDING_LOOKUP", "BATCH_MATMUL"}
    assert cli("verify", "a.py:Embedded", file, "--min-snr=6").result["status"] == "pass"
    (lookup,) = [op for op in graph.main.operators if graph.op_name(op) == "EMBEDDING_LOOKUP"]
    parameters = graph.main.tensors[lookup.inputs[1]].quantization
    parameters.scale = parameters.scale * np.float32(1.08)
    file.write_bytes(serialise(graph))
    result = cli("verify", "a.py:Embedded", file).result
    assert finding(result, "weights-rescaled") == {"subject": "table", "times": "1.08"}


def test_buffers_outside_the_flatbuffer_are_written_back_as_arrays(converted):
    write("a.py", WIDE)
    graph = read_graph(converted("a.py:Wide", "litert"))
    weights = next(stored_weights(graph)).rows.copy()
    buffer = max((one for one in graph.model.buffers if one.data is not None), key=lambda one: len(one.data))
    data, buffer.data, buffer.offset, buffer.size = bytes(buffer.data), None, 65536, len(buffer.data)
    Path("outside.tflite").write_bytes(serialise(graph).ljust(65536, b"\0") + data)
    graph = read_graph(Path("outside.tflite"))
    assert {type(one.data) for one in graph.model.buffers} == {np.ndarray, type(None)}  # bytes take a second a MiB
    Path("inside.tflite").write_bytes(serialise(graph))
    assert np.array_equal(next(stored_weights(read_graph(Path("inside.tflite")))).rows, weights)


def test_a_flattened_layer_in_onnxs_older_format(cli, converted):
    model = (f"{ROOT}/scripts/benchmarks/precision_cases.py:AddedMask", "--weights=conditioned")
    feeds = iter([{"x": one} for one in np.random.default_rng(0).normal(0, 1.5, (8, 1, 12, 16)).astype("f")])
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    quantize_static(converted(model[0], QUICK), "old.onnx", reader, QuantFormat.QOperator)
    assert "QLinearAdd" in finding(cli("verify", *model, "old.onnx").result, "layer-flattened")["subject"]


def test_factors_too_small_to_show_are_a_fault_only_if_nothing_in_the_model_has_them():
    factors = np.random.default_rng(0).uniform(0.99, 1.01, 40)
    suspect = _Suspect(0.005, factors, None)
    assert suspect.is_unlike([torch.rand(40, generator=torch.Generator().manual_seed(1))])
    assert not suspect.is_unlike([torch.tensor(3 / factors)])


@pytest.mark.parametrize("factor", [0, -1])
@pytest.mark.parametrize("precision", ["int8", "int8-dynamic"])
def test_one_dead_or_negated_channel_is_found_by_its_weights(cli, converted, precision, factor):
    write("a.py", WIDE)
    model = ("a.py:Wide", "--weights=conditioned")
    file = converted(model[0], f"litert:precision={precision}", model[1])
    assert cli("verify", *model, file).status == 0
    graph = read_graph(file)
    layer = next(op for op in graph.main.operators if graph.op_name(op) == "FULLY_CONNECTED")
    buffer = graph.model.buffers[graph.main.tensors[layer.inputs[1]].buffer]
    rows = np.frombuffer(buffer.data, np.int8).reshape(64, 64).copy()
    rows[40] *= factor
    buffer.data = rows.view(np.uint8).ravel()
    file.write_bytes(serialise(graph))
    result = cli("verify", *model, file, "--no-probes").result
    assert finding(result, "weights-rescaled") == {"subject": "0", "times": f"{factor:.2f}"}


def test_a_batch_norm_with_negative_gains_may_be_folded_in(cli, converted):
    write("a.py", "from net import fixed", NEGATIVE_GAINS)
    result = cli("verify", "a.py:negative", converted("a.py:negative", f"{QUICK},precision=int8-dynamic")).result
    assert result["stage"] == "compare"
    assert not [code for code in codes(result) if code.startswith("weights-")]


def test_four_bit_rows_with_an_outlier_are_rounded_and_not_rescaled():
    own = np.random.default_rng(0).normal(0, 0.05, (8, 256))
    own[:, 0] = 1.4
    step = np.full(8, 0.2)
    held = (own / 0.2).round() * 0.2
    assert (np.linalg.norm(held, axis=1) < 0.98 * np.linalg.norm(own, axis=1)).any()
    assert _are_rounded(held, own, step).all()
    assert not _are_rounded(1.1 * held, own, 1.1 * step).any()
