"""`verify` on files of reduced precision, which come without their float files."""

from pathlib import Path
from types import SimpleNamespace

import faults
import numpy as np
import onnx_faults
import pytest
import torch
from ai_edge_quantizer import qtyping, quantizer, recipe
from conftest import QUICK, ROOT, codes, finding, write
from exported_files import build, onnx_file, tflite_file
from onnxruntime.quantization import QuantFormat, QuantType, quantize_dynamic, quantize_static

from converter_tests.compare.weights import _are_rounded
from converter_tests.targets.formats import onnx_graph
from converter_tests.targets.formats.tflite import read_flatbuffer, serialise
from converter_tests.targets.formats.tflite_graph import read_graph
from converter_tests.verdict.weights import _Suspect, compare_weights

pytest_plugins = ["running"]
pytestmark = pytest.mark.usefixtures("in_process")

WIDE = """
class Wide(nn.Sequential):
    custom_input_shape = (1, 64)

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 40))

class Folded(Wide):
    def forward(self, x):
        return self[2](self[1](self[0](x) * 3)) * 0.25

class Retrained(Wide):
    def __init__(self):
        super().__init__()
        nn.init.normal_(self[0].weight, std=0.07)

class Muffled(Wide):
    def forward(self, x):
        return self[2](x + 1e-5 * self[1](self[0](x)))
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


def dynamic_int8(suffix, call="Wide()"):
    if suffix == "tflite":
        return tflite_file(WIDE, call, recipe.dynamic_wi8_afp32())
    quantize_dynamic(onnx_file(WIDE, call), "file.onnx", per_channel=True, weight_type=QuantType.QUInt8)
    return Path("file.onnx")


def rescale_first_layer(file, factor):
    planter = faults if file.suffix == ".tflite" else onnx_faults
    fault = planter.weight_scales(lambda scales: np.resize(factor, scales.shape) * scales)
    return planter.plant(file, fault, planter.sites(file, fault)[0], file)


def test_a_quantized_file_is_recognised_and_its_scales_applied(cli, converted):
    model = ("custom/FlattenAfterConv", "--weights=conditioned")
    file = converted(model[0], "litert:precision=int8,io=int")
    result = cli("verify", *model, file).result
    assert (result["status"], result["quantization"]["precision"]) == ("pass", "int8")
    assert result["file_inputs"][0]["dtype"] == "int8"
    faults.plant(file, faults.weight_scales(lambda scales: 3 * scales), ("FULLY_CONNECTED", 0), file)
    assert "snr-under-budget" in cli("verify", *model, file).codes


def test_int16_inputs_and_outputs(cli):
    result = cli("verify", "a.py:Wide", tflite_file(WIDE, "Wide()", recipe.static_wi8_ai16())).result
    assert (result["status"], result["file_outputs"][0]["dtype"]) == ("pass", "int16")
    assert result["quantization"]["precision"] == "int16"


@pytest.mark.parametrize("precision", ["fp16", "int8-dynamic", "int8"])
def test_an_onnx_file_is_recognised_and_gets_its_budget(cli, converted, precision):
    model = ("custom/FlattenAfterConv", "--weights=conditioned")
    file = converted(model[0], f"{QUICK},precision={precision}")
    result = cli("verify", *model, file).result
    assert (result["status"], result["quantization"]["precision"]) == ("pass", precision)
    assert finding(cli("verify", *model, file, "--min-snr=95").result, "snr-under-budget")["budget"] == 95


@pytest.mark.parametrize("suffix", ["tflite", "onnx"])
def test_tolerances_do_not_change_the_rule_of_a_quantized_file(cli, suffix):
    result = cli("verify", "a.py:Wide", dynamic_int8(suffix), "--atol=1e-7").result
    assert (result["status"], result["quantization"]["precision"]) == ("pass", "int8-dynamic")
    assert "tolerances-idle" in codes(result)


@pytest.mark.parametrize(
    ("rules", "label"),
    [(recipe.dynamic_wi4b32_afp32, "int4-blockwise"), (recipe.dynamic_wi4_afp32, "int4-dynamic")],
)
def test_four_bit_weights(cli, rules, label):
    file = tflite_file(WIDE, "Wide()", rules())
    result = cli("verify", "a.py:Wide", file).result
    assert (result["status"], result["quantization"]["precision"]) == ("pass", label)
    weights = next(read_graph(file).stored_weights())
    torch.manual_seed(0)
    assert np.abs(weights.rows - torch.nn.Linear(64, 64).weight.detach().numpy()).max() <= weights.step.max()


def test_precision_is_that_of_the_signature_that_runs(cli):
    import litert_torch

    both = litert_torch.signature("plain", *build(WIDE, "Wide()")).signature("folded", *build(WIDE, "Folded()"))
    both.convert().export("two.tflite")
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


@pytest.mark.parametrize("suffix", ["tflite", "onnx"])
def test_a_wrong_scale_that_the_budget_passes_is_found_by_its_weights(cli, suffix):
    result = cli("verify", "a.py:Wide", rescale_first_layer(dynamic_int8(suffix), 1.06)).result
    assert [one["code"] for one in result["findings"] if one["severity"] == "fault"] == ["weights-rescaled"]
    assert finding(result, "weights-rescaled") == {"subject": "0", "times": "1.06"}


@pytest.mark.parametrize(("suffix", "read"), [("tflite", read_graph), ("onnx", onnx_graph.read_graph)])
def test_weights_must_be_those_of_the_float_file_rounded(suffix, read):
    file = dynamic_int8(suffix)
    floats = read(file.with_stem("float"))
    assert list(compare_weights(read(file), floats)) == []
    found = compare_weights(read(rescale_first_layer(file, 1.02)), floats)
    assert [one.code for one in found] == ["weights-not-rounded"]


@pytest.mark.parametrize(("factor", "code"), [(1.05, "weights-undecided"), ([0.95, 1.05], "weights-unexplained")])
def test_a_factor_that_the_outputs_cannot_show_is_a_fault_only_if_it_varies_by_channel(cli, factor, code):
    run = cli("verify", "a.py:Muffled", rescale_first_layer(dynamic_int8("onnx", "Muffled()"), factor))
    assert [one for one in run.codes if one.startswith("weights-")] == [code]


def test_weights_that_are_like_none_of_the_models_are_reported(cli):
    unmatched = finding(cli("verify", "a.py:Retrained", dynamic_int8("onnx")).result, "weights-unmatched")
    assert (unmatched["count"], unmatched["total"]) == (1, 2)


def test_an_embedding_and_a_batch_of_matrices_are_read(cli):
    file = tflite_file(EMBEDDED, "Embedded()", recipe.dynamic_wi8_afp32())
    graph = read_graph(file)
    layers = {one.operator.op: one.operator for one in graph.stored_weights()}
    assert layers.keys() == {"EMBEDDING_LOOKUP", "BATCH_MATMUL"}
    assert cli("verify", "a.py:Embedded", file, "--min-snr=6").result["status"] == "pass"
    parameters = graph.native.main.tensors[layers["EMBEDDING_LOOKUP"].inputs[1]].quantization
    parameters.scale = parameters.scale * np.float32(1.08)
    file.write_bytes(serialise(graph.native.model))
    result = cli("verify", "a.py:Embedded", file).result
    assert finding(result, "weights-rescaled") == {"subject": "table", "times": "1.08"}


def test_buffers_outside_the_flatbuffer_are_written_back_as_arrays():
    file = tflite_file(WIDE, "Wide()")
    model = read_flatbuffer(file).model
    buffer = max((one for one in model.buffers if one.data is not None), key=lambda one: len(one.data))
    data, buffer.data, buffer.offset, buffer.size = bytes(buffer.data), None, 65536, len(buffer.data)
    Path("outside.tflite").write_bytes(serialise(model).ljust(65536, b"\0") + data)
    model = read_flatbuffer(Path("outside.tflite")).model
    assert {type(one.data) for one in model.buffers} == {np.ndarray, type(None)}  # bytes take a second a MiB
    Path("inside.tflite").write_bytes(serialise(model))
    before, after = (next(read_graph(path).stored_weights()).rows for path in (file, Path("inside.tflite")))
    assert np.array_equal(after, before)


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


@pytest.mark.parametrize("rules", [recipe.static_wi8_ai8, recipe.dynamic_wi8_afp32])
def test_one_dead_or_negated_channel_is_found_by_its_weights(cli, rules):
    path = tflite_file(WIDE, "Wide()", rules())
    assert cli("verify", "a.py:Wide", path).status == 0
    file = read_flatbuffer(path)
    layer = next(op for op in file.main.operators if file.op_name(op) == "FULLY_CONNECTED")
    buffer = file.model.buffers[file.main.tensors[layer.inputs[1]].buffer]
    sound = np.frombuffer(buffer.data, np.int8).reshape(64, 64)
    for factor in (0, -1):
        rows = sound.copy()
        rows[40] *= factor
        buffer.data = rows.view(np.uint8).ravel()
        path.write_bytes(serialise(file.model))
        result = cli("verify", "a.py:Wide", path, "--no-probes").result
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
