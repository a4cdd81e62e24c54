"""The reruns must move what rounding moves, and nothing else."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import codes, status_of
from torch import nn

from converter_tests.compare.tolerance import Rule
from converter_tests.core.recording import intercept
from converter_tests.core.sample import Sample, SampleKind
from converter_tests.model.flat import Flat
from converter_tests.model.rounding.arithmetic import RoundingNoise, in_float64
from converter_tests.model.rounding.reruns import reruns
from converter_tests.model.rounding.ties import OperatorUse
from converter_tests.verdict.strict import judge


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def judged(function, file, x):
    flat = Flat(Calls(function), ((x,), {}))
    sample = Sample("x", SampleKind.GIVEN, "on x", (x,), flat.evaluate((x,)))
    return judge(["y"], [sample], [[file(x).numpy()]], Rule(), lambda _, outputs: reruns(flat, sample, (), outputs))


def status(function, file, x):
    return status_of(judged(function, file, x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sum(),
        lambda x: x.sum((0, -1), keepdim=True),
        lambda x: x.mean(1),
        lambda x: x.cumsum(-1),
        lambda x: x.var(-1, correction=0),
        lambda x: x.std((1, 2)),
        lambda x: x.norm(dim=1),
        lambda x: x.norm(p=1, dim=1),
        lambda x: x.softmax(1),
        lambda x: F.layer_norm(x, (4, 600), noise(4, 600), noise(4, 600, seed=1)),
        lambda x: F.group_norm(x, 2, noise(4), noise(4, seed=1)),
        lambda x: F.instance_norm(x, weight=noise(4)),
        lambda x: F.batch_norm(x, noise(4), noise(4).abs()),
        lambda x: F.linear(x, noise(3, 600, seed=1), noise(3)),
        lambda x: x @ x.transpose(1, 2),
        lambda x: torch.baddbmm(noise(2, 4, 4), x, x.transpose(1, 2), beta=2, alpha=3),
        lambda x: x.clone().mul_(3)[:, 1:].add_(x[:, :1]),
    ],
)
def test_each_handler_computes_the_same_thing(function):
    x = noise(2, 4, 600, seed=2) + 0.5
    expected = function(x)
    for handler in (RoundingNoise(0, products_in_order=True), in_float64):
        with intercept(handler):
            again = function(x)
        torch.testing.assert_close(again.float(), expected, rtol=0, atol=2e-5 * float(expected.abs().max()))


@pytest.mark.parametrize("seed", range(18))
def test_a_convolution_in_order_is_the_same_convolution(seed):
    draw, rank = np.random.default_rng(seed), seed % 3 + 1

    def sizes(low, high):
        return draw.integers(low, high + 1, rank).tolist()

    kernel, groups = sizes(1, 3), int(draw.integers(1, 4))
    channels = 600 // int(np.prod(kernel))
    x = noise(*[(), (1,), (2,)][draw.integers(3)], groups * channels, *sizes(5, 7))
    weight, bias = noise(groups * 2, channels, *kernel, seed=1), noise(groups * 2) if seed % 2 else None
    arguments = (x, weight, bias, sizes(1, 2), sizes(0, 2), sizes(1, 2), groups)
    convolve, results = getattr(F, f"conv{rank}d"), []
    for in_order in (False, True):
        with intercept(RoundingNoise(0, convolutions_in_order=in_order)):
            results.append(convolve(*arguments))
    assert not torch.equal(*results)
    torch.testing.assert_close(*results, rtol=0, atol=1e-3)


def test_a_long_convolution_may_sum_its_products_in_order():
    """As in Whisper's encoder, whose later layers magnify the error."""
    weight = noise(8, 2048 * 3, seed=1).sort().values
    weight = (weight - weight.mean(1, keepdim=True)).view(8, 2048, 3)

    def in_order(x):
        products = x.unfold(2, 3, 1).permute(0, 2, 3, 1)[:, None] * weight.transpose(1, 2)[:, None]
        return torch.from_numpy(np.cumsum(products.flatten(3).numpy(), -1, np.float32)[..., -1])

    def convolution(x):
        return F.conv1d(x, weight)

    x = 30 + noise(1, 2048, 12)
    assert status(convolution, in_order, x) == "pass"
    assert status(convolution, lambda x: F.conv1d(x, weight.flip(1)), x) == "mismatch"
    assert status(convolution, lambda x: convolution(x) * 1.01, x) == "mismatch"


def test_a_saturated_softmax_may_choose_either_of_two_nearly_tied_scores():
    """As in Visformer's attention on a loud input. The tie is too far off for one last bit to flip it."""

    def attention(size, drift=0.0):
        return lambda x: (x * size * torch.tensor([1, 1 + drift, 1, 1])).softmax(-1) * torch.arange(1.0, 5.0)

    x = noise(40, 4).abs() + 1
    x[0] = torch.tensor([1.3, 1.3 * (1 - 2e-6), 0.7, 0.2])
    assert status(attention(1.1e8), attention(1.1e8, drift=4e-6), x) == "pass"
    assert status(attention(1.1e8), attention(1.1e8, drift=0.3), x) == "mismatch"
    assert status(attention(1.1e8), lambda x: (x * 1.1e8).exp() / (x * 1.1e8).exp().sum(-1, True), x) == "mismatch"
    assert status(attention(1.1e3), attention(1.1e3, drift=4e-6), x) == "mismatch"  # it has no step to excuse it

    def then_a_step(first):
        """The first weight is 0.50072, and 0.49928 after the drift."""
        return lambda x: (1e8 * (first(x)[:, :2] - torch.tensor([0.5, 2 * 0.5]))).softmax(-1)

    assert status(then_a_step(attention(1.1e3)), then_a_step(attention(1.1e3, drift=4e-6)), x) == "pass"


@pytest.mark.parametrize("rank", [1, 2])
def test_the_indices_of_a_pool_count_as_steps_only_where_the_model_reads_them(rank):
    x, pool = noise(1, 2, *[4] * rank).requires_grad_(), getattr(F, f"max_pool{rank}d")
    with intercept(use := OperatorUse()):
        pool(x, 2).sin()
        assert not use.reads_pool_indices
        x.flatten(2).gather(2, pool(x, 2, return_indices=True)[1].flatten(2))
        assert use.reads_pool_indices


def test_float64_goes_past_a_cast():
    with intercept(in_float64):
        assert (torch.tensor([1], dtype=torch.uint8).half() / 3).item() == 1 / 3


def test_channel_attention_may_sum_its_products_in_order():
    """As in DaViT, where a softmax magnifies the error of a long sum."""

    def in_order(x):
        products = x[:, :, None] * x[:, None, :]
        return torch.from_numpy(np.cumsum(products.numpy(), 0, np.float32)[-1]).softmax(-1)

    def attention(x):
        return (x.T @ x).softmax(-1)

    x = 1 + 0.01 * noise(3136, 24)
    assert (in_order(x) - attention(x)).abs().max() > 5e-4
    assert status(attention, in_order, x) == "pass"
    assert status(attention, lambda x: (x.T @ x * 1.5).softmax(-1), x) == "mismatch"


@pytest.mark.parametrize(
    "step",
    [
        torch.round,
        torch.floor,
        lambda x: x.clone().ceil_(),
        lambda x: x.long(),
        lambda x: x % 2,
        lambda x: torch.div(x, 2, rounding_mode="floor"),
        lambda x: (x - 20).abs().sin() > 0.5,
        lambda x: torch.fake_quantize_per_tensor_affine(x, 1.0, 0, -128, 127),
        lambda x: x.view(-1, 2).sin().mul(1e-3).add(1).argmax(1),
        lambda x: x.sin().topk(300).indices,
    ],
)
def test_a_step_may_go_either_way_only_at_a_near_tie(step):
    def function(x):
        return step(x.tanh() * 40)

    def file(error):
        return lambda x: step(x.tanh() * 40 * (1 + error * off))

    # Near-ties are rare, and reruns are slow, so they get only a row that has one.
    x, off = noise(40, 10_000), noise(40, 10_000, seed=1)
    row = (file(1e-6)(x).double() - function(x).double()).view(40, -1).abs().amax(1).argmax()
    x, off = x[row], off[row]
    assert (file(1e-6)(x).double() - function(x).double()).abs().max() > 0.5
    assert status(function, file(1e-6), x) == "pass"
    assert status(function, file(1e-3), x) == "mismatch"


@pytest.mark.parametrize(
    ("function", "file"),
    [
        (lambda x: (x.mul(6).floor() / 2).round(), lambda x: (x.mul(6).floor() / 2 + 0.5).floor()),
        (lambda x: x.tanh().relu() > 0, lambda x: x.tanh().relu() >= 0),
        (lambda x: x.tanh().relu().argmin(1), lambda x: 7 - x.tanh().relu().flip(1).argmin(1)),
        (lambda x: x.tanh() == x.tanh().amax(1, keepdim=True), lambda x: x > 100),
    ],
    ids=["a half rounds to even", "zero is not positive", "the first minimum wins", "a maximum equals itself"],
)
def test_an_exact_tie_has_one_right_answer(function, file):
    assert status(function, file, noise(16, 8)) == "mismatch"


def test_a_model_that_cannot_be_rerun_leaves_rounding_as_a_possible_cause():
    def only_in_float32(x):
        assert x.dtype is torch.float32
        return x.sin()

    x = noise(16, 8)
    assert codes(judged(only_in_float32, lambda x: x.sin() * 1.001, x)) == ["output-values", "rounding-unknown"]
    assert codes(judged(torch.sin, lambda x: x.sin() * 1.001, x)) == ["output-values", "near-miss"]
