"""`explain MODEL FILE` finds the wrong layer by its values, and blames none in a sound file."""

import copy
import re
import shlex
from pathlib import Path

import layer_faults
import numpy as np
import onnx
import pytest
import torch
from conftest import write
from hypothesis import given
from hypothesis import strategies as st
from onnxruntime import quantization
from torch import nn

from converter_tests.verdict.layers.nearness import arrangements

pytest_plugins = ["running"]
pytestmark = pytest.mark.usefixtures("in_process")

BRANCHES = """
class Net(nn.Module):
    custom_input_shape = (1, 3, 16, 20)

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU())
        self.left = nn.Conv2d(16, 16, 3, 2, 1)
        self.right = nn.Conv2d(16, 16, 1, 2)
        self.act = nn.GELU()
        self.norm = nn.LayerNorm(16)
        self.head = nn.Linear(16, 12)
        for parameter in (self.stem[1].weight, self.stem[1].bias, self.norm.weight, self.right.bias):
            nn.init.uniform_(parameter, 0.5, 1.5)

    def forward(self, x):
        x = self.stem(x)
        x = self.act(self.left(x) + self.right(x))
        return self.head(self.norm(x.flatten(2).transpose(1, 2)))
"""


@pytest.fixture
def net():
    names = {}
    exec(write("net.py", BRANCHES).read_text(), names)
    Path("inputs").mkdir()
    for number in range(6):
        np.save(f"inputs/{number}.npy", torch.rand(1, 3, 16, 20).numpy())
    return names["Net"]().eval()


def export(model, quantized=False, **settings):
    """Write a file in which no name tells a layer."""
    torch.onnx.export(model.eval(), (torch.rand(1, 3, 16, 20),), "file.onnx", dynamo=False, input_names=["x"])
    graph = onnx.load("file.onnx")
    names = [name for node in graph.graph.node[:-1] for name in node.output]
    numbers = {name: f"t{number}" for number, name in enumerate(names)}
    for number, node in enumerate(graph.graph.node):
        node.name = f"n{number}"
        node.input[:] = [numbers.get(name, name) for name in node.input]
        node.output[:] = [numbers.get(name, name) for name in node.output]
    onnx.save(graph, "file.onnx")
    if quantized:

        class Reader(quantization.CalibrationDataReader):
            feeds = ({"x": np.load(file)} for file in sorted(Path("inputs").iterdir()))

            def get_next(self):
                return next(self.feeds, None)

        unsigned = quantization.QuantType.QUInt8
        settings |= {"activation_type": unsigned, "weight_type": unsigned}
        quantization.quantize_static("file.onnx", "file.onnx", Reader(), **settings)
    return "file.onnx"


def explain(cli, file, *flags):
    return cli("explain", "net.py:Net", file, "--input", "inputs", "--no-probes", *flags)


@pytest.mark.parametrize(
    ("fault", "site", "named", "cause", "quantized"),
    [
        ("gain", "right", "right", "weights have a gain of 1.5", False),
        ("missing bias", "stem.1", "stem.0", "off by a constant", False),
        ("missing bias", "right", "right", "its bias is missing", True),
        ("negated filter", "left", "left", "only channel 5 of its 16", True),
        ("other weights", "head", "head", "other weights", False),
        ("shifted padding", "left", "left", "shifted by one place along axis 2 and axis 3", False),
        ("other activation", "stem.2", "stem.2", "tanh in its place", True),
        ("missing activation", "act", "act", "leaves it out", False),
    ],
)
def test_a_planted_fault_is_named_with_its_cause(cli, net, fault, site, named, cause, quantized):
    run = explain(cli, export(layer_faults.planted(net, layer_faults.FAULTS[fault], site), quantized))
    culprit = run.result["culprit"]
    assert (run.status, culprit["module"], culprit["departure"]["is_exact"]) == (1, named, True)
    assert cause in culprit["cause"]
    assert culprit["source"].startswith("net.py:")
    assert sum(layer["departs"] for layer in run.result["layers"]) == 1


@pytest.mark.parametrize("quantized", [False, True])
def test_a_sound_file_has_no_culprit(cli, net, quantized):
    run = explain(cli, export(net, quantized), "--min-snr", "5")
    assert (run.status, run.result["culprit"], "no-departure" in run.codes) == (0, None, True)
    assert {"stem.0", "left", "right", "head"} <= {layer["name"] for layer in run.result["layers"]}


@pytest.mark.parametrize(("site", "weights"), [("stem.0", (3, 0, 0, 0)), ("left", (3, 0, 0, 0)), ("right", ...)])
def test_a_nan_in_the_weights_is_put_down_to_their_layer(cli, net, site, weights):
    net.get_submodule(site).weight.data[weights] = np.nan
    culprit = explain(cli, export(net)).result["culprit"]
    assert (culprit["module"], culprit["departure"]["is_exact"], "NaN" in culprit["cause"]) == (site, True, True)


OTHERS = """
class Seeded(nn.Module):
    custom_input_shape = (1, 3, 16, 20)

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Conv2d(3, 32, 3), nn.Conv2d(32, 8, 1)
        self.depthwise = nn.Conv2d(32, 32, 3, groups=32, bias=False)
        self.gru = nn.GRU(8, 6, batch_first=True)
        self.mask = -1e4
        for layer in (self.first, self.last):
            nn.init.kaiming_normal_(layer.weight)

class Ends(Seeded):
    def forward(self, x):
        return self.last(self.first(x).relu()).softmax(1)

class Separable(Seeded):
    def __init__(self):
        super().__init__()
        self.first.weight.data[0] /= 300
        self.first.bias.data[0] /= 300
        self.depthwise.weight.data[0] *= 300

    def forward(self, x):
        return self.last(self.depthwise(self.first(x)))

class Masked(Seeded):
    def forward(self, x):
        scores = self.first(x)
        scores = scores + (x[:, :1, 1:-1, 1:-1] > 0.7) * self.mask
        return self.last(scores.softmax(-1))

class Recurrent(Seeded):
    def forward(self, x):
        return self.gru(self.last(self.first(x)).mean(2).transpose(1, 2))[0].tanh()
"""


@pytest.fixture
def other(net):
    """Returns one of the other models, and makes it the one that is explained."""

    def choose(name):
        names = {}
        exec(write("net.py", OTHERS, f"class Net({name}): pass").read_text(), names)
        return names["Net"]().eval()

    return choose


def test_a_sound_file_of_integer_operators_has_no_culprit(cli, other):
    file = export(other("Ends"), quantized=True, quant_format=quantization.QuantFormat.QOperator)
    run = explain(cli, file, "--min-snr", "5", "--task", "values")
    assert (run.status, run.result["culprit"], "no-departure" in run.codes) == (0, None, True)


def test_a_missing_bias_that_is_small_beside_the_signal_is_large_beside_the_rounding(cli, other):
    model = other("Ends")
    model.first.bias.data.zero_()
    culprit = explain(cli, export(model, quantized=True), "--min-snr", "5").result["culprit"]
    assert (culprit["module"], culprit["cause"]) == ("first", "its bias is missing")


def test_one_scale_for_unequal_channels_is_the_precisions_fault(cli, other):
    run = explain(cli, export(other("Separable"), quantized=True), "--min-snr", "20")
    culprit = run.result["culprit"]
    assert (culprit["module"], culprit["blame"], "layer-departs" in run.codes) == ("depthwise", "precision", False)


@pytest.mark.parametrize("mask", [0.0, -1.0])
def test_a_mask_that_does_not_mask(cli, other, mask):
    model = other("Masked")
    model.mask = mask
    assert "self.mask" in explain(cli, export(model)).result["culprit"]["source"]


def test_another_mask_that_does_the_same_work_is_no_fault(cli, other):
    model = other("Masked")
    model.mask = -100.0
    model.last.bias.data += 1
    culprit = explain(cli, export(model)).result["culprit"]
    assert (culprit["module"], culprit["departure"]["others"]) == ("last", [])


def test_a_recurrent_layer_is_one_layer(cli, other):
    model = other("Recurrent")
    model.gru.bias_hh_l0.data.zero_()
    culprit = explain(cli, export(model)).result["culprit"]
    assert (culprit["module"], culprit["departure"]["is_exact"]) == ("gru", True)


def test_a_step_after_the_models_last(cli, net):
    culprit = explain(cli, export(nn.Sequential(net, nn.Sigmoid()))).result["culprit"]
    assert culprit["cause"] == "the file applies a sigmoid to it"


def test_scales_that_a_quantizer_moved_between_layers_are_no_fault(cli, net):
    equalised = copy.deepcopy(net)
    factors = torch.linspace(0.4, 2.5, 16)
    with torch.no_grad():
        equalised.stem[1].weight *= factors
        equalised.stem[1].bias *= factors
        equalised.left.weight /= factors.view(1, -1, 1, 1)
        equalised.right.weight /= factors.view(1, -1, 1, 1)
    run = explain(cli, export(equalised, quantized=True), "--min-snr", "5")
    assert (run.status, run.result["culprit"]) == (0, None)


def test_swapped_channels_in_a_tflite_file_and_the_command_that_verify_prints(cli, net):
    import litert_torch

    with torch.no_grad():
        for parameter in (net.left.weight, net.left.bias):
            parameter[[2, 7]] = parameter[[7, 2]]
    litert_torch.convert(net, (torch.rand(1, 3, 16, 20),)).export("a file.tflite")
    failure = cli("verify", "net.py:Net", "a file.tflite", "--input", "inputs", "--runtime-options", "runtime=litert")
    run = cli(*shlex.split(re.search(r"to find the layer: converter-tests (.*)", failure.text)[1]))
    culprit = run.result["culprit"]
    assert (culprit["module"], culprit["cause"]) == (
        "left",
        "its channels are swapped: 2 has PyTorch's 7, 7 has PyTorch's 2",
    )
    assert culprit["departure"]["file_ops"][0].startswith("CONV_2D")
    assert Path(failure.text.partition("that input: ")[2].split()[0]).is_file()
    assert 'class="departs"' in Path("out/report.html").read_text()


class Normalising(nn.Module):
    def forward(self, x):
        return 4 * x - 1.5


def test_preprocessing_inside_the_file(cli, net):
    culprit = explain(cli, export(nn.Sequential(Normalising(), net))).result["culprit"]
    assert (culprit["module"], culprit["cause"]) == ("x", "the file multiplies it by 4 and adds -1.5")


def test_preprocessing_that_was_folded_into_the_first_layer(cli, net):
    net.stem[0].weight.data = net.stem[0].weight.data.flip(1)
    culprit = explain(cli, export(net)).result["culprit"]
    assert (culprit["module"], "BGR" in culprit["cause"]) == ("stem.0", True)


def test_another_checkpoint_is_named_although_no_layer_agrees(cli, net):
    for layer in (net.stem[0], net.left, net.right, net.head):
        layer.reset_parameters()
    culprit = explain(cli, export(net)).result["culprit"]
    assert (culprit["module"], "other weights" in culprit["cause"]) == ("stem.0", True)


def test_two_faults_that_meet_in_a_sum_give_a_span_and_no_guess(cli, net):
    for site in ("left", "right"):
        net = layer_faults.planted(net, layer_faults.FAULTS["other weights"], site)
    departure = explain(cli, export(net)).result["culprit"]["departure"]
    assert (departure["is_exact"], departure["layers"][:2]) == (False, ["left (convolution)", "right (convolution)"])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["file.onnx"], "name one model and then the file"),
        (["net.py:Net", "--layout", "nhwc"], "name one model and then the file"),
        (["net.py:Net", "file.pte"], "takes .tflite and .onnx files"),
        (["net.py:Net", "absent.tflite"], "absent.tflite"),
    ],
)
def test_wrong_calls(cli, net, arguments, words):
    Path("file.pte").touch()
    run = cli("explain", *arguments)
    assert (run.status, words in run.text) == (2, True)


@given(st.lists(st.integers(1, 4), min_size=1, max_size=5), st.randoms(use_true_random=False), st.booleans())
def test_any_order_of_axes_is_among_the_arrangements(shape, draw, merges):
    wanted = np.arange(np.prod(shape)).reshape(shape)
    held = wanted.transpose(draw.sample(range(len(shape)), len(shape))).copy()
    held = held.reshape(-1, held.shape[-1]) if merges else held
    fitting = [one for one in arrangements(held.shape, wanted.shape) if (one.apply(held, wanted.shape) == wanted).all()]
    assert fitting
    assert (fitting[0].pick(held, np.arange(wanted.size)) == wanted.ravel()).all()
