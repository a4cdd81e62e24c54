"""The promises to users, through public names only.

A program that follows the released manual keeps working. Change what one of these tests expects only where users gain
by it, and then give the upgrade step in CHANGELOG.md. What a release has stored must always open whole, so the files in
tests/data, and what is expected of them, never change.
"""

import csv
import inspect
import json
import os
import re
import shutil
import unittest
from pathlib import Path

import pytest
import torch
from conftest import NET, QUICK, ROOT, python, stored, write

import converter_tests

DATA = Path(__file__).with_name("data")

MODEL = "weights checkpoint input input-shape image-size mean std labels classes max-errors min-snr max-flips"
RULE = "rtol atol compare"
RUNNING = "target jobs memory timeout out"
SELECTING = "force no-force keep no-keep shard blacklist"
QUANTIZING = "calibration min-layer-snr"
FLAGS = {
    "run": f"{MODEL} {RULE} {RUNNING} {SELECTING} {QUANTIZING} ray ship "
    "save-data no-save-data audit-blacklist no-audit-blacklist",
    "verify": f"{MODEL} {RULE} timeout out layout input-order output-order signature runtime-options",
    "explain": f"{MODEL} {RULE} {RUNNING} {QUANTIZING} budget repeats",
    "onnx-data": f"{RULE} {RUNNING} {SELECTING}",
    "list": "target blacklist shard out",
    "targets": "help",
    "report": "out",
    "diff": "factor snr-drop",
}
FIELDS = {
    "Result": "model target status stage stages stage_seconds seconds peak_memory message notes cached artifact sha256 "
    "log file_inputs file_outputs outputs quantization recognition culprit explain_command wrong_call fingerprint",
    "OutputResult": "name shape dtype problem blind sample max_error relative_error mismatched worst_index scale rtol "
    "atol widened snr_db min_snr_db top1_agreement top5_agreement scatter error_map",
    "Culprit": "module ops reproducer source error failures attempts blame others_remain complete notes",
}

TARGETS = """
from converter_tests import Target

class Exports(Target):
    def __init__(self, opset=18):
        assert type(opset) is int
        self.opset = opset

    def convert(self, model, inputs, folder):
        torch.onnx.export(model, inputs, folder / "model.onnx", opset_version=self.opset, dynamo=False)
        return folder / "model.onnx"

class Remembers(Target):
    layout = "nhwc"

    def __init__(self, gain=1):
        self.gain = gain

    def convert(self, model, inputs, folder):
        assert type(model(*inputs)) is tuple
        self.traced = torch.jit.trace(model, inputs)
        (folder / "nothing.bin").touch()
        return folder / "nothing.bin"

    def load(self, path):
        assert path.name == "nothing.bin"
        return lambda x: [y.detach().numpy() * self.gain for y in self.traced(torch.from_numpy(x).permute(0, 3, 1, 2))]
"""


def test_public_names_and_their_arguments():
    for function in (converter_tests.check, converter_tests.assert_converts):
        call = inspect.signature(function).bind("model", "inputs", target="onnx", rtol=1, atol=2)
        assert {*call.arguments} == {"model", "inputs", "target", "rtol", "atol"}
        defaults = {name: parameter.default for name, parameter in call.signature.parameters.items()}
        assert [defaults[name] for name in ("inputs", "target", "rtol", "atol")] == [None, "tflite", None, None]
    for name, fields in FIELDS.items():
        assert {*fields.split()} <= {*inspect.signature(getattr(converter_tests, name)).parameters}
    for kind, values in (
        (converter_tests.Status, "pass mismatch blind error crash timeout skipped"),
        (converter_tests.Stage, "build convert quantize check load run compare"),
    ):
        assert [kind[value.upper()] for value in values.split()] == values.split()
    assert isinstance(converter_tests.TestModel, converter_tests.TestModelMeta)


def test_check_and_assert_converts():
    write("mine.py", TARGETS)
    model, example = torch.nn.Conv2d(3, 2, 1).eval(), torch.randn(1, 3, 4, 5)
    result = converter_tests.assert_converts(model, example, target=QUICK)
    assert (type(result), result.status, result.failed) == (converter_tests.Result, "pass", False)
    assert (type(result.outputs[0]), result.outputs[0].shape) == (converter_tests.OutputResult, (1, 2, 4, 5))
    wrong = {"model": torch.nn.Flatten(), "inputs": (example,), "target": "mine.py:Remembers:gain=1.01"}
    result = converter_tests.check(**wrong)
    assert (result.status, result.stage, result.failed) == ("mismatch", "compare", True)
    assert Path(result.artifact).absolute().is_relative_to(Path("out/check").absolute())
    assert not converter_tests.check(**wrong, rtol=0.02).failed
    with pytest.raises(AssertionError):
        converter_tests.assert_converts(**wrong)
    with pytest.raises(ValueError, match="nope"):
        converter_tests.check(model, example, target="nope")


@pytest.mark.parametrize("command", FLAGS)
def test_flags(cli, command):
    assert {*FLAGS[command].split()} <= {*re.findall(r"--([a-z-]+)", cli(command, "--help").text)}


def test_test_names():
    write("models/__init__.py", NET)
    attributes = {"models": ["custom/Net", "resnet18", "timm/resnet18.a1_in1k"], "targets": ["tflite", "onnx:opset=18"]}
    mine = converter_tests.TestModelMeta("TestMine", (unittest.TestCase,), attributes)
    assert unittest.TestLoader().getTestCaseNames(mine) == [
        f"test_{model}_{target}"
        for model in ("custom_model_Net", "timm_model_resnet18_a1_in1k", "torchvision_model_resnet18")
        for target in ("onnx_opset_18", "simple")
    ]


@pytest.mark.parametrize(
    ("typed", "label"),
    [
        (
            "litert:runtime=tensorflow,kernels=xnnpack,layout=nhwc,precision=fp32,io=float,lightweight_conversion=false",
            "litert",
        ),
        ("litert:runtime=litert,kernels=builtin,layout=nchw", "litert:kernels=builtin,layout=nchw,runtime=litert"),
        ("litert:precision=int8,io=int,kernels=reference", "litert:io=int,kernels=reference,precision=int8"),
        ("litert:precision=fp16", "litert:precision=fp16"),
        ("litert:precision=int8-dynamic", "litert:precision=int8-dynamic"),
        ("onnx:exporter=dynamo,providers=[cpu],optimization=all,dynamic=[]", "onnx"),
        ("onnx:optimization=off,opset=18,dynamic=[0]", "onnx:dynamic=[0],opset=18,optimization=off"),
        ("tvm:layout=nchw,freeze_params=true", "tvm"),
        ("tvm:layout=nhwc,freeze_params=false", "tvm:freeze_params=false,layout=nhwc"),
    ],
)
def test_target_labels(cli, typed, label):
    Path("blacklist.yaml").write_text("- .*\n")  # a skipped case has its label too, and takes no time
    cli("run", "custom/*Gelu", "--target", typed)
    assert {(result["target"], result["status"]) for result in stored()} == {(label, "skipped")}


def test_a_users_targets(cli):
    write("a.py", NET)
    write("mine.py", TARGETS)
    expected = {"mine.py:Exports:opset=17": "pass", "mine.py:Remembers": "pass", "mine.py:Remembers:gain=2": "mismatch"}
    run = cli("run", "a.py:Net(width=2)", "--weights", "conditioned", *(f"--target={target}" for target in expected))
    assert (run.status, {result["target"]: result["status"] for result in run.results}) == (1, expected)


def test_exit_statuses_and_the_output_folder(cli):
    write("a.py", NET, "class Other(Net):\n    def forward(self, x): return 2 * super().forward(x)")
    torch.save({"state_dict": {f"module.{k}": v for k, v in net().state_dict().items()}}, "best.pt")
    run = cli("run", "a.py:Net", "--checkpoint", "best.pt", "--target", QUICK, "--keep")
    assert (run.status, run.result["model"], {*FIELDS["Result"].split()} <= {*run.result}) == (0, "a.py:Net", True)
    assert json.loads(Path("out/results.json").read_text())["format"] == 1
    assert (Path(run.result["log"]).parent / "model.onnx").is_file()
    assert {"report.html", "junit.xml", "summary.md"} <= {path.name for path in Path("out").iterdir()}
    (row,) = csv.DictReader(Path("out/results.csv").read_text("utf-8-sig").splitlines())
    assert [row[column] for column in ("model", "status", "convert", "quantize")] == ["a.py:Net", "pass", "success", ""]
    file = shutil.copy(run.result["artifact"], "net.onnx")
    for model, status in (("Net", 0), ("Other", 1)):
        assert cli("verify", f"a.py:{model}", file, "--checkpoint", "best.pt", "--out", model).status == status
        assert cli("report", f"{model}/results.json").status == status
        assert cli("diff", "Net/results.json", f"{model}/results.json").status == status
    assert cli("verify", "a.py:Net(width=2)", file, "--checkpoint", "best.pt").status == 2
    assert cli("run", "nothing*").status == 2


def net():
    namespace = {"nn": torch.nn}
    exec(NET, namespace)
    return namespace["Net"]()


def test_settings_and_their_order(cli, monkeypatch):
    write("nets/a.py", NET, "class Other(Net): pass")
    Path("setup.cfg").write_text(
        f"[converter_tests]\nmodels = nets/a.py\ntarget = {QUICK}\nout = mine\nweights = conditioned\natol = 1e-3\n"
        "[converter_tests:nets/a.py:Oth*]\natol = 2e-3\ninput_shape = 2x3x6x8\n"
    )

    def used(*flags):
        assert cli("run", *flags).status == 0
        return {r["model"]: (r["outputs"][0]["atol"], r["outputs"][0]["shape"][0]) for r in stored("mine")}

    assert used() == {"nets/a.py:Net": (1e-3, 1), "nets/a.py:Other": (2e-3, 2)}
    monkeypatch.setenv("CONVERTER_TESTS_ATOL", "3e-3")
    assert used("nets/a.py:Other") == {"nets/a.py:Other": (3e-3, 2)}
    assert used("nets/a.py:Other", "--atol", "4e-3") == {"nets/a.py:Other": (4e-3, 2)}


def test_a_stored_blacklist(cli):
    Path("blacklist.yaml").write_text(
        "- vgg1[69]\n"
        "- pattern: 'torchvision/vgg11.*'\n  targets: [tflite]\n  reason: too slow\n  stage: convert\n  flaky: false\n"
        "- pattern: vgg13\n  targets: ['litert:precision=int8']\n"
    )
    for target, skipped in (
        ("onnx", "16 19"),
        ("litert", "11 11_bn 16 19"),
        ("litert:precision=int8", "11 11_bn 13 16 19"),
    ):
        listed = cli("list", "vgg*", "--target", target).text
        assert re.findall(r"vgg(\w+) .*blacklisted", listed) == skipped.split()


def test_stored_results(cli):
    def kept(old, new):
        if isinstance(old, dict):
            return all(kept(value, new[key]) for key, value in old.items())
        return all(kept(a, b) for a, b in zip(old, new, strict=True)) if isinstance(old, list) else old == new

    def by_model(results):
        return {result["model"]: result for result in results}

    path = DATA / "results-format-1.json"
    assert cli("report", path, shutil.copy(path, "again.json"), "--out", "out").status == 1  # merging writes it anew
    assert kept(by_model(json.loads(path.read_text())["results"]), by_model(stored()))
    assert cli("diff", path, "out/results.json").status == 0


def test_saved_test_data(cli):
    folder = shutil.copytree(DATA / "saved-test-data", Path("saved"))
    assert cli("onnx-data", folder).status == 0
    shutil.copy(folder / "test_data_set_0/output_1.pb", folder / "test_data_set_1")
    assert cli("onnx-data", folder).status == 1


def test_a_plain_script_needs_only_common_utils(warm_server, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    Path("plain.py").write_text(
        "from common_utils import IS_CI, collect_custom_models, collect_torchvision_models, prepare_inputs\n"
        "zoo = {build.__name__: build for build in collect_torchvision_models()}\n"
        "for build in [zoo['quantized_shufflenet_v2_x0_5'], zoo['raft_small'], *collect_custom_models()]:\n"
        "    model = build()\n"
        "    inputs = prepare_inputs(model)\n"
        "    model(*inputs)\n"
        "    print(build.__name__, [tuple(x.shape) for x in inputs], IS_CI)\n"
    )
    run = python("plain.py", CI="true")
    assert run.status == 0
    assert "quantized_shufflenet_v2_x0_5 [(1, 3, 224, 224)] True" in run.text
    assert "raft_small [(1, 3, 128, 160), (1, 3, 128, 160)]" in run.text
