"""Which weights are conditioned, and what a result says that it can see."""

import functools
import sys
import unittest
from pathlib import Path

import numpy as np
import onnx
import pytest
import running
import torch
from conftest import NET, QUICK, codes, finding, write
from torch import nn

from converter_tests import check
from converter_tests.compare.strict import agree
from converter_tests.compare.tolerance import Rule
from converter_tests.core.sample import Sample, SampleKind
from converter_tests.model.flat import Flat
from converter_tests.model.visibility import measure
from converter_tests.model.weights import condition

pytest_plugins = ["running"]
pytestmark = pytest.mark.usefixtures("in_process")

# Both exporters drop the pool's divisor, which shows only once `out` is more than zeros.
ADAPTER = """
class Adapter(nn.Module):
    custom_input_shape = (1, 4, 8, 8)

    def __init__(self, divisor=None, depth=3):
        super().__init__()
        torch.manual_seed(1)
        self.stem = nn.Sequential(*(nn.Conv2d(4, 4, 1) for _ in range(depth)))
        self.pool, self.out = nn.AvgPool2d(3, 1, 1, divisor_override=divisor), nn.Conv2d(4, 4, 1, bias=False)
        nn.init.zeros_(self.out.weight)

    def forward(self, x):
        x = self.stem(x)
        return x + self.out(self.pool(x))
"""


def model_from(source, name, *arguments):
    namespace = {"torch": torch, "nn": nn}
    exec(source, namespace)
    return namespace[name](*arguments)


def weights_in(result):
    return {
        tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(result["artifact"]).graph.initializer
    }


def test_an_untrained_model_is_conditioned_unless_told_otherwise():
    write("a.py", NET, "def dead():\n    net = Net()\n    nn.init.zeros_(net.head.weight)\n    return net")
    result = running.run("a.py:dead")
    assert (result["status"], result["weights"], "conditioned" in codes(result)) == ("pass", "conditioned", True)
    assert result["visibility"] == {"layers": 4, "visible": 4, "hidden": [], "unmeasured": [], "unused": []}
    result = running.run("a.py:dead", weights="untouched")
    assert (result["status"], result["visibility"]["hidden"]) == ("blind", ["body.0", "body.1", "body.2"])


def test_fixed_weights_that_hide_a_layer_get_a_conditioned_copy_and_stay_in_the_kept_file(cli):
    write("a.py", ADAPTER)
    result = cli("run", "a.py:Adapter", "--target", QUICK, "--keep").result
    assert (result["status"], result["weights"], result["conditioned_copy"]) == ("pass", "untouched", "pass")
    assert (result["visibility"]["hidden"], result["unchecked"]) == ([], [])
    assert not weights_in(result)["model.out.weight"].any()
    assert {path.read_bytes() for path in Path("out").rglob("*.onnx")} == {Path(result["artifact"]).read_bytes()}
    result = running.run("a.py:Adapter(2)")
    assert (result["status"], result["conditioned_copy"]) == ("mismatch", "mismatch")
    assert "copy-fails" in codes(result)
    assert not weights_in(result)["model.out.weight"].any()


def test_explain_searches_the_copy_that_failed(cli):
    write("a.py", ADAPTER)
    assert cli("explain", "a.py:Adapter(2)", "--target", QUICK, "--repeats=1").result["culprit"]["module"] == "pool"


def test_a_checkpoint_vouches_for_its_weights_and_its_hidden_layers_are_named(cli):
    write("a.py", ADAPTER)
    torch.save(model_from(ADAPTER, "Adapter").state_dict(), "trained.pt")
    run = cli("run", "a.py:Adapter(2)", "--target", QUICK, "--checkpoint", "trained.pt")
    assert (run.status, run.result["conditioned_copy"]) == (0, None)
    assert run.result["visibility"] == {
        "layers": 5,
        "visible": 3,
        "hidden": ["pool", "out"],
        "unmeasured": [],
        "unused": [],
    }
    assert "not checked: 2 of 5 layers are hidden" in run.text
    for report in ("report.html", "summary.md", "junit.xml", "results.csv"):
        assert "2 of 5 layers are hidden" in Path("out", report).read_text()


def test_a_pass_that_leaves_half_the_layers_hidden_is_blind_unless_the_copy_saw_them():
    write("a.py", ADAPTER)
    torch.save(model_from(ADAPTER, "Adapter", None, 1).state_dict(), "trained.pt")
    result = running.run("a.py:Adapter(None, 1)", checkpoint="trained.pt", weights="untouched")
    assert (result["status"], finding(result, "mostly-hidden")["layers"]) == ("blind", ["pool", "out"])
    result = running.run("a.py:Adapter(None, 1)", checkpoint="trained.pt")
    assert (result["status"], result["conditioned_copy"], result["visibility"]["hidden"]) == ("pass", "pass", [])


def test_layers_behind_an_output_that_is_left_out_do_not_make_a_case_blind():
    write(
        "a.py",
        """
        class Heads(nn.Module):
            custom_input_shape = (2, 4)
            def __init__(self):
                super().__init__()
                self.small, self.large = nn.Linear(4, 4), nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
            def forward(self, x): return {"small": self.small(x), "large": self.large(x)}
        """,
    )
    result = running.run("a.py:Heads", outputs=["small"])
    assert (result["status"], len(result["visibility"]["unused"])) == ("pass", 3)


def test_a_trained_backbone_is_left_alone_beside_a_new_head():
    write(
        "a.py",
        NET,
        """
        def tuned():
            net = Net()
            net.body = nn.Conv2d(3, 4, 3)
            net.body.load_state_dict(torch.load("backbone.pt"))
            return net
        """,
    )
    torch.save((backbone := nn.Conv2d(3, 4, 3)).state_dict(), "backbone.pt")
    result = running.run("a.py:tuned")
    assert finding(result, "partly-conditioned")["modules"] == ["head"]
    assert np.array_equal(weights_in(result)["model.body.weight"], backbone.weight.detach())


def test_a_copy_never_changes_the_instance_that_a_factory_shares(cli):
    write("a.py", ADAPTER, "ONE = Adapter()\ndef get(): return ONE\ndef again(): return ONE")
    for result in cli("run", "a.py:get", "a.py:again", "--target", QUICK, "--keep", "--jobs", "1").results:
        assert result["conditioned_copy"] == "pass"
        assert not weights_in(result)["model.out.weight"].any()


def test_weights_that_do_not_survive_conditioning_stay_and_that_is_said():
    write(
        "a.py",
        NET,
        """
        class Rooted(Net):
            def __init__(self):
                super().__init__()
                self.variance = nn.Parameter(torch.zeros(5))
            def forward(self, x): return super().forward(x) + self.variance.sqrt()
        """,
    )
    result = running.run("a.py:Rooted")
    assert (result["status"], result["weights"], "not-conditioned" in codes(result)) == ("pass", "untouched", True)


def test_check_conditions_a_copy_of_a_live_module_and_leaves_the_module_alone():
    model = model_from(ADAPTER, "Adapter", 2)
    assert check(model, target=QUICK).conditioned_copy == "mismatch"
    assert not model.out.weight.any()
    dead = nn.Sequential(nn.Linear(4, 3))
    nn.init.zeros_(dead[0].weight)
    result = check(dead, torch.randn(2, 4), target=QUICK)
    assert (result.status, "copy-compared" in codes(result)) == ("pass", True)


def with_unittest():
    return unittest.main("test_wordy", argv=["unittest"], exit=False).result.wasSuccessful()


def with_pytest():
    return pytest.main(["-q", "--disable-plugin-autoload", "-p", "converter_tests", "test_wordy.py"]) == 0


@pytest.mark.parametrize("passes", [with_unittest, with_pytest])
def test_what_a_pass_did_not_check_reaches_the_test_runners_output(passes, monkeypatch, capfd, in_workers):
    write("a.py", ADAPTER, "class Wordy(Adapter):\n    def forward(self, x): return super().forward(x), 'a word'")
    write(
        "test_wordy.py",
        f"""
        import unittest
        from converter_tests import TestModelMeta
        class TestMine(unittest.TestCase, metaclass=TestModelMeta):
            models, targets = ["a.py:Wordy"], [{QUICK!r}]
        """,
    )
    monkeypatch.setenv("CONVERTER_TESTS_WEIGHTS", "untouched")
    monkeypatch.syspath_prepend(Path.cwd())
    try:
        assert passes()
    finally:
        sys.modules.pop("test_wordy", None)
    text = "".join(capfd.readouterr())
    assert "outputs that are not tensors: 1" in text
    assert "would pass: pool, out" in text


class Branch(nn.Module):
    def __init__(self, gain, end=lambda y: y):
        super().__init__()
        torch.manual_seed(0)
        self.main, self.side, self.act, self.skip = nn.Linear(8, 64), nn.Linear(8, 64), nn.ReLU(True), nn.Identity()
        self.gain, self.end = gain, end

    def forward(self, x):
        return self.end(self.skip(self.main(x)) + self.gain * self.act(self.side(x)))


def sight(model):
    inputs = [(torch.randn(2, 16, 8),) for _ in range(2)]
    flat = Flat(model, (inputs[0], {}))
    samples = [Sample("", SampleKind.GIVEN, "", call, flat.evaluate(call)) for call in inputs]
    return flat, samples, measure(flat, samples, [Rule()]).visibility


@pytest.mark.parametrize("gain", [1e-7, 1e-5, 1e-2, 1.0])
def test_a_layer_is_hidden_just_when_leaving_it_out_would_pass(gain):
    flat, samples, visibility = sight(Branch(gain))
    flat.model.gain = 0
    unnoticed = agree(["y"], samples[0].expected, flat.evaluate(samples[0].inputs), Rule())
    assert unnoticed == (gain < 1e-4)
    assert (visibility.layers, visibility.hidden) == (3, ("side", "act") if unnoticed else ())
    assert all(parameter.requires_grad and parameter.grad is None for parameter in flat.parameters())


@pytest.mark.parametrize("end", [lambda y: y.argmax(-1), torch.round, torch.Tensor.detach])
def test_where_no_gradient_flows_layers_are_perturbed(end):
    assert sight(Branch(1.0, end))[2].visible == 3
    assert sight(Branch(1e-9, end))[2].hidden == ("side", "act")


def test_layers_past_the_budget_for_that_are_called_unmeasured():
    deep = nn.Sequential(*(nn.Tanh() for _ in range(30)), Branch(1.0, torch.Tensor.detach))
    visibility = sight(deep)[2]
    assert (visibility.layers, visibility.visible, len(visibility.unmeasured)) == (33, 24, 9)


@pytest.mark.parametrize(("channels", "centre"), [(1, False), (1, True), (3, True)])
def test_a_layer_with_a_constant_output_is_not_scaled_by_its_rounding(channels, centre):
    """As in CSATv2, where a norm over one channel leaves only its bias."""
    for seed in range(8):
        torch.manual_seed(seed)
        model, x = nn.Sequential(nn.LayerNorm(1), nn.Linear(1, channels)), torch.randn(1, 49, 1)
        condition(model, functools.partial(model, x), centre=centre)
        assert max(float(weight.detach().abs().max()) for weight in model.parameters()) < 10
