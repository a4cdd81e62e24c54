import re
import shlex
from pathlib import Path

import pytest
from conftest import NET, QUICK, finding, python, write

from converter_tests.core.errors import fault_of
from converter_tests.core.result import Result, Stage, Status
from converter_tests.explain.part import fails_alike

pytest_plugins = ["running"]
pytestmark = pytest.mark.usefixtures("in_process")

MODEL = """
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 3, 3, padding=1)

    def forward(self, x):
        y = self.conv(x).relu_()
        return torch.cos(torch.sin(y)) + x

class Net(nn.Module):
    custom_input_shape = (1, 3, 5, 6)

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 3, 1), nn.Sequential(nn.Tanh(), Block()), nn.ELU())

    def forward(self, x):
        return self.body(x)
"""

# It misconverts the last operator of a chain of them, wherever the chain is whole.
CONVERTER = """
import os, onnx
from converter_tests import Target

class Wrong(Target):
    def __init__(self, chains, crash=False, every=1):
        self.chains, self.crash, self.every = [chain.split("+") for chain in chains], crash, every

    def convert(self, model, inputs, folder):
        torch.onnx.export(model, inputs, folder / "m.onnx", dynamo=False)
        file = onnx.load(folder / "m.onnx")
        nodes = list(file.graph.node)
        for chain in self.chains:
            for start in range(len(nodes)):
                found = nodes[start : start + len(chain)]
                linked = all(a.output[0] in b.input for a, b in zip(found, found[1:]))
                if [node.op_type for node in found] == chain and linked and self.due():
                    if self.crash:
                        os.abort()
                    found[-1].op_type = "Neg"
                    del found[-1].attribute[:]
        onnx.save(file, folder / "m.onnx")
        return folder / "m.onnx"

    def due(self):
        with open(COUNTER, "a") as file:
            file.write(".")
            return file.tell() % self.every == 0
"""


@pytest.fixture
def explain(cli, tmp_path):
    write("net.py", MODEL)
    write("wrong.py", CONVERTER, f"COUNTER = {str(tmp_path / 'counter')!r}")

    def call(options, *flags):
        run = cli("explain", "net.py:Net", "--target", f"wrong.py:Wrong:{options}", *flags)
        assert run.status == 1
        return run.result["culprit"]

    return call


def operators(culprit):
    return [op.partition("(")[0] for op in culprit["ops"]]


def test_a_fault_of_two_operators_in_functional_code(explain):
    culprit = explain("chains=[Sin+Cos]")
    assert (culprit["module"], operators(culprit)) == ("body.1.1", ["aten.sin", "aten.cos"])
    assert culprit["source"] == "net.py:12: return torch.cos(torch.sin(y)) + x"
    assert (culprit["blame"], culprit["others_remain"]) == ("converter", False)
    assert "aten.sin(f32[1,3,5,6])" in Path("out/report.html").read_text()


def test_of_two_faults_one_is_reported_and_the_other_announced(explain):
    culprit = explain("chains=[Tanh,Elu]")
    assert (culprit["module"], culprit["others_remain"]) in [("body.1.0", True), ("body.2", True)]


def test_a_crash(explain, in_workers):
    culprit = explain("chains=[Elu],crash=true")
    assert (culprit["module"], "SIGABRT" in culprit["error"], bool(culprit["reproducer"])) == ("body.2", True, True)


def test_an_intermittent_fault(explain):
    culprit = explain("chains=[Elu],every=2", "--jobs", "1")
    assert culprit["module"] == "body.2"
    assert 0 < culprit["failures"] < culprit["attempts"]


def test_out_of_time_gives_the_best_so_far(explain):
    culprit = explain("chains=[Elu]", "--budget", "0", "--jobs", "1")  # a second worker would search ahead
    assert (culprit["module"], culprit["complete"], culprit["others_remain"]) == ("", False, None)


def test_when_nothing_smaller_fails_it_says_so(cli):
    write(
        "a.py", "class Net(nn.Module):\n    custom_input_shape = (2, 3)\n    def forward(self, x): return x.sin().cos()"
    )
    write("wrong.py", CONVERTER, "COUNTER = '/dev/null'")
    culprit = cli("explain", "a.py", "--target", "wrong.py:Wrong:chains=[Sin+Cos]").result["culprit"]
    assert (culprit["module"], culprit["complete"], operators(culprit)) == ("", True, ["aten.sin", "aten.cos"])
    assert "nothing smaller" in culprit["notes"][0]
    assert culprit["others_remain"] is None


FILTERED = """
from torchvision import ops

class Net(nn.Module):
    def example_inputs(self):
        corners = torch.arange(6.0)[:, None].repeat(1, 2)
        boxes = torch.cat([corners, corners + 1], 1)
        return [(boxes, torch.linspace(0.1, top, 6)) for top in (0.9, 0.55)]

    def forward(self, boxes, scores):
        good = scores > 0.5
        boxes, scores = boxes[good], scores[good]
        keep = ops.nms(boxes, scores, 0.5)
        return boxes[keep]
"""
WITHOUT_NMS = """
from converter_tests import Target

class Refusing(Target):
    def convert(self, model, inputs, folder):
        if "torchvision::nms" in str(torch.jit.trace(model, inputs, check_trace=False).inlined_graph):
            raise ValueError("no translation of torchvision::nms")
        torch.onnx.export(model, inputs, folder / "m.onnx", dynamo=False)
        return folder / "m.onnx"
"""


def test_an_operator_of_torchvision_among_sizes_that_depend_on_the_data(cli):
    write("a.py", FILTERED)
    write("mine.py", WITHOUT_NMS)
    culprit = cli("explain", "a.py", "--target", "mine.py:Refusing", "--repeats", "1").result["culprit"]
    assert (operators(culprit), culprit["source"].split(": ")[1]) == (
        ["torchvision.nms"],
        "keep = ops.nms(boxes, scores, 0.5)",
    )
    assert (culprit["others_remain"], bool(culprit["reproducer"])) == (False, True)


def test_a_model_that_export_cannot_trace_gets_the_line_of_the_operator_that_the_error_names(cli):
    write("a.py", FILTERED.replace("return boxes[keep]", "return boxes[keep] if len(keep) > 2 else boxes"))
    write("mine.py", WITHOUT_NMS)
    culprit = cli("explain", "a.py", "--target", "mine.py:Refusing", "--repeats", "1").result["culprit"]
    assert (culprit["ops"], culprit["source"].split(": ")[1]) == ([], "keep = ops.nms(boxes, scores, 0.5)")


def test_a_passing_model(cli):
    write("net.py", NET)
    run = cli("explain", "net.py", "--target", QUICK)
    assert (run.status, run.result["culprit"], finding(run.result, "nothing-to-explain")["count"]) == (0, None, 3)


def test_a_blind_case_has_no_layer_to_find(cli):
    write("a.py", "class Net(nn.Module):\n    custom_input_shape = (2, 3)\n    def forward(self, x): return 0 * x")
    run = cli("explain", "a.py", "--target", QUICK, "--no-probes")
    assert (run.result["status"], run.result["culprit"], "no-layer" in run.codes) == ("blind", None, True)


def test_a_real_conversion_error_and_its_standalone_reproducer(cli):
    up = "nn.ConvTranspose2d(2, 4, 3, stride=(3, 2), padding=1, output_padding=(0, 1))"
    write("buried.py", f"def net(): return nn.Sequential(nn.Tanh(), {up})")
    failure = cli("run", "buried.py:net", "--input-shape=1,2,4,5", "--target=litert:runtime=litert", "--rtol", "2e-4")
    command = shlex.split(re.search(r"to find the layer: converter-tests (.*)", failure.text)[1])
    assert "--rtol=0.0002" in command
    culprit = cli(*command, "--repeats=1").result["culprit"]
    assert (culprit["module"], operators(culprit)) == ("1", ["aten.conv_transpose2d.input"])
    assert "output_padding=[0, 1]" in culprit["ops"][0]
    folder = Path(culprit["reproducer"])
    assert not re.search("converter_tests|buried", (folder / "reproduce.py").read_text())
    assert "contains that part's weights" in (folder / "README.md").read_text()
    run = python("-I", folder / "reproduce.py")
    assert (run.status, "failed to legalize" in run.text) == (1, True)


def test_the_runtime_is_blamed_when_the_file_is_right_without_it(cli):
    write("net.py", NET)
    write(
        "runtime.py",
        """
        import onnxruntime
        from converter_tests import Target
        class Sloppy(Target):
            def convert(self, model, inputs, folder):
                torch.onnx.export(model, inputs, folder / "m.onnx", dynamo=False, input_names=["x"])
                return folder / "m.onnx"
            def load(self, path):
                factor = 1.01 if b"Gemm" in path.read_bytes() else 1
                return lambda x: onnxruntime.InferenceSession(path).run(None, {"x": x})[0] * factor
        """,
    )
    culprit = cli("explain", "net.py", "--target", "runtime.py:Sloppy").result["culprit"]
    assert (culprit["module"], culprit["blame"]) == ("head", "runtime")
    assert (Path(culprit["reproducer"]) / "m.onnx").is_file()


@pytest.mark.parametrize(
    ("other", "alike"),
    [
        (ValueError("<eval>:3:0: failed to legalize 'tfl.pow': %2 = tensor<4xf32>"), True),
        (ValueError("/a/net.py:9:0: failed to legalize 'mhlo.convolution': %9 = tensor<1xf32>"), False),
        (TypeError("tfl.pow"), False),
    ],
)
def test_errors_are_alike_when_they_name_the_same_operator(other, alike):
    whole = ValueError("/a/net.py:9:0: failed to legalize 'tfl.pow': %9 = tensor<1xf32>")
    results = (Result("m", "t", Status.ERROR, Stage.CONVERT, fault=fault_of(error)) for error in (whole, other))
    assert fails_alike(*results) is alike
