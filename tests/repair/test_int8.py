"""`convert` and `explain` on trained models that reduced precision harms, with real converters."""

import shlex
from pathlib import Path

import numpy as np
import onnxruntime.transformers.onnx_model  # noqa: F401 (it needs a search path that `in_process` would take back)
import pytest
from conftest import QUICK, codes, finding, write

from converter_tests.core.result import FileFigures, RemedyKind, Repair, Result, Status
from converter_tests.repair.int8 import ladder
from converter_tests.reports.messages import details

pytest_plugins = ["running"]
pytestmark = pytest.mark.usefixtures("in_process")

LITERT = "litert:precision=int8"
ONNX = f"{QUICK},precision=int8"

MODELS = """
class Plain(nn.Module):
    custom_input_shape = (1, 8)

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(8, 64), nn.Linear(64, 4))
        for layer in self.body:
            nn.init.orthogonal_(layer.weight)

    def forward(self, x):
        return 10 * self.body(x)


class Uneven(Plain):
    '''One channel takes the whole range of the tensor between its layers.'''

    def __init__(self):
        super().__init__()
        first, second = self.body
        first.weight.data[0] *= 3000
        second.weight.data[:, 0] /= 3000
        self.body.insert(1, nn.ReLU())


class Pooled(Uneven):
    '''Its TFLite file pads with infinities, which are no mask.'''

    def forward(self, x):
        return F.max_pool2d(super().forward(x).reshape(1, 2, 1, 2), (1, 3), (1, 2), (0, 1)).flatten(1)


class Rewritten(Uneven):
    '''ONNX's exporters drop the divisor, so its float file is wrong until it is rewritten.'''

    def forward(self, x):
        return F.avg_pool2d(super().forward(x).reshape(-1, 1, 2, 2), (1, 2), divisor_override=1).flatten(1)


class Tail(Plain):
    '''Its forward adds large offsets and takes them away again, which no int8 grid survives.'''

    def forward(self, x):
        y = self.body(x)
        far = y * y * 1000
        return ((y + far) - far) * 10


class Masked(Plain):
    def forward(self, x, mask):
        return 10 * self.body(x).masked_fill(mask == 0, -1e9).softmax(1)


class Offset(Plain):
    '''Half of its hidden channels are constants, of which the next layer takes large differences.'''

    def __init__(self):
        super().__init__()
        first, second = self.body
        first.weight.data[32:] = 0
        first.bias.data[32:].uniform_(-1, 1)
        second.weight.data[:, 32:] *= 20
        self.body.insert(1, nn.Tanh())
        second.bias.data -= self.body(torch.zeros(1, 8))[0].detach()


class LayerScale(Uneven):
    '''The converter folds the factors into its last layer, whose bias then has four axes.'''

    def forward(self, x):
        return (self.body(x.reshape(1, 1, 1, 8).expand(1, 2, 3, 8)).permute(0, 3, 1, 2) * self.factors).flatten(1)

    factors = torch.arange(1.0, 5).reshape(1, 4, 1, 1)


class Loud(Plain):
    def forward(self, x):
        return (self.body(x) * 600).square().sqrt() / 60


class DeadChannel(Plain):
    '''Weight decay has left one channel with a bias and no weights.'''

    def __init__(self):
        super().__init__()
        self.body[0].weight.data[2] *= 1e-12
        self.body[0].bias.data[2] = 2.0
        self.body.insert(1, nn.ReLU())
"""


@pytest.fixture(autouse=True)
def data(workplace):
    write("m.py", MODELS)
    rng = np.random.default_rng(0)
    for folder, count, size in (("inputs", 64, 1), ("good", 48, 1), ("faint", 8, 0.02)):
        Path(folder).mkdir()
        for number in range(count):
            np.save(f"{folder}/{number}.npy", size * rng.uniform(-1, 1, (1, 8)))


def convert(cli, model, target, *flags, data=("--input=inputs", "--calibration=good")):
    file = Path("m.tflite" if target.startswith("litert") else "m.onnx")
    run = cli("convert", f"m.py:{model}", str(file), "--target", target, "--no-probes", "--min-snr=25", *data, *flags)
    assert file.exists() == (run.status == 0) == any(Path("out").rglob("fixed"))
    return run


def remedies(result):
    return [remedy["kind"] for remedy in result["repair"]["remedies"]]


@pytest.mark.parametrize("target", [LITERT, ONNX])
def test_uneven_channels_are_equalised_with_the_whole_file_in_integers(cli, target):
    result = convert(cli, "Pooled", target).result
    repair = result["repair"]
    assert (result["status"], remedies(result)[:2]) == ("pass", [RemedyKind.RANGES, RemedyKind.EQUALISATION])
    assert repair["remedies"][1]["snr_db"] > repair["remedies"][1]["snr_before_db"] + 20
    assert [(one["name"], one["reduced"]) for one in repair["files"]] == [("float", 0), ("failing", 1), ("fixed", 1)]
    assert (repair["searched"], result["quantization"]["float_ops"], repair["notes"]) == (48, [], [])


@pytest.mark.parametrize(("target", "remedy"), [(LITERT, RemedyKind.INT16), (ONNX, RemedyKind.FLOAT)])
def test_what_8_bits_cannot_hold_gets_16_where_the_runtime_has_them(cli, target, remedy):
    result = convert(cli, "Tail", target, "--min-snr=15").result
    assert (result["status"], remedies(result)[-1]) == ("pass", remedy)
    assert remedy is RemedyKind.FLOAT or not result["quantization"]["float_ops"]
    assert [port["dtype"] for port in result["file_inputs"] + result["file_outputs"]] == ["float32"] * 2
    assert "far" in result["repair"]["layers"][0]["source"]


def test_a_plain_file_that_does_not_load_is_blamed_on_the_quantizer_and_repaired(cli):
    plain = cli("run", "m.py:LayerScale", "--target", LITERT, "--no-probes", "--input=inputs", "--calibration=good")
    assert (plain.result["stage"], "float-file-right" in plain.codes) == ("check", True)
    result = convert(cli, "LayerScale", LITERT).result
    assert (result["status"], result["rewrites"]) == ("pass", [])


def test_the_remedies_start_from_the_rewritten_model(cli):
    result = convert(cli, "Rewritten", f"{ONNX},dynamic=[0]").result
    assert (result["status"], RemedyKind.EQUALISATION in remedies(result)) == ("pass", True)
    assert [rewrite["operator"] for rewrite in result["rewrites"]] == ["avg_pool2d"]


@pytest.mark.parametrize("target", [LITERT, ONNX])
def test_an_error_that_is_the_same_on_every_input_is_taken_back_in_a_bias(cli, target):
    result = convert(cli, "Offset", target, "--min-snr=20").result
    assert (result["status"], remedies(result)[-1]) == ("pass", RemedyKind.CORRECTION)
    _, plain, fixed = result["repair"]["files"]
    assert fixed["size"] < 1.2 * plain["size"]  # the weights that were replaced are gone


def test_what_touches_a_mask_stays_in_float(cli):
    for file in (*Path("inputs").iterdir(), *Path("good").iterdir()):
        mask = 1 - np.eye(4, dtype=np.int64)[[int(file.stem) % 4]]
        np.savez(file.with_suffix(".npz"), x=np.load(file).astype(np.float32), mask=mask)
        file.unlink()
    result = convert(cli, "Masked", LITERT, "--task=values").result
    assert (result["status"], result["repair"]["files"][-1]["reduced"]) == ("pass", 1)
    assert "left-in-float" in codes(result)


def test_a_model_that_the_search_cannot_take_is_told_why(cli):
    assert "no-search" in convert(cli, "Loud", f"{QUICK},precision=fp16", data=()).codes


def test_a_form_that_is_not_equal_is_left_out(cli, monkeypatch):
    def wrong(network, *_):
        network = network.copy()
        layer = next(network.layers())
        layer.set(layer.weight, layer.bias + 0.01)
        return network

    monkeypatch.setattr(ladder, "equalised", wrong)
    result = convert(cli, "Uneven", ONNX).result
    assert (RemedyKind.EQUALISATION in remedies(result), len(result["repair"]["notes"])) == (False, 1)


@pytest.mark.parametrize("flag", ["--input", "--calibration"])
def test_one_set_of_inputs_is_divided(cli, flag):
    result = convert(cli, "Uneven", ONNX, data=(flag, "inputs")).result
    assert (result["status"], result["repair"]["searched"], result["tasks"][0]["inputs"]) == ("pass", 32, 32)


def test_calibration_data_that_is_unlike_the_inputs_is_replaced(cli):
    result = convert(cli, "Plain", ONNX, data=("--input=inputs", "--calibration=faint")).result
    assert (result["status"], remedies(result)[0], result["tasks"][0]["inputs"]) == ("pass", RemedyKind.INPUTS, 32)


def test_the_users_own_layers_stay_in_float(cli):
    result = convert(cli, "Uneven", f"{ONNX},keep_float=[body.2]").result
    assert (result["status"], result["quantization"]["float_ops"]) == ("pass", ["Gemm x1"])
    assert "not-integer-only" in codes(result)


@pytest.mark.parametrize(("flag", "is_complete"), [("--min-snr=90", True), ("--budget=0", False)])
def test_a_search_without_a_fix_says_whether_the_time_ran_out(cli, flag, is_complete):
    run = convert(cli, "Uneven", ONNX, flag)
    assert (run.status, run.result["repair"]["is_complete"]) == (1, is_complete)
    assert ("no fix is known" in run.text, "--budget" in run.text) == (is_complete, not is_complete)


def test_a_file_that_is_slower_than_float_says_so_first():
    def lines(milliseconds):
        files = (FileFigures("float", 4, 2.0, 0, None), FileFigures("fixed", 1, milliseconds, 1, None))
        return details(Result("a", "b", Status.PASS, repair=Repair({}, True, "", "f", "", "", 9, files, (), True)))

    assert (lines(3.0)[0].startswith("slower than float"), lines(1.0)[0].startswith("slower")) == (True, False)


def test_a_bias_that_overflows_is_the_quantizers_fault(cli):
    flags = ("--target", LITERT, "--input=inputs", "--calibration=good", "--no-probes", "--min-snr=20")
    result = cli("explain", "m.py:DeadChannel", *flags).result
    overflow, culprit = finding(result, "bias-overflow"), result["culprit"]
    assert (overflow["subject"], overflow["channels"]) == ("body.1", [2])
    assert (culprit["blame"], culprit["repair"]["remedies"][0]["snr_db"] > 30) == ("converter", True)
    assert Path(culprit["fixed_file"]).is_file()


def test_what_overflows_float16_stays_in_float32_and_the_command_makes_the_file_again(cli):
    flags = ("--target", f"{QUICK},precision=fp16", "--input=inputs", "--no-probes")
    culprit = cli("explain", "m.py:Loud", *flags).result["culprit"]
    assert (culprit["module"], culprit["blame"], remedies(culprit)) == ("forward", "precision", [RemedyKind.FLOAT])
    assert "what each layer costs" in Path("out/report.html").read_text()
    fixed = Path(culprit["fixed_file"]).read_bytes()
    again = cli(*shlex.split(culprit["repair"]["command"])[1:])
    assert (again.status, "inputs-halved" in codes(again.result), Path("model.onnx").read_bytes()) == (0, True, fixed)


@pytest.mark.parametrize(
    ("names", "words"), [("bdy.0", "Did you mean body.0"), ("body,forward", "nothing is left"), ("1.10", "in quotes")]
)
def test_a_wrong_keep_float_is_refused(cli, names, words):
    run = cli("run", "m.py:Tail", "--target", f"{QUICK},precision=fp16,keep_float=[{names}]", "--input", "inputs")
    assert (run.status, words in run.text) == (2, True)
