"""Models and files that remember earlier calls."""

import copy
import types
from collections import deque

import numpy as np
import pytest
import running
import torch
from conftest import codes, finding, write
from torch import nn

from converter_tests.core.artifact import Artifact
from converter_tests.model.state import Snapshot
from converter_tests.targets.runtimes.tflite import open_file

pytest_plugins = ["running"]
pytestmark = pytest.mark.usefixtures("in_process")

SUMS = """
class Running(nn.Module):
    custom_input_shape = (1, 3)

    def __init__(self, gain=1.0):
        super().__init__()
        self.total, self.gain = nn.Buffer(torch.zeros(1, 3)), gain

    def forward(self, x):
        self.total += x
        return self.total * self.gain

class Plain(nn.Module):
    custom_input_shape = (1, 3)

    def forward(self, x):
        return x * 1
"""


@pytest.fixture(scope="module")
def remembering(tmp_path_factory):
    """A file with two signatures, of which each adds its input to a variable of its own."""
    import tensorflow as tf

    module, folder = tf.Module(), tmp_path_factory.mktemp("saved")
    module.totals = [tf.Variable(tf.zeros((1, 3))) for _ in range(2)]

    def adding_to(total):
        return tf.function(lambda x: total.assign_add(x) * 1).get_concrete_function(tf.TensorSpec((1, 3)))

    functions = dict(zip(("first", "second"), map(adding_to, module.totals), strict=True))
    tf.saved_model.save(module, str(folder), signatures=functions)
    path = folder / "sums.tflite"
    path.write_bytes(tf.lite.TFLiteConverter.from_saved_model(str(folder)).convert())
    return path


@pytest.mark.parametrize("signature", ["first", "second"])
def test_a_file_that_remembers_passes_and_is_reset_for_a_model_that_does_not(remembering, signature):
    write("a.py", SUMS)
    result = running.verify("a.py:Running", remembering, signature)
    assert (result["status"], finding(result, "has-state")["names"]) == ("pass", ["total"])
    assert running.verify("a.py:Running(1.01)", remembering, signature)["status"] == "mismatch"
    assert running.verify("a.py:Plain", remembering, signature)["status"] == "pass"


def test_a_probe_that_fails_after_other_calls_says_that_they_may_be_the_cause(remembering):
    write("a.py", SUMS, "class Clamped(Running):\n    def forward(self, x): return super().forward(x.clamp(-20, 20))")
    result = running.verify("a.py:Clamped", remembering, "first")
    assert finding(result, "after-earlier-calls")["call"] == result["failing_input"]["sample"] + 1
    assert "forgets-state" not in codes(result)


def test_a_reset_reaches_every_subgraph(remembering):
    with open_file(
        Artifact(remembering), {"runtime": "litert", "kernels": "xnnpack", "signature": "second"}, 1
    ) as file:

        def call():
            return file.run({file.inputs[0].name: np.ones((1, 3), np.float32)})[file.outputs[0].name][0, 0]

        assert [call(), call()] == [1, 2]
        file.reset()
        assert call() == 1


def test_a_file_that_forgets_is_a_mismatch_and_explain_names_the_module(cli):
    write(
        "a.py",
        SUMS,
        """
        class Net(nn.Sequential):
            custom_input_shape = (1, 3)
            def __init__(self): super().__init__(nn.Tanh(), Running(), nn.ELU())
        """,
    )
    result = cli("explain", "a.py:Net", "--target", "onnx", "--no-probes", "--repeats=1").result
    assert (result["status"], result["culprit"]["module"]) == ("mismatch", "1")
    assert finding(result, "forgets-state")["state"] == ["1.total"]
    assert result["failing_input"]["sample"] == 1


def test_state_that_shows_late_gets_a_longer_sequence_and_past_that_is_named():
    write(
        "a.py",
        SUMS,
        """
        class Late(Plain):
            calls = 0
            def __init__(self, after):
                super().__init__()
                self.after = after
            def forward(self, x):
                self.calls += 1
                return x * (1 + self.calls // self.after)
        """,
    )
    result = running.run("a.py:Late(20)")
    assert (result["status"], result["failing_input"]["sample"] + 1) == ("mismatch", 20)
    result = running.run("a.py:Late(100)")
    assert (result["status"], finding(result, "slow-state")["names"]) == ("pass", ["calls"])


def test_a_list_that_each_call_fills_anew_is_not_state():
    write(
        "a.py",
        SUMS,
        """
        class Pyramid(Plain):
            def forward(self, x):
                self.levels = [x, x / 2]
                return sum(self.levels)
        """,
    )
    assert running.run("a.py:Pyramid")["unchecked"] == []


class Hoarder(nn.Module):
    def __init__(self):
        super().__init__()
        self.written, self.rebound, self.fixed = (nn.Buffer(torch.zeros(2)) for _ in range(3))
        self.frozen = nn.Parameter(torch.zeros(2), requires_grad=False)
        self.frames, self.cache, self.calls = deque(maxlen=2), types.SimpleNamespace(keys=[]), 0

    def forward(self, x):
        self.written.data += x
        self.rebound = self.rebound + x
        self.frozen.add_(x)
        self.frames.append(x)
        self.cache.keys.append(x)
        self.calls += 1
        self.last = getattr(self, "last", 0) + x
        return (
            self.written + self.rebound + self.frozen + sum(self.frames) + sum(self.cache.keys) + self.last + self.calls
        )


def test_a_snapshot_names_and_undoes_every_kind_of_state_in_a_copy_too():
    model = nn.Sequential(Hoarder())
    for one, snapshot in ((model, Snapshot(model)), copy.deepcopy((model, Snapshot(model)))):
        first = one(torch.ones(2))
        names = ["written", "rebound", "frozen", "frames", "cache.keys", "calls", "last"]
        assert sorted(snapshot.changed()) == sorted(f"0.{name}" for name in names)
        snapshot.restore()
        assert (snapshot.changed(), one(torch.ones(2)).tolist()) == ([], first.tolist())


def test_a_hook_that_a_model_adds_on_its_first_call_is_never_added_twice():
    write(
        "hooked.py",
        """
        class Net(nn.Module):
            custom_input_shape = (2, 4)

            def __init__(self):
                super().__init__()
                self.layer, self.hooked = nn.Linear(4, 4), False

            def forward(self, x):
                if not self.hooked:
                    self.layer.register_forward_hook(lambda module, inputs, output: output[:, 1:])
                    self.hooked = True
                return self.layer(x)
        """,
    )
    result = running.run("hooked.py:Net", weights="conditioned")
    assert (result["status"], result["outputs"][0]["shape"]) == ("pass", [2, 3])
