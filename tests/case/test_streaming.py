"""Inputs past the first few are not held in memory, and are checked all the same."""

from pathlib import Path

import numpy as np
import pytest
from conftest import QUICK, codes, write
from running import run, verify

from converter_tests.case import screening
from converter_tests.inputs import samples
from converter_tests.inputs.input_files import HELD

pytest_plugins = ["running"]
pytestmark = pytest.mark.usefixtures("in_process")

MODELS = """
class Base(nn.Module):
    custom_input_shape = (1, 6)

    def forward(self, x):
        return x.tanh() + x.flip(1)


class Clipped(Base):
    def forward(self, x):
        return super().forward(x.clamp(max=5))


class Frozen(nn.Module):
    custom_input_shape = (1, 6)

    def __init__(self):
        super().__init__()
        self.before = nn.Tanhshrink()
        self.gate = Gate()

    def forward(self, x):
        return self.gate(self.before(x))


class Gate(nn.Module):
    def forward(self, x):
        return -x if x.max() > 5 else x * 2


class Rare(Base):
    def forward(self, x):
        return super().forward(x), (x - 5).relu()


class Sum(Base):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(1, 6))

    def forward(self, x):
        self.total += x
        return self.total * 1


class Counted(Base):
    def forward(self, x):
        with open("calls", "a") as calls:
            calls.write(".")
        return super().forward(x)
"""
LOUD = HELD + 5  # the one input with a value over 5


@pytest.fixture(autouse=True)
def data(workplace):
    write("m.py", MODELS)
    Path("in").mkdir()
    rng = np.random.default_rng(0)
    for number in range(HELD + 20):
        np.save(f"in/{number}.npy", rng.uniform(-1, 1, (1, 6)) + 9 * (number == LOUD))


def test_a_fault_on_one_late_input_is_found(converted):
    file = converted("m.py:Clipped", QUICK)
    assert verify("m.py:Clipped", file, input="in", probes=False)["status"] == "pass"
    wrong = verify("m.py:Base", file, input="in", probes=False)
    assert (wrong["status"], wrong["failing_input"]["id"]) == ("mismatch", f"given-{LOUD}")
    assert np.load(wrong["failing_input"]["file"])["x"].min() > 5


def test_only_a_file_that_fails_on_ordinary_inputs_is_spared_the_probes(converted, monkeypatch, before_checks):
    other = converted("m.py:Frozen", QUICK).rename("other.onnx")
    clipped = converted("m.py:Clipped", QUICK)
    probed = []
    before_checks(lambda evidence: probed.append(any(sample.is_probe for sample in evidence.subject.samples)))
    assert verify("m.py:Base", other)["status"] == "mismatch"
    assert probed == [False]

    monkeypatch.setattr(screening, "_FAR_OFF", 1000)  # so a file looks far off, and is then excused
    result = verify("m.py:Base", clipped)
    assert (result["status"], result["failing_input"]["probe"], probed[1:]) == ("mismatch", True, [False, True])


def test_large_inputs_are_streamed_from_an_earlier_one(converted, monkeypatch, before_checks):
    monkeypatch.setattr(samples, "_HELD_BYTES", 1)
    held = []
    before_checks(lambda evidence: held.append(len(evidence.subject.samples)))
    assert verify("m.py:Base", converted("m.py:Clipped", QUICK), input="in", probes=False)["status"] == "mismatch"
    assert held[-1] == 5


def test_explain_replays_a_late_input(cli):
    result = cli("explain", "m.py:Frozen", "--target", QUICK, "--input=in", "--no-probes", "--repeats=1").result
    assert result["culprit"]["module"] == "gate"


def test_an_output_that_only_a_late_input_moves_is_not_blind():
    result = run("m.py:Rare", input="in", probes=False)
    assert (result["status"], "blind-outputs" in codes(result)) == ("pass", False)


def test_a_model_with_state_gets_every_input_as_one_sequence(before_checks):
    given = []
    before_checks(lambda evidence: given.extend(one for one in evidence.subject.samples if one.kind == "given"))
    run("m.py:Sum", input="in", probes=False)
    assert len(given) == HELD + 20


@pytest.mark.parametrize("flag", ["input", "calibration"])
def test_a_late_file_that_is_broken_is_refused_before_the_conversion(flag):
    Path("in/99.npy").write_bytes(b"\x93NUMPY")
    result = run("m.py:Base", f"{QUICK},precision=int8", **{"calibration": "in/0.npy", flag: "in"})
    assert (result["stage"], result["wrong_call"], "99.npy" in result["message"]) == ("build", True, True)


def test_bad_labels_are_refused_before_every_input_has_run():
    Path("labels.csv").write_text("image,label\n0.npy,1\n")
    assert run("m.py:Counted", input="in", labels="labels.csv")["wrong_call"]
    assert Path("calls").stat().st_size < HELD + 10
