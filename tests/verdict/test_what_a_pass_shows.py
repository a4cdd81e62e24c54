"""A case says what it could not see. What needs a GPU or a broken converter is faked in its evidence."""

from dataclasses import replace

import pytest
import torch
from conftest import QUICK, codes, finding
from torch import nn

from converter_tests import check
from converter_tests.core.artifact import GpuUse
from converter_tests.core.errors import CaseError
from converter_tests.core.result import Result, Stage, Status
from converter_tests.inputs import probes
from converter_tests.targets.toolchain import Toolchain

pytest_plugins = ["running"]
pytestmark = pytest.mark.usefixtures("in_process")

X = torch.linspace(-1, 1, 16).view(2, 8)


class Net(nn.Module):
    def __init__(self, call):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b, self.c, self.zeroed = (nn.Linear(8, 8) for _ in range(4))
        self.zeroed.weight.data.zero_()
        self.call = call

    def forward(self, x):
        return self.call(self, x)


def checked(call=lambda net, x: net.a(x), inputs=X, probes=False, **settings):
    return check(Net(call), inputs, target=QUICK, probes=probes, **settings)


def test_outputs_that_ignore_the_input_are_blind_in_the_copy_too():
    result = checked(lambda net, x: 0 * net.a(x))
    assert (result.status, {"all-outputs-blind", "copy-blind"} <= set(codes(result))) == ("blind", True)


def test_a_pass_names_its_blind_outputs_and_those_that_are_no_tensors():
    result = checked(lambda net, x: {"live": net.a(x), "dead": 0 * x, "name": "net"})
    assert (result.status, finding(result, "blind-outputs")["outputs"]) == ("pass", ["dead"])
    assert finding(result, "outputs-not-tensors")["names"] == ["name"]


def test_a_pass_names_a_layer_in_which_no_fault_would_show():
    result = checked(lambda net, x: net.b(net.a(x)) + 1e-9 * net.c(x), weights="untouched")
    assert (result.status, finding(result, "hidden-layers")["layers"]) == ("pass", ["c"])


def test_an_output_that_its_own_weights_make_blind_is_seen_in_the_copy():
    result = checked(lambda net, x: {"live": net.a(x), "flat": net.zeroed(x)})
    assert (result.status, finding(result, "only-in-copy")["outputs"]) == ("pass", ["flat"])


@pytest.mark.parametrize(
    ("stage", "status", "wanted"),
    [(Stage.BUILD, "pass", {"copy-unbuilt"}), (Stage.LOAD, "error", {"copy-fails", "copy-error", "copy-file"})],
)
def test_a_copy_that_raises_fails_the_case_once_it_is_built(before_checks, stage, status, wanted):
    @before_checks
    def break_the_copy(evidence):
        evidence.test_copy = lambda: Result("m", "t", Status.ERROR, stage, message="it broke", artifact="copy.onnx")

    result = checked()
    assert (result.status, {code for code in codes(result) if code.startswith("copy-")}) == (status, wanted)


def test_a_file_that_fails_its_formats_check_is_still_run(monkeypatch):
    def refuse(tools, artifact):
        raise CaseError("it is malformed")

    monkeypatch.setattr(Toolchain, "check", refuse)
    result = checked()
    assert (result.status, result.stage, "still-run" in codes(result)) == ("error", "check", True)


@pytest.mark.parametrize(("on_gpu", "status", "code"), [(0, "blind", "not-on-gpu"), (2, "pass", "partly-on-cpu")])
def test_what_fell_back_to_the_cpu_shows_nothing_about_the_gpu(before_checks, on_gpu, status, code):
    @before_checks
    def run_on_a_gpu(evidence):
        evidence.runner = replace(evidence.runner, gpu=GpuUse("fake", True, 3, on_gpu, 1, 1))

    result = checked(weights="untouched")
    assert (result.status, code in codes(result)) == (status, True)


def test_probes_past_the_limit_are_counted(monkeypatch):
    monkeypatch.setattr(probes, "MAX_PROBES", 1)
    result = checked(lambda net, x: net.a(x).clamp(-3, 3).abs().sqrt(), probes=True, weights="untouched")
    assert (len(result.probes), finding(result, "probes-past-limit")["count"] > 0) == (1, True)


def only_for_known_inputs(net, x):
    if not torch.equal(x.abs(), X.abs()):
        raise ValueError("an unknown input")
    return net.a(x)


def test_a_model_that_takes_no_probe_says_so():
    result = checked(only_for_known_inputs, [(X,), (-X,)], probes=True, weights="untouched")
    assert (result.probes, "no-valid-probe" in codes(result)) == ((), True)


def test_a_probe_that_the_files_input_cannot_hold_is_named(before_checks):
    @before_checks
    def skip_the_last_probe(evidence):
        evidence.file.outputs[-1] = None

    result = checked(probes=True, weights="untouched")
    (skipped,) = finding(result, "probes-not-held")["inputs"]
    assert (result.status, skipped in result.probes) == ("pass", False)
