import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from ai_edge_quantizer import recipe
from benchmarking import jobs_for
from conftest import NET, QUICK, write
from onnxruntime.quantization import QuantType, quantize_dynamic

from converter_tests.core.artifact import Artifact, Precision
from converter_tests.core.case import Criteria
from converter_tests.core.errors import CaseError
from converter_tests.targets.formats import tflite
from converter_tests.worker.needs import needs_of
from converter_tests.worker.pipeline import run_stages
from converter_tests.worker.reference import ModelReference
from converter_tests.worker.stages import Stages
from converter_tests.worker.subject import build
from converter_tests.worker.toolchain import Toolchain, toolchain_for

MODEL = "custom/FlattenAfterConv"


@pytest.mark.parametrize("options", ["fp16", "int8-dynamic", "int8", "int8,io=int"])
def test_each_precision_passes_and_reports_its_cost(cli, options):
    result = cli("run", MODEL, "--target", f"litert:precision={options}").result
    cost, (output,) = result["quantization"], result["outputs"]
    assert (result["status"], result["stages"]["quantize"]) == ("pass", "success")
    assert output["min_snr_db"] < output["snr_db"] < 90
    assert cost["float_outputs"][0]["relative_error"] < 1e-5
    assert cost["size"] < cost["float_size"]
    assert {"conv", "head"} <= {layer["name"] for layer in cost["layers"]}
    assert result["file_inputs"][0]["dtype"] == ("int8" if "io=int" in options else "float32")


def test_a_missed_budget_ranks_the_layers(cli):
    run = cli("run", MODEL, "--target", "litert:precision=int8", "--min-snr", "output=70")
    assert run.status == 1
    assert "under its budget of 70 dB" in run.text
    assert "the noisiest layers: " in run.text
    assert 'class="layers"' in Path("out/report.html").read_text()


def test_a_wrong_conversion_is_not_put_down_to_quantization(cli):
    write("a.py", NET, "class Resized(Net):\n    def forward(self, x): return F.interpolate(self.body(x), (7, 5))")
    result = cli("run", "a.py:Resized", "--target", "litert:precision=fp16").result
    assert (result["message"].startswith("before quantization"), result["quantization"]["float_failed"]) == (True, True)


def test_a_file_that_is_not_quantized_fails_the_check_but_is_still_compared(cli):
    result = cli("run", "custom/ExactGelu", "--target", "litert:precision=fp16").result
    assert (result["status"], result["stage"], result["stages"]["compare"]) == ("error", "check", "success")


def test_float_inputs_and_outputs_fail_the_check_when_integers_were_asked_for(cli):
    file = Path(cli("run", MODEL, "--target", "litert:precision=int8", "--keep").result["artifact"])
    tflite.check(Artifact(file, precision=Precision.INT8), {"io": "float"})
    with pytest.raises(CaseError, match="io=int was asked for"):
        tflite.check(Artifact(file, precision=Precision.INT8), {"io": "int"})


def test_operators_left_in_float_are_listed(cli):
    rules = [*recipe.dynamic_wi8_afp32(), {"regex": ".*", "operation": "CONV_2D", "algorithm_key": "no_quantize"}]
    Path("recipe.json").write_text(json.dumps(rules))
    result = cli("run", MODEL, "--target", "litert:precision=int8-dynamic,recipe=recipe.json").result
    assert (result["status"], result["quantization"]["float_ops"]) == ("pass", ["CONV_2D x1"])


def test_a_users_weights_need_calibration_data_whose_order_and_saturation_are_recorded(cli):
    write("net.py", NET, "def trained():\n    torch.manual_seed(5)\n    return Net()")
    command = ("run", "net.py:trained", "--target", "litert:precision=int8")
    run = cli(*command)
    assert (run.status, "--calibration" in run.text) == (2, True)
    Path("data").mkdir()
    for number in (10, 9):
        np.save(f"data/{number}.npy", np.random.default_rng(number).uniform(-1, 1, (1, 3, 6, 8)))
    cost = cli(*command, "--calibration", "data").result["quantization"]
    assert cost["calibration"] == ["data/9.npy", "data/10.npy"]
    assert cost["saturated"]["input args_0"] == 8


@pytest.mark.parametrize(("budget", "status"), [((), "pass"), ((("", 80.0),), "mismatch")])
def test_a_quantizer_of_another_format_is_assessed_too(budget, status):
    def quantize(artifact, model, options, workspace):
        path = workspace.folder / "model.onnx"
        quantize_dynamic(artifact.path, path, weight_type=QuantType.QUInt8)
        return replace(artifact, path=path, precision=Precision.INT8_DYNAMIC, unquantized=artifact)

    class Quantizing(Toolchain):
        quantizes, quantizer = True, SimpleNamespace(quantize=quantize)

    (job,) = jobs_for([MODEL], [QUICK], Path("out").absolute())
    job = replace(job, case=replace(job.case, criteria=Criteria(min_snr=budget)))
    job.folder.mkdir(parents=True)
    plain, stage = toolchain_for(job.case), Stages(job.case)
    tools = Quantizing(plain.flow, plain.options, Precision.INT8_DYNAMIC)
    run_stages(job, tools, ModelReference(job, tools, build(job.case, needs_of(job.case, tools)), pytest.fail), stage)
    assert (stage.result.status, stage.result.quantization.precision) == (status, "int8-dynamic")
    assert "the layers of a .onnx file are not checked one by one" in stage.result.unchecked


def test_the_small_quantized_fault_benchmark(capsys):
    import benchmark_quantized_faults

    assert benchmark_quantized_faults.main([MODEL]) == 0
    assert "gross faults noticed: 8 of 8" in capsys.readouterr().out
