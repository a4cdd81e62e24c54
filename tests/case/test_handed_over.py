"""Files that somebody else converted, through the Python API."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import QUICK, codes, finding
from torch import nn

from converter_tests import Status, assert_converts, check, verify

pytest_plugins = ["running"]
pytestmark = pytest.mark.usefixtures("in_process")


class Around(nn.Module):
    def __init__(self, inner, call):
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, *inputs):
        return self.call(self.inner, *inputs)


def exported(inner, call, *inputs, **names):
    torch.onnx.export(Around(inner, call).eval(), inputs, "file.onnx", dynamo=False, **names)
    return "file.onnx"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("call", "hints"),
    [
        (lambda net, x: net(x.flip(1) / 255), {"hint-input": "multiplied by 255, and as BGR in place of RGB"}),
        (lambda net, x: net(x).softmax(1), {"hint-output-squashed": "a softmax along axis 1"}),
        (lambda net, x: net(x.roll(1, 2)), {}),
    ],
)
def test_a_mismatch_gets_a_hint_only_where_one_is_true(call, hints):
    net, x = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(48, 9)), torch.randn(1, 3, 5, 6)
    result = verify(net, exported(net, call, x), x)
    assert result.status is Status.MISMATCH
    assert [one.code for one in result.findings if one.is_hint] == list(hints)
    assert all(change in finding(result, code).values() for code, change in hints.items())
    assert len(result.hints) == len(hints)


def test_a_slow_files_verdict_does_not_wait_for_every_change_of_its_input(monkeypatch):
    monkeypatch.setattr("converter_tests.verdict.hints._SECONDS", -1)
    net, x = nn.Conv2d(3, 4, 3), torch.randn(1, 3, 5, 6)
    result = verify(net, exported(net, lambda net, x: net(x / 255), x), x)
    untried = finding(result, "inputs-untried")
    assert (result.status, result.hints, untried["count"]) == (Status.MISMATCH, (), untried["total"])


def test_swapped_inputs_are_named():
    model, inputs = Around(nn.Identity(), lambda _, a, b: a - 2 * b), (torch.randn(2, 9), torch.randn(2, 9))
    file = exported(model, lambda net, a, b: net(b, a), *inputs, input_names=["input_0", "input_1"])
    hint = finding(verify(model, file, inputs, probes=False), "hint-inputs-swapped")
    assert (hint["subject"], hint["other"]) == ("input_0", "input_1")


def test_a_published_model_can_be_named_without_the_input_that_its_file_lacks(before_checks):
    @before_checks
    def publish(evidence):
        model = evidence.case.model
        evidence.case = replace(evidence.case, model=replace(model, source=replace(model.source, hub=True)))

    model, inputs = Around(nn.Identity(), lambda _, a, b: a + b), (torch.randn(2, 9), torch.randn(9))
    file = exported(nn.Identity(), lambda _, a: a + 1, inputs[0], input_names=["input_0"])
    assert finding(verify(model, file, inputs, probes=False), "hint-without-input")["inputs"] == "input_1"


def test_a_float_file_with_rounded_weights_is_said_to_be_held_to_the_strict_rule():
    net, x = nn.Linear(32, 32), torch.randn(2, 32)
    file = exported(net, lambda net, x: x @ (net.weight.detach().T * 300).round() / 300 + net.bias, x)
    result = verify(net, file, x, probes=False, min_snr=20)
    assert (result.status, {"not-quantized", "budget-idle"} <= set(codes(result))) == (Status.MISMATCH, True)


def test_a_wrong_epsilon_is_not_put_down_to_the_range_of_the_input():
    """Louder input makes any epsilon negligible, so the file would indeed match then."""
    conv, x = nn.Conv2d(3, 4, 3, bias=False), torch.randn(1, 3, 16, 16)
    model = Around(conv, lambda net, x: nn.functional.instance_norm(net(x), eps=1e-5))
    file = exported(conv, lambda net, x: nn.functional.instance_norm(net(x), eps=1e-3), x)
    result = verify(model, file, x)
    assert (result.status, result.hints) == (Status.MISMATCH, ())


def test_a_file_that_takes_pixels_says_how_to_verify_it():
    net, pixels = nn.Conv2d(3, 4, 3), torch.randint(256, (1, 3, 5, 6), dtype=torch.uint8)
    wrapped = Around(net, lambda net, x: net(x / 255))
    file = exported(net, wrapped.call, pixels)
    assert "wrap the model in a module that takes uint8" in verify(net, file, (pixels / 255,)).message
    assert verify(wrapped, file, (pixels,)).status is Status.PASS


def test_swapped_outputs_are_a_mismatch_with_the_flag_that_settles_it():
    model, x = Around(nn.Linear(4, 9), lambda net, x: (net(x), net(x).sin())), torch.randn(2, 4)
    file = exported(model, lambda net, x: net(x)[::-1], x, output_names=["a", "b"])
    assert finding(verify(model, file, x), "hint-output-order")["flag"].endswith("--output-order b,a")
    assert not verify(model, file, x, output_order=["b", "a"]).failed


def test_a_file_with_some_of_the_outputs():
    model, x = Around(nn.Linear(4, 9), lambda net, x: {"all": net(x), "mean": net(x).mean(1)}), torch.randn(2, 4)
    result = verify(model, exported(model, lambda net, x: net(x)["all"], x, output_names=["all"]), x)
    assert (result.failed, finding(result, "outputs-absent")["names"]) == (False, ["mean"])
    unnamed = exported(model, lambda net, x: net(x)["all"], x)
    assert "hint-some-outputs" in codes(verify(model, unnamed, x))
    chosen = verify(model, unnamed, x, outputs="all")
    assert (chosen.failed, finding(chosen, "outputs-left-out")["names"]) == (False, ["mean"])


@pytest.mark.parametrize(("net", "shape"), [(nn.Conv1d(3, 4, 2), (1, 3, 9)), (nn.Conv3d(3, 2, 2), (1, 3, 4, 5, 6))])
def test_channels_last_with_three_and_five_axes(net, shape):
    x = torch.randn(shape)
    file = exported(net, lambda net, x: net(x.movedim(len(shape) - 1, 1)).movedim(1, len(shape) - 1), x.movedim(1, -1))
    result = verify(net, file, x)
    assert (result.failed, "channels-last" in codes(result)) == (False, True)


def test_a_small_error_that_builds_up_shows_only_on_the_files_own_state():
    model = Around(nn.Identity(), lambda _, x, total: total + x.abs())
    inputs = torch.rand(1, 16) + 1, torch.zeros(1, 16)
    file = exported(model, lambda net, x, total: net(x, total * 1.00008), *inputs)
    assert not verify(model, file, inputs, probes=False).failed
    result = verify(model, file, inputs, probes=False, feedback={"output": "input_1"})
    assert (result.status, "drifts" in codes(result)) == (Status.MISMATCH, True)
    assert result.drift[-1] > 3 * result.drift[1]


def test_settings_as_keywords(capsys):
    net, x = nn.Linear(4, 3), torch.randn(2, 4)
    result = assert_converts(net, x, target=QUICK, keep=True, probes=False)
    assert (result.probes, result.artifact.endswith("model.onnx")) == ((), True)
    assert "file: out/check/linear-" in capsys.readouterr().err
    np.save("x.npy", np.ones((5, 4), np.float32))
    assert check(net, target=QUICK, input="x.npy").outputs[0].shape == (5, 3)
    with pytest.raises(TypeError, match="Did you mean probes"):
        check(net, x, probe=False)
    with pytest.warns(UserWarning, match="calibration"):
        check(net, x, target=QUICK, calibration="x.npy")
