"""What no task, flag or single quantized tensor may switch off. Each wrong file has a sound twin that passes."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from conftest import codes, finding
from onnx import helper, numpy_helper
from onnxruntime.quantization import QuantType, quantize_dynamic
from torch import nn

from converter_tests import verify
from converter_tests.model.evaluation import Half
from converter_tests.verdict.layers import Comparison

pytest_plugins = ["running"]
pytestmark = pytest.mark.usefixtures("in_process")

BOTH = pytest.mark.parametrize("is_wrong", [False, True])


class Scores(nn.Module):
    """It names the largest of its ten inputs."""

    def __init__(self, is_wrong=False):
        super().__init__()
        torch.manual_seed(0)
        self.is_wrong = is_wrong
        self.wide, self.head = nn.Linear(10, 64), nn.Linear(64, 10)
        nn.init.orthogonal_(self.wide.weight, 2)
        self.head.weight.data = 2 * self.wide.weight.data.T.clone()

    def forward(self, x):
        return {"logits": self.head(self.wide(x))}


def one_hot(classes):
    noise = torch.rand(len(classes), 1, 10, generator=torch.Generator().manual_seed(0))
    return [{"x": row} for row in F.one_hot(torch.tensor(classes), 10)[:, None] + 0.6 * noise - 0.3]


def in_int8(path):
    quantize_dynamic(path, path, weight_type=QuantType.QUInt8)


def with_one_rounded_tensor(path):
    """Round only the input, which leaves every layer in float32."""
    file = onnx.load(path)
    for node in file.graph.node:
        node.input[:] = ["rounded" if name == "x" else name for name in node.input]
    grid = {"step": np.array(0.011, np.float32), "zero": np.array(128, np.uint8)}
    file.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in grid.items())
    file.graph.node.insert(0, helper.make_node("DequantizeLinear", ["integers", *grid], ["rounded"]))
    file.graph.node.insert(0, helper.make_node("QuantizeLinear", ["x", *grid], ["integers"]))
    onnx.save(file, path)


def with_float16_weights(path):
    file = onnx.load(path)
    for tensor in file.graph.initializer:
        name = tensor.name
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float16), f"{name}16"))
        file.graph.node.insert(0, helper.make_node("Cast", [f"{name}16"], [name], to=onnx.TensorProto.FLOAT))
    onnx.save(file, path)


def verified(kind, is_wrong, calls, reduce=in_int8, probes=False, **settings):
    example = tuple(calls[0].values())
    names = {"input_names": list(calls[0]), "output_names": list(kind()(*example))}
    torch.onnx.export(kind(is_wrong).eval(), example, "file.onnx", dynamo=False, **names)
    reduce("file.onnx")
    Path("inputs").mkdir(exist_ok=True)
    for number, call in enumerate(calls):
        np.savez(f"inputs/{number}.npz", **{name: tensor.numpy() for name, tensor in call.items()})
    return verify(kind().eval(), "file.onnx", input=["inputs"], probes=probes, **settings)


def assert_verdict(result, is_wrong, code):
    assert (result.status, code in codes(result)) == ("mismatch" if is_wrong else "pass", is_wrong), result.message


EVERY_CLASS = [number % 10 for number in range(60)]


class Rolled(Scores):
    def forward(self, x):
        return {"embedding": F.normalize(self.wide(x)).roll(32 * self.is_wrong, 1)}


class WithState(Scores):
    def forward(self, x):
        features = self.wide(x)
        return {"logits": self.head(features), "hidden_state": -features if self.is_wrong else features}


class Halved(Scores):
    def forward(self, x):
        return {"logits": self.head(self.wide(x)) * (0.5 if self.is_wrong else 1)}


@BOTH
@pytest.mark.parametrize(
    ("kind", "code"), [(Rolled, "snr-under-budget"), (WithState, "snr-under-budget"), (Halved, "wrong-gain")]
)
def test_an_error_that_the_task_cannot_feel_still_fails(kind, code, is_wrong):
    result = verified(kind, is_wrong, one_hot(EVERY_CLASS))
    assert_verdict(result, is_wrong, code)
    assert max(task.loss for task in result.tasks) < 0.02


class Noisy(Scores):
    def forward(self, x):
        return {"logits": self.head(self.wide(x)) + self.is_wrong * 0.2 * (1e3 * x).sin()}


def test_noise_past_the_budget_is_in_doubt_until_it_is_accepted():
    noisy = verified(Noisy, 1.0, one_hot(EVERY_CLASS), with_float16_weights)
    (output,) = noisy.outputs
    assert (output.snr_db < output.min_snr_db, "noise-in-doubt" in codes(noisy), bool(noisy)) == (True, True, False)
    assert "noise-in-doubt" not in codes(verified(Noisy, 1.0, one_hot(EVERY_CLASS), with_float16_weights, min_snr=20))


class Probabilities(Scores):
    def forward(self, x):
        return {"probabilities": ((3 * self.head(self.wide(x))).softmax(1) * 256).round().clamp(max=255) / 256}


class Saturated(Scores):
    def forward(self, x):
        exact = (3 * self.head(self.wide(x))).softmax(1)
        return Probabilities.forward(self, x) if self.is_wrong else {"probabilities": exact}


def test_inputs_that_are_sorted_by_class_do_not_make_rounding_look_like_a_constant():
    result = verified(Saturated, True, one_hot(sorted(number % 3 for number in range(120))))
    assert (result.outputs[0].problem, result.outputs[0].snr_db > 20) == ("", True)


class LosesNine(Scores):
    def forward(self, x):
        return {"logits": self.head(self.wide(x) - float(self.is_wrong) * self.wide.weight[:, 9] * x[:, 9:].relu())}


@BOTH
def test_a_rare_class_that_is_lost_fails_although_the_mean_loss_is_allowed(is_wrong):
    classes = [9 if number % 60 == 47 else number % 9 for number in range(300)]
    result = verified(LosesNine, is_wrong, one_hot(classes))
    assert_verdict(result, is_wrong, "class-lost")
    assert result.tasks[0].loss < 0.02
    if is_wrong:
        assert finding(result, "class-lost")["classes"] == [9]


@pytest.mark.parametrize(("max_loss", "status"), [(0.02, "blind"), (0.04, "pass")])
def test_a_pass_never_shows_a_loss_above_the_limit(max_loss, status):
    classes = [number % 10 for number in range(100)]
    calls = one_hot(classes)
    for number in (1, 22, 43, 64):  # the input's rounding turns these narrow leads into ties, which class 0 wins
        calls[number]["x"][0, [0, classes[number]]] = torch.tensor([0.987, 0.993])
    np.save("labels.npy", classes)

    class Exact(Scores):
        def forward(self, x):
            return {"logits": 8 * x + 0 * self.head(self.wide(x))}

    result = verified(Exact, False, calls, with_one_rounded_tensor, labels="labels.npy", max_loss=max_loss)
    assert (result.status, result.tasks[0].converted, result.tasks[0].loss > 0.02) == (status, 0.96, True)


class NoRelu(Scores):
    def forward(self, x):
        return {"logits": self.head(self.wide(x if self.is_wrong else x.relu()))}


class NoBias(Scores):
    def forward(self, x):
        return {"logits": self.head(F.linear(x, self.wide.weight, None if self.is_wrong else self.wide.bias))}


class SlightGain(Scores):
    def forward(self, x):
        return {"logits": self.head((self.wide(x) * (1.105 if self.is_wrong else 1.1)).tanh())}


class Steeper(Scores):
    def forward(self, x):
        return {"logits": self.head(F.leaky_relu(self.wide(x), 0.95 if self.is_wrong else 0.9))}


@BOTH
@pytest.mark.parametrize(
    ("kind", "reduce"),
    [(NoRelu, with_one_rounded_tensor), (NoBias, in_int8), (SlightGain, with_one_rounded_tensor), (Steeper, in_int8)],
)
def test_verify_compares_the_layers_of_a_quantized_file(kind, reduce, is_wrong):
    assert_verdict(verified(kind, is_wrong, one_hot(EVERY_CLASS), reduce), is_wrong, "layer-departs")


class Faint(Scores):
    def __init__(self, is_wrong=False):
        super().__init__(is_wrong)
        self.side = nn.Linear(10, 10)

    def forward(self, x):
        return {"logits": self.head(self.wide(x)) + 0.01 * self.side(x)}


def test_layers_that_cannot_be_compared_stay_hidden_from_the_budget(monkeypatch):
    monkeypatch.setattr(Comparison, "__init__", lambda *_: 1 / 0)
    result = verified(Faint, False, one_hot(EVERY_CLASS))
    assert (result.status, "layers-unseen" in codes(result)) == ("pass", True)
    assert finding(result, "hidden-from-budget")["layers"] == ["side"]


class Merged(Scores):
    def forward(self, x):
        if not self.is_wrong:
            return super().forward(x)
        return {"logits": F.linear(x, self.head.weight @ self.wide.weight, self.head(self.wide.bias))}


def test_a_layer_that_the_file_has_merged_into_the_next_is_named():
    result = verified(Merged, True, one_hot(EVERY_CLASS), with_one_rounded_tensor)
    assert (result.status, finding(result, "layers-unpaired")["layers"]) == ("pass", ["wide (addmm)"])


@pytest.mark.parametrize(("count", "status"), [(40, "blind"), (60, "pass")])
def test_the_half_that_a_search_has_not_used_must_be_large_enough(before_checks, count, status):
    @before_checks
    def hold_out_a_half(evidence):
        evidence.subject = replace(evidence.subject, evaluation=replace(evidence.subject.evaluation, half=Half.SECOND))

    result = verified(Scores, False, one_hot(EVERY_CLASS[:count]))
    assert (result.status, "too-few-to-confirm" in codes(result)) == (status, status == "blind")


class Normalised(Scores):
    def forward(self, x):
        length = x.norm(dim=1, keepdim=True)
        return {"logits": self.head(self.wide(x)) + x / (length if self.is_wrong else length.clamp(min=1e-6))}


@BOTH
def test_a_nan_on_a_probe_fails(is_wrong):
    assert_verdict(verified(Normalised, is_wrong, one_hot(EVERY_CLASS), probes=True), is_wrong, "not-finite")


class Attends(Scores):
    def forward(self, x, attention_mask):
        allowed = attention_mask.bool()[:, None] & torch.ones(10, 10).tril().bool()
        scores = (x[..., None] * x[:, None]).masked_fill(~allowed, -torch.inf if self.is_wrong else -1e9)
        return {"logits": self.head(self.wide(x)) + (scores.softmax(-1) @ x[..., None])[..., 0]}


def test_a_nan_from_a_row_with_nothing_to_attend_to_is_left_open_as_in_a_float_file():
    calls = [{**call, "attention_mask": torch.ones(1, 10, dtype=torch.long)} for call in one_hot(EVERY_CLASS)]
    result = verified(Attends, True, calls, probes=True)
    assert ("not-finite" in codes(result), "nan-spreads" in codes(result)) == (False, True), result.probes


class Stream(Scores):
    def forward(self, x, past):
        present = past * (1.06 if self.is_wrong else 0.97) + 0.1 * x
        return {"logits": self.head(self.wide(x + 0.1 * present)), "present": present}


@BOTH
def test_drift_is_judged_beside_a_task(is_wrong):
    calls = [{**call, "past": torch.zeros(1, 10)} for call in one_hot(EVERY_CLASS)]
    assert_verdict(verified(Stream, is_wrong, calls, feedback=["present=past"]), is_wrong, "drifts")


class Pooled(Scores):
    def forward(self, x, attention_mask):
        pooled = self.head(self.wide(x * attention_mask))
        return {"coords": torch.cat([pooled[:, :5], -pooled[:, 5:]], 1) if self.is_wrong else pooled}


class Positions(Scores):
    def forward(self, x, attention_mask):
        each = self.wide(x[..., None].expand(-1, -1, 10)).mean(2) * 50
        return {"coords": each + self.is_wrong * 9 * (1 - attention_mask)}


def padded_calls():
    return [{**call, "attention_mask": (torch.arange(10) < 5).float()[None]} for call in one_hot(EVERY_CLASS[:12])]


@BOTH
def test_a_pooled_output_that_is_as_long_as_the_text_is_compared_whole(is_wrong):
    result = verified(Pooled, is_wrong, padded_calls(), min_snr=20)
    assert_verdict(result, is_wrong, "snr-under-budget")
    assert "padding-left-out" not in codes(result)


def test_an_output_for_each_position_is_not_compared_at_the_padding():
    result = verified(Positions, True, padded_calls(), min_snr=20)
    assert (result.outputs[0].problem, "padding-left-out" in codes(result)) == ("", True)


class Balance(Scores):
    def forward(self, x):
        y = self.head(self.wide(x))
        return {"coords": torch.cat([y[:, 1:], (y[:, :1] * 3000 - 73210) * (2 if self.is_wrong else 1)], 1)}


@BOTH
def test_a_large_real_value_is_no_mask(is_wrong):
    result = verified(Balance, is_wrong, one_hot(EVERY_CLASS[:12]), with_float16_weights)
    assert_verdict(result, is_wrong, "snr-under-budget")


class TwoOutputs(Scores):
    def forward(self, x):
        features = self.wide(x)
        return {"logits": self.head(features) * (1.008 if self.is_wrong else 1), "features": features}


@BOTH
def test_one_outputs_budget_leaves_the_float16_check_on_for_the_others(is_wrong):
    result = verified(TwoOutputs, is_wrong, one_hot(EVERY_CLASS), with_float16_weights, min_snr=["features=30"])
    assert_verdict(result, is_wrong, "noisier-than-float16")


class Flowers(Scores):
    def forward(self, x):
        return {"flower_logits": self.head(self.wide(x))}


def test_a_name_counts_by_its_whole_words():
    assert [task.task for task in verified(Flowers, False, one_hot(EVERY_CLASS)).tasks] == ["classes"]
