"""Equalisation and rounding, in PyTorch alone."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from converter_tests.model.flat import Flat
from converter_tests.repair.int8.equalisation import equalised, without_leaky_relus
from converter_tests.repair.int8.network import exported, kind_of
from converter_tests.repair.int8.noise import Reference, to_int8
from converter_tests.repair.int8.ranges import best_ranges
from converter_tests.repair.int8.rounding import rounded_weights
from converter_tests.targets.interface import Model

WIDTH = 8


def uneven(layer):
    """Its channels differ in size by up to 100 times."""
    sizes = 10 ** torch.linspace(-1, 1, len(layer.weight))[torch.randperm(len(layer.weight))]
    layer.weight.data *= sizes.reshape(-1, *[1] * (layer.weight.ndim - 1))
    layer.bias.data *= sizes
    return layer


class Step(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.a, self.b = nn.Conv2d(WIDTH, WIDTH, 1), nn.Conv2d(WIDTH, WIDTH, 3, padding=1, groups=2)
        self.up, self.linear = nn.ConvTranspose2d(WIDTH, WIDTH, 1), nn.Linear(WIDTH, WIDTH)
        self.norm, self.batch_norm, self.prelu = nn.LayerNorm(WIDTH), nn.BatchNorm2d(WIDTH).eval(), nn.PReLU(WIDTH)
        self.vector = nn.Parameter(torch.randn(WIDTH, 1, 1))
        for tensor in (*self.norm.parameters(), *self.batch_norm.parameters(), self.batch_norm.running_var):
            tensor.data.uniform_(0.5, 2)

    def forward(self, x):
        return self.function(self, x)


def last(function, x):
    return function(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def attend(own, x):
    tokens = torch.cat([own.vector.reshape(1, 1, -1), x.flatten(2).mT], 1)
    heads = own.linear(tokens).unflatten(2, (2, -1)).transpose(1, 2)
    mixed = F.scaled_dot_product_attention(heads.tanh(), heads.tanh(), tokens.unflatten(2, (2, -1)).transpose(1, 2))
    return mixed.transpose(1, 2).flatten(2)[:, 1:].mT.reshape(x.shape)


CROSSED = {
    "relu": lambda own, x: x.relu(),
    "leaky": lambda own, x: own.prelu(F.leaky_relu(x, 0.1)),
    "silu": lambda own, x: F.silu(x),
    "hardswish": lambda own, x: F.hardswish(x),
    "written gate": lambda own, x: x * F.relu6(x + 3) / 6,
    "excitation": lambda own, x: x * own.a(x.mean((2, 3), keepdim=True)).sigmoid(),
    "residual": lambda own, x: x + own.b(x) - own.vector,
    "split": lambda own, x: torch.cat([x[:, 5:].relu(), *x[:, :5].split(2, 1)[::-1]], 1),
    "shuffle": lambda own, x: torch.cat(list(x.reshape(WIDTH // 2, 2, -1).permute(1, 0, 2))).reshape(x.shape),
    "pooling": lambda own, x: F.interpolate(F.max_pool2d(F.pad(x, (1, 1, 0, 2)), 2), size=x.shape[2:]),
    "batch norm": lambda own, x: own.batch_norm(x.relu()),
    "transposed": lambda own, x: own.up(x),
    "layer norm": lambda own, x: last(own.norm, x),
    "layer scale": lambda own, x: x + last(own.linear, x) * own.vector,
}
OTHERS = {
    "attention": attend,
    "sums": lambda own, x: own.b(own.a(x + own.up(x)) + own.linear(x.mean(1, keepdim=True).expand(x.shape))),
    "relu6": lambda own, x: F.relu6(x),
    "square": lambda own, x: x * x / (1 + x.abs()),
    "offset": lambda own, x: F.pad(x + 1, (1, 0), value=2.0)[..., :-1],
    "softmax": lambda own, x: x.softmax(1) + x.sum(1, keepdim=True),
    "pixels": lambda own, x: F.pixel_unshuffle(F.pixel_shuffle(x, 2).roll(1, 3), 2),
    "axes": lambda own, x: F.avg_pool2d(x.transpose(1, 3), 3, 1, 1).transpose(1, 3),
    "shared": lambda own, x: own.a(own.a(x).relu()),
    "chosen": lambda own, x: x[:, x[0].sum((1, 2)).argsort()],
    "in place": lambda own, x: x.clone().index_fill_(1, torch.tensor([2]), 1.0),
}


def prepared(functions, offset=0):
    steps = [uneven(nn.Conv2d(3, WIDTH, 1)), *map(Step, functions), nn.Conv2d(WIDTH, 4, 1)]
    samples = [(torch.randn(1, 3, 6, WIDTH) + offset,) for _ in range(8)]
    flat = Flat(nn.Sequential(*steps).eval(), (samples[0], {}))
    network = exported(Model(flat, samples[0], (), ()))
    return flat, network, samples, Reference(samples, flat.evaluate_each(samples))


def assert_equal(flat, network):
    unseen = (3 * torch.randn(1, 3, 6, WIDTH),)
    (expected,), (actual,) = flat.evaluate(unseen), network.to_convert().module.evaluate(unseen)
    assert abs(actual - expected).max() < 1e-4 * abs(expected).max()


def first_layers_spread(network, samples):
    """Return how much wider the first layer's widest channel is than its narrowest."""
    layer = next(network.layers())
    widths = F.conv2d(torch.cat([x for (x,) in samples]), layer.weight, layer.bias).abs().amax((0, 2, 3))
    return float(widths.max() / widths.min())


@pytest.mark.parametrize("name", CROSSED)
def test_the_channels_are_equalised_across(name):
    torch.manual_seed(0)
    flat, network, samples, reference = prepared([CROSSED[name]])
    even = equalised(network, samples, reference)
    assert first_layers_spread(even, samples) < first_layers_spread(network, samples) / 3
    assert_equal(flat, even)


def test_no_layer_reads_a_layer_norm_that_a_converter_could_fold_into_it():
    torch.manual_seed(0)
    flat, network, samples, reference = prepared([lambda own, x: last(lambda y: own.linear(own.norm(y)), x)])
    even = equalised(network, samples, reference)
    assert [{kind_of(layer.input) for layer in one.layers()} >= {"layer_norm"} for one in (network, even)] == [
        True,
        False,
    ]
    assert_equal(flat, even)


@pytest.mark.parametrize("seed", range(len(OTHERS)))
def test_any_chain_of_operators_stays_equal(seed):
    torch.manual_seed(seed)
    functions = [list(OTHERS.values())[seed], *random.Random(seed).sample(list(CROSSED.values()), 3)]
    random.Random(seed).shuffle(functions)
    flat, network, samples, reference = prepared(functions)
    even = equalised(network, samples, reference)
    assert_equal(flat, without_leaky_relus(even, {node.meta.get("origin") for node in even.nodes}))
    assert_equal(flat, network)
    assert_equal(flat, equalised(network, samples, reference, is_rough=True))


def test_channels_are_centred_where_the_next_layer_can_take_that_back():
    torch.manual_seed(0)
    flat, network, samples, reference = prepared([lambda own, x: x + own.a(x)], offset=30)
    even = equalised(network, samples, reference)
    assert_equal(flat, even)
    layer = next(even.layers())
    values = F.conv2d(torch.cat([x for (x,) in samples]), layer.weight, layer.bias)
    assert (values.mean((0, 2, 3)).abs() < values.std((0, 2, 3))).all()


def test_rounding_makes_less_noise_than_the_nearest_steps_and_stays_beside_them():
    torch.manual_seed(0)
    smooth = F.interpolate(torch.randn(9, 1, 4, 4), size=16, mode="bicubic") + torch.rand(9, 6, 1, 1)
    samples = [(image,) for image in smooth.split(1)]
    conv = nn.Conv2d(6, 8, 3, stride=2, padding=2, dilation=2, groups=2).requires_grad_(False)
    network = exported(Model(Flat(conv, (samples[0], {})), samples[0], (), ()))
    (rounded,) = rounded_weights(network, samples[1:]).values()
    step = conv.weight.abs().amax((1, 2, 3), keepdim=True) / 127

    def noise(weight, correction):
        return F.conv2d(*samples[0], weight - conv.weight, correction, 2, 2, 2, 2).square().mean()

    assert noise(rounded.weight, rounded.correction) < noise((conv.weight / step).round() * step, None) / 2
    assert torch.allclose(rounded.weight / step, (rounded.weight / step).round(), atol=1e-3)
    assert ((rounded.weight - conv.weight).abs() < step).all()


def test_a_tensor_behind_a_saturated_gate_is_not_clipped():
    torch.manual_seed(0)
    _, network, _, reference = prepared([lambda own, x: x * F.hardsigmoid(x.abs() + 9)])
    nodes = {kind_of(node): node for node in network.nodes}
    ranges = best_ranges(network, {nodes["abs"]: (0, 20), nodes["mul"]: (-20, 20)}, reference)
    assert ranges[nodes["abs"]][1] >= 20


def test_the_noise_is_put_down_to_the_tensor_that_makes_it():
    torch.manual_seed(0)
    _, network, _, reference = prepared([lambda own, x: (x + 500).abs() - 500])
    ranges = {"abs": (0, 520), "sub": (-20, 20)}
    roundings = {node: to_int8(ranges[kind_of(node)]) for node in network.nodes if kind_of(node) in ranges}
    noise = reference.noise_by_node(network, roundings)
    assert [kind_of(node) for node in sorted(noise, key=noise.get)] == ["sub", "abs"]
