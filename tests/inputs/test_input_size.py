"""A conditioned zoo model gets the smallest input that configures its operators alike, and the probes that matter."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from benchmarking import jobs_for
from conftest import QUICK, codes, finding
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from converter_tests import targets
from converter_tests.core.case import Case, ModelRef
from converter_tests.inputs.input_size import InputSize, choose_input_size
from converter_tests.run.local import SharedExports
from converter_tests.run.selection import make_job
from converter_tests.run.settings import load_settings
from converter_tests.sources import TORCHVISION
from converter_tests.sources.built import Built, Hints

pytest_plugins = ["running"]
pytestmark = pytest.mark.usefixtures("in_process")

CASE = Case(ModelRef("torchvision/any", TORCHVISION, "any"), targets.resolve(QUICK))


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def size_for(*layers, side=224):
    return choose_input_size(CASE, Built(nn.Sequential(*layers).eval(), Hints(((1, 3, side, side),))))


def halving(times):
    return [nn.Conv2d(3, 3, 3, stride=2, padding=1) for _ in range(times)]


@pytest.mark.parametrize(
    ("layers", "side"),
    [
        ([nn.Conv2d(3, 3, 3)], 32),
        ([*halving(5), nn.Conv2d(3, 3, 3, padding=1)], 96),  # a map of one pixel would use one tap of nine
        ([*halving(5), nn.Conv2d(3, 3, 5, padding=2)], 160),
        ([*halving(3), nn.Conv2d(3, 3, 3, padding=12, dilation=12)], 160),  # on 12 pixels its outer taps see only zeros
        ([nn.MaxPool2d(3, 3, ceil_mode=True)], 32),  # 224 and 32 both leave two over
        ([nn.MaxPool2d(5, 5, ceil_mode=True)], 224),  # no smaller size leaves four
        ([*halving(5), nn.AdaptiveAvgPool2d(7)], 224),
        ([*halving(3), nn.AdaptiveAvgPool2d(6)], 224),
        ([*halving(3), nn.Upsample(scale_factor=2)], 32),
        ([*halving(3), nn.Upsample(size=56)], 224),
        ([*halving(5), nn.Flatten(), nn.Linear(147, 2)], 224),
        ([Apply(lambda x: x.relu() if x.shape[-1] > 100 else x.tanh())], 160),
        ([Apply(lambda x: F.pad(x, (0, -x.shape[-1] % 7)))], 224),
        ([Apply(lambda x: x * 2 if x.sum() > 0 else x)], 224),
    ],
)
def test_the_smallest_size_that_configures_each_operator_alike(layers, side):
    size = size_for(*layers)
    assert size.shapes == ((1, 3, side, side),)
    assert bool(size.findings) == (side < 224)


WINDOWS = st.tuples(st.integers(1, 5), st.integers(1, 3), st.integers(0, 2), st.integers(1, 4))


@settings(max_examples=40)
@given(st.lists(WINDOWS, min_size=1, max_size=3), st.integers(200, 260))
def test_every_weight_and_every_border_pixel_counts_as_it_does_at_the_native_size(windows, side):
    layers = [nn.Conv2d(3, 3, *window) for window in windows]

    def what_counts(size):
        x = torch.rand(1, 3, size, size) + 1
        found = []
        for layer in layers:
            x = torch.ones_like(x).requires_grad_()
            y = layer(x)
            by_weight, by_pixel = torch.autograd.grad(y.sum(), (layer.weight, x))
            found.append(((by_weight != 0).tolist(), bool(by_pixel[..., -1].any()), y.shape[-1] % 2))
            x = y
        return found

    assert what_counts(size_for(*layers, side=side).shapes[0][-1]) == what_counts(side)


@pytest.mark.parametrize(
    ("last", "is_plain"),
    [
        (nn.ReLU6(inplace=True), True),
        (nn.BatchNorm2d(3), True),
        (nn.GroupNorm(1, 3), False),
        (nn.Softmax(1), False),
        (Apply(lambda x: x * (x > 0)), False),
        (Apply(lambda x: x / x.mean()), False),
        (Apply(lambda x: x if x.max() > 0 else -x), False),
    ],
)
def test_a_model_that_compares_or_normalises_keeps_every_probe(last, is_plain):
    assert size_for(nn.Conv2d(3, 3, 3), last).is_plain == is_plain


def test_choosing_a_size_leaves_nothing_in_the_model():
    class Remembers(nn.Conv2d):
        def forward(self, x):
            self.seen = x
            return super().forward(x)

    layer = Remembers(3, 3, 1)
    assert size_for(layer).findings
    assert not hasattr(layer, "seen") and not layer.weight.is_meta


def test_the_result_says_which_size_was_compared(cli):
    run = cli("run", "squeezenet1_1", "--target", QUICK)
    assert run.status == 0
    assert finding(run.result, "smaller-input") == {"subject": "", "native": "224x224", "size": "96x96"}
    assert run.result["file_inputs"][0]["shape"] == [1, 3, 96, 96]
    assert len(run.result["probes"]) == 2
    assert "96x96" in run.text


def test_a_file_that_is_wanted_gets_the_native_size_and_every_probe(cli):
    result = cli("run", "squeezenet1_1", "--target", QUICK, "--keep").result
    assert result["file_inputs"][0]["shape"] == [1, 3, 224, 224]
    assert "smaller-input" not in codes(result)
    assert len(result["probes"]) > 2


@pytest.mark.parametrize("flags", [{}, {"save_data": True}, {"native_size": True}, {"input": ["x.npy"]}])
def test_so_does_a_case_whose_data_or_size_is_wanted(flags):
    np.save("x.npy", np.zeros((1, 3, 224, 224), np.float32))
    case = make_job(load_settings(flags), CASE.model, CASE.target).case
    size = choose_input_size(case, Built(nn.Conv2d(3, 3, 3), Hints(((1, 3, 224, 224),))))
    assert (size == InputSize(((1, 3, 224, 224),), is_plain=False, findings=())) == bool(flags)


def test_trained_weights_reduced_precision_and_dynamic_axes_keep_it_too():
    def shrinks(model, target):
        (job,) = jobs_for([model], [target], Path("out"))
        return targets.may_shrink(job.case)

    assert shrinks("timm/resnet18", "onnx")
    assert not shrinks("timm/resnet18.a1_in1k", "onnx")
    assert not shrinks("resnet18", "onnx:precision=int8")
    assert not shrinks("resnet18", "onnx:dynamic=[x:2]")


def test_targets_of_two_sizes_share_no_export():
    jobs = jobs_for(["resnet18"], ["onnx", "onnx:precision=int8", "onnx:precision=fp16"], Path("out"))
    shared = {job.case.target.label: job.shared_export for job in SharedExports(jobs, Path("exports")).jobs}
    assert shared["onnx"] is None
    assert shared["onnx:precision=int8"] == shared["onnx:precision=fp16"] is not None
