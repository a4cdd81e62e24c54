import json
from pathlib import Path

import numpy as np
import pytest
from ai_edge_quantizer import recipe
from conftest import NET, QUICK, ROOT, codes, finding, write
from exported_files import tflite_file

from converter_tests.core.artifact import Artifact, Precision
from converter_tests.core.errors import CaseError
from converter_tests.targets import resolve
from converter_tests.targets.converters import torch_onnx
from converter_tests.targets.formats import tflite_graph
from converter_tests.targets.registry import FLOWS

pytest_plugins = ["running"]
pytestmark = pytest.mark.usefixtures("in_process")

MODEL = "custom/FlattenAfterConv"
CASES = ROOT / "scripts" / "benchmarks" / "precision_cases.py"
PRECISIONS = ("fp16", "int8-dynamic", "int8")

# Its weights outweigh the nodes that a quantizer adds.
HEAVY = """
class Heavy(nn.Module):
    custom_input_shape = (1, 3, 5, 7)

    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 16, 3), nn.Linear(240, 24)

    def forward(self, x):
        return self.head(self.conv(x).flatten(1))
"""

CLASSIFIER = """
class Net(nn.Sequential):
    custom_input_shape = (1, 3, 8, 8)

    def __init__(self):
        first = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()
        super().__init__(*first, nn.Conv2d(8, 50, 6), nn.BatchNorm2d(50), nn.Flatten())
"""

CHAOTIC_PADDING = """
class Named(nn.Linear):
    def __init__(self):
        super().__init__(16, 16)

    def example_inputs(self):
        return torch.randn(1, 6, 16, generator=torch.Generator().manual_seed(0)), torch.tensor([[1, 1, 1, 0, 0, 0]])

    def forward(self, x, mask):
        y = super().forward(x)
        return torch.where(mask[..., None] > 0, y, 3 * (200 * y).sin())

class Unnamed(Named):
    def forward(self, x, kind):
        return super().forward(x, kind)
"""


@pytest.mark.parametrize(
    "dtypes",
    [
        {f"litert:precision={kind}": "float32" for kind in PRECISIONS}
        | {"litert:precision=int8,io=int": "int8", "litert:precision=int8,io=uint8": "uint8"},
        {f"{QUICK},precision={kind}": "float32" for kind in PRECISIONS} | {"onnx:precision=int8": "float32"},
    ],
    ids=["litert", "onnx"],
)
def test_each_precision_passes_and_reports_its_cost(cli, dtypes):
    results = cli("run", write("a.py", HEAVY), *(f"--target={target}" for target in dtypes)).results
    by_target = {result["target"]: result for result in results}
    for target, dtype in dtypes.items():
        result = by_target[resolve(target).label]
        cost, (output,) = result["quantization"], result["outputs"]
        assert (result["status"], result["stages"]["quantize"]) == ("pass", "success"), target
        assert output["min_snr_db"] < output["snr_db"] < 90, target
        assert cost["float_outputs"][0]["relative_error"] < 1e-5, target
        assert cost["size"] < (0.7 if "fp16" in target else 0.5) * cost["float_size"], target
        assert {"conv", "head"} <= {layer["name"] for layer in cost["layers"]}, target
        assert (result["file_inputs"][0]["dtype"], result["file_outputs"][0]["dtype"]) == (dtype, dtype), target
    assert Path("out/report.html").read_text().count('class="layers"') == len(dtypes)


def test_a_files_size_counts_the_weights_beside_it(cli, monkeypatch):
    def sizes(*flags):
        cost = cli("run", write("a.py", HEAVY), "--target=onnx:precision=int8", *flags).result["quantization"]
        return cost["size"], cost["float_size"]

    in_one_file = sizes()
    monkeypatch.setattr(torch_onnx, "_LARGE", 0)
    assert sizes("--force", "--keep") == pytest.approx(in_one_file, rel=0.1)
    assert {path.name for path in Path("out").rglob("*.data")} == {"model.onnx.data", "quantized.onnx.data"}


def test_a_missed_budget_ranks_the_layers(cli):
    run = cli("run", MODEL, "--target", "litert:precision=int8", "--min-snr", "output=70")
    assert (run.status, finding(run.result, "snr-under-budget")["budget"]) == (1, 70)
    assert finding(run.result, "noisiest-layers")["layers"][0].startswith("conv (CONV_2D")
    assert 'class="layers"' in Path("out/report.html").read_text()


def test_a_layer_that_is_noisier_than_its_limit_is_a_fault(cli):
    run = cli("run", MODEL, "--target", f"{QUICK},precision=int8-dynamic", "--min-layer-snr=90", "--no-probes")
    assert (run.status, finding(run.result, "layer-arithmetic")["budget"]) == (1, 90)


def test_a_wrong_conversion_is_not_put_down_to_quantization(cli):
    write("a.py", NET, "class Resized(Net):\n    def forward(self, x): return F.interpolate(self.body(x), (7, 5))")
    result = cli("run", "a.py:Resized", "--target", "litert:precision=fp16").result
    assert ("before-quantization" in codes(result), result["quantization"]["float_failed"]) == (True, True)


def test_a_file_that_is_not_quantized_fails_the_check_but_is_still_compared(cli):
    result = cli("run", "custom/ExactGelu", "--target", "litert:precision=fp16").result
    assert (result["status"], result["stage"], result["stages"]["compare"]) == ("error", "check", "success")


def test_float_inputs_and_outputs_fail_the_check_when_integers_were_asked_for():
    ports = [{"regex": ".*", "operation": side, "algorithm_key": "no_quantize"} for side in ("INPUT", "OUTPUT")]
    artifact = Artifact(tflite_file(HEAVY, "Heavy()", [*recipe.static_wi8_ai8(), *ports]), precision=Precision.INT8)
    tflite_graph.check(artifact, {"io": "float"})
    with pytest.raises(CaseError, match="io=int"):
        tflite_graph.check(artifact, {"io": "int"})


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


def test_minmax_calibration_covers_every_file_where_the_average_clips(cli):
    Path("data").mkdir()
    for number, size in enumerate((0.2, 1, 1, 1)):
        np.save(f"data/{number}.npy", np.random.default_rng(number).uniform(-size, size, (1, 3, 5, 7)))
    targets = [f"--target=litert:precision=int8,calibrator={kind}" for kind in ("average", "minmax")]
    average, minmax = cli("run", MODEL, *targets, "--calibration=data", "--input=data").results
    assert (average["quantization"]["saturated"]["input args_0"], minmax["quantization"]["saturated"]) == (3, {})


def test_the_order_of_calibration_files_does_not_change_the_file(cli):
    arrays = [np.random.default_rng(size).uniform(-size, size, (1, 3, 5, 7)) for size in (1, 2, 3, 5)]
    targets = [f"--target=litert:precision=int8,calibrator={kind}" for kind in ("auto", "average")]
    hashes = []
    for folder, ordered in (("forwards", arrays), ("backwards", arrays[::-1])):
        Path(folder).mkdir()
        for number, array in enumerate(ordered):
            np.save(f"{folder}/{number}.npy", array)
        results = cli("run", MODEL, *targets, "--calibration", folder, "--keep", "--no-probes").results
        hashes.append({result["target"]: result["sha256"] for result in results})
    assert hashes[0] == hashes[1] and len(set(filter(None, hashes[0].values()))) == 2


@pytest.mark.parametrize("target", ["litert:precision=int8", f"{QUICK},precision=int8"])
def test_useless_int8_files_fail_with_their_cause_and_their_twins_pass(cli, target):
    causes = {"PackedScores": "part-lost", "SeparateScores": "", "SmallMask": ""}
    causes |= {"AddedMask": "layer-flattened", "FilledMask": "layer-flattened"}
    models = [f"{CASES}:{name}" for name in causes]
    for result in cli("run", *models, "--target", target, "--no-probes").results:
        cause = causes[result["model"].rpartition(":")[2]]
        assert (result["status"], not cause or cause in codes(result)) == ("mismatch" if cause else "pass", True)


def test_a_file_whose_layers_the_budget_hides_is_blind_until_the_advised_flag_narrows_it(cli, converted):
    model = f"{CASES}:SmallMask"
    verify = ("verify", model, converted(model, f"{QUICK},precision=int8", "--weights=conditioned"))
    result = cli(*verify, "--weights=conditioned").result
    assert (result["status"], "--min-snr" in finding(result, "mostly-hidden")["advice"]) == ("blind", True)
    assert cli(*verify, "--weights=conditioned", "--min-snr=20").status == 0


def test_padding_is_left_out_of_the_budget_but_not_out_of_the_strict_rule(cli):
    write("a.py", CHAOTIC_PADDING)
    results = cli("run", "a.py", "--target", f"{QUICK},precision=int8-dynamic", "--no-probes").results
    named, unnamed = results
    assert (named["status"], unnamed["status"]) == ("pass", "mismatch")
    assert finding(named, "padding-left-out")["outputs"] == ["output"]


def test_every_format_that_can_have_reduced_precision_has_an_inspector():
    assert [flow.name for flow in FLOWS if flow.quantizer and not flow.runtime.inspector] == []


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("run", MODEL, "--target=litert:precision=fp16,io=uint8"), "io=uint8 needs precision=int8"),
        (("run", MODEL, "--target=litert:calibrator=minmax"), "only precision=int8 is calibrated"),
        (("run", MODEL, "--target=onnx:precision=fp16", "--save-data"), "float32 file"),
        (("onnx-data", ".", "--target=onnx:precision=int8"), "precision does not apply"),
    ],
)
def test_options_that_cannot_apply_are_refused(cli, arguments, words):
    run = cli(*arguments)
    assert (run.status, words in run.text) == (2, True)


def test_the_small_quantized_fault_benchmark(capsys):
    import benchmark_quantized_faults

    write("a.py", CLASSIFIER)
    assert benchmark_quantized_faults.main(["a.py"]) == 0
    assert "| all gross faults | 21 | 21 | 21 |" in capsys.readouterr().out
