"""`explain` on trained models that reduced precision harms."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest
from conftest import QUICK, write

pytest_plugins = ["running"]
pytestmark = pytest.mark.usefixtures("in_process")

TAIL = """
class Tail(nn.Module):
    '''Its forward adds large offsets and takes them away again, which no int8 grid survives.'''

    custom_input_shape = (1, 8)

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(8, 64), nn.Linear(64, 4))
        for layer in self.body:
            nn.init.orthogonal_(layer.weight)

    def forward(self, x):
        y = self.body(x)
        far = y * y * 1000
        return {"logits": ((y + far) - far) * 10}


class Plain(Tail):
    def forward(self, x):
        return {"logits": 10 * self.body(x)}


class Divides(Tail):
    def forward(self, x):
        y = self.body(x)
        return {"logits": 10 * y / (y.abs().sum(1, keepdim=True) + 0.1)}


class Loud(Tail):
    def forward(self, x):
        return {"logits": (self.body(x) * 600).square().sqrt() / 60}
"""


@pytest.fixture(autouse=True)
def data(workplace):
    write("m.py", TAIL)
    rng = np.random.default_rng(0)
    for folder, count, size in (("inputs", 64, 1), ("good", 64, 1), ("faint", 8, 0.02), ("loud", 8, 1e4)):
        Path(folder).mkdir()
        for number in range(count):
            np.save(f"{folder}/{number}.npy", size * rng.uniform(-1, 1, (1, 8)))


def explain(cli, model, target, *flags):
    return cli("explain", f"m.py:{model}", "--target", target, "--input", "inputs", "--no-probes", *flags)


def assert_the_command_makes_the_file_again(cli, culprit):
    fixed = Path(culprit["fixed_file"]).read_bytes()
    again = cli(*shlex.split(culprit["repair"]["command"])[1:])
    assert (again.status, Path(again.result["artifact"]).read_bytes()) == (0, fixed)
    return again


@pytest.mark.parametrize("target", ["litert:precision=int8", f"{QUICK},precision=int8"])
def test_the_tail_is_named_and_kept_in_float(cli, target):
    culprit = explain(cli, "Tail", target, "--calibration", "good").result["culprit"]
    repair = culprit["repair"]
    assert (culprit["module"], culprit["blame"], repair["options"]["keep_float"]) == (
        "forward",
        "precision",
        ["forward"],
    )
    assert culprit["source"].endswith("def forward(self, x):")
    assert [(one["name"], one["reduced"]) for one in repair["files"]] == [("float", 0), ("failing", 1), ("fixed", 1)]
    assert (repair["searched"], repair["files"][-1]["task"]["inputs"]) == (32, 32)
    assert json.loads(Path(repair["recipe"]).read_text())
    assert "what each layer costs" in Path("out/report.html").read_text()
    codes = assert_the_command_makes_the_file_again(cli, culprit).codes
    # Of an ONNX file, only the operators with weights are listed, and this tail has none.
    assert ("not-integer-only" in codes, "left-in-float" in codes) == (True, target.startswith("litert"))


def test_calibration_data_that_is_unlike_the_inputs_is_replaced(cli):
    culprit = explain(cli, "Plain", f"{QUICK},precision=int8", "--calibration", "faint").result["culprit"]
    assert (culprit["repair"]["options"]["keep_float"], bool(culprit["repair"]["calibration"])) == ([], True)
    assert_the_command_makes_the_file_again(cli, culprit)


def test_a_repair_is_not_confirmed_on_a_few_inputs(cli):
    for number in range(30, 64):
        Path(f"inputs/{number}.npy").unlink()
    culprit = explain(cli, "Plain", f"{QUICK},precision=int8", "--calibration", "faint").result["culprit"]
    assert (culprit["fixed_file"], culprit["repair"]["is_in_doubt"]) == (None, True)


def test_a_file_whose_divisor_rounds_to_zero_is_repaired_too(cli):
    result = explain(cli, "Divides", "litert:precision=int8", "--calibration", "loud").result
    assert (result["status"], result["culprit"]["repair"]["passes"]) == ("error", True)


def test_what_overflows_stays_in_float32(cli):
    culprit = explain(cli, "Loud", f"{QUICK},precision=fp16").result["culprit"]
    assert culprit["repair"]["options"]["keep_float"] == ["forward"]
    assert_the_command_makes_the_file_again(cli, culprit)


def test_without_a_remedy_it_gives_its_best_and_no_fixed_file(cli):
    run = explain(cli, "Plain", f"{QUICK},precision=int8", "--calibration", "good", "--min-snr", "90")
    culprit = run.result["culprit"]
    assert (culprit["fixed_file"], culprit["fix"], "no fix is known" in run.text) == (None, "", True)
    assert Path(culprit["repair"]["file"]).is_file()


@pytest.mark.parametrize(
    ("names", "words"), [("bdy.0", "Did you mean body.0"), ("body,forward", "nothing is left"), ("1.10", "in quotes")]
)
def test_a_wrong_keep_float_is_refused(cli, names, words):
    run = cli("run", "m.py:Tail", "--target", f"{QUICK},precision=fp16,keep_float=[{names}]", "--input", "inputs")
    assert (run.status, words in run.text) == (2, True)
