"""Each method's forms against PyTorch, on seeded random shapes and settings."""

import random

import pytest
import torch
import torch.nn.functional as F
from torchvision import ops

from converter_tests.repair.rewrite.building import traced
from converter_tests.repair.rewrite.calls import StepCall
from converter_tests.repair.rewrite.methods import complex_numbers, decomposing, linear, ranks, written
from converter_tests.repair.rewrite.methods.table import WRITTEN, NotApplicable
from converter_tests.repair.rewrite.program import aten


def call_of(function, *tensors):
    """Return the call of a function's one operator."""
    program = traced(function, tensors)
    (step,) = program.steps
    return StepCall.of(step, [dict(zip(program.inputs, tensors, strict=True))])


def proven(method, call):
    """Return the forms that apply. Each of them must be right."""
    programs = []
    for words, form in method(call):
        try:
            programs.append(call.as_program(form))
        except NotApplicable:
            continue
        assert call.equals(programs[-1]), words
    assert programs
    return programs


def sizes(pick, count, least=1, most=3):
    return [pick.randint(least, most) for _ in range(count)]


def image(pick, axes=2, channels=None):
    return torch.randn(pick.randint(1, 2), channels or pick.randint(1, 3), *sizes(pick, axes, 7, 10))


def transposed(pick):
    axes, groups = pick.randint(1, 3), pick.randint(1, 2)
    weight, stride = torch.randn(2 * groups, 3, *sizes(pick, axes, 1, 4)), sizes(pick, axes)
    settings = stride, sizes(pick, axes, 0, 2), [pick.randrange(one) for one in stride], groups, sizes(pick, axes, 1, 2)
    bias = pick.choice([None, torch.randn(3 * groups)])
    return lambda x: getattr(F, f"conv_transpose{axes}d")(x, weight, bias, *settings), image(pick, axes, 2 * groups)


def convolution(pick):
    axes = pick.randint(1, 3)
    weight, bias = torch.randn(4, 2, *sizes(pick, axes)), torch.randn(4)
    settings = sizes(pick, axes, 1, 2), sizes(pick, axes, 0, 2), sizes(pick, axes, 1, 2), 2
    return lambda x: getattr(F, f"conv{axes}d")(x, weight, bias, *settings), image(pick, axes, 4)


def same_padding(pick):
    weight, gaps = torch.randn(2, 3, *sizes(pick, 2, 1, 4)), sizes(pick, 2, 1, 2)
    return lambda x: F.conv2d(x, weight, padding="same", dilation=gaps), image(pick, 2, 3)


def max_pool(pick):
    axes = pick.randint(1, 3)
    size = sizes(pick, axes, 2, 3)
    settings = size, sizes(pick, axes), sizes(pick, axes, 0, 1), pick.choice([1, 1, 2]), pick.random() < 0.5
    indices = pick.random() < 0.4
    return lambda x: getattr(F, f"max_pool{axes}d")(x, *settings, indices), image(pick, axes).round()


def grid_sample(pick):
    x = image(pick)
    settings = pick.choice(["bilinear", "nearest"]), pick.choice(["zeros", "border", "reflection"]), pick.random() < 0.5
    return lambda x, grid: F.grid_sample(x, grid, *settings), x, torch.randn(len(x), 3, 4, 2)


def deformable(pick):
    groups, offset_groups = pick.randint(1, 2), pick.randint(1, 2)
    x, weight, bias = image(pick, 2, 4), torch.randn(6, 4 // groups, *sizes(pick, 2)), torch.randn(6)
    settings = tuple(sizes(pick, 2, 1, 2)), tuple(sizes(pick, 2, 0, 1)), tuple(sizes(pick, 2, 1, 2))
    size = F.conv2d(x, weight, None, *settings, groups).shape[2:]
    taps = offset_groups * weight.shape[2:].numel()
    offset, mask = 3 * torch.randn(len(x), 2 * taps, *size), torch.rand(len(x), taps, *size)
    return lambda x, offset, mask: ops.deform_conv2d(x, offset, weight, bias, *settings, mask), x, offset, mask


def roi_align(pick):
    x = image(pick)
    corners = 24 * torch.rand(5, 2) - 8
    rois = torch.cat([torch.randint(len(x), (5, 1)), corners, corners + 60 * torch.rand(5, 2) ** 3], 1)
    settings = 0.5, *sizes(pick, 2), pick.choice([-1, 0, 1, 2]), pick.random() < 0.5
    return lambda x, rois: torch.ops.torchvision.roi_align(x, rois, *settings), x, rois


def attention(pick):
    hidden = torch.rand(4, 5) < 0.4
    hidden[1] = True
    mask = pick.choice([~hidden, torch.randn(4, 5).masked_fill(hidden, -torch.inf)])
    query, key = torch.randn(2, 4, 4, 3), torch.randn(2, 2, 5, 3)
    return (
        lambda q, k, mask: F.scaled_dot_product_attention(q, k, k, mask, scale=0.01, enable_gqa=True),
        query,
        key,
        mask,
    )


def indexing(pick):
    x = torch.randn(4, 5, 6)
    a, b = torch.randint(-4, 4, (3, 1)), torch.randint(-4, 4, (2,))
    return pick.choice([lambda x, a, b: x[a, b], lambda x, a, b: x[:, a, b], lambda x, a, b: x[a, :, b]]), x, a, b


def constant_pad(pick):
    widths = sizes(pick, 4, -2, 2)
    return lambda x: F.pad(x, widths, value=1.5), image(pick)


def scatter(pick):
    start, step = pick.randint(0, 2), pick.randint(1, 2)
    x = image(pick)
    return lambda x, y: x.slice_scatter(y, 2, start, -1, step), x, torch.randn_like(x[:, :, start:-1:step])


@pytest.mark.parametrize(
    "draw",
    [
        transposed,
        convolution,
        same_padding,
        max_pool,
        grid_sample,
        deformable,
        roi_align,
        attention,
        indexing,
        constant_pad,
        scatter,
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding")
def test_a_written_form_holds_for_any_settings(draw):
    for seed in range(12):
        torch.manual_seed(seed)
        proven(written, call_of(*draw(random.Random(seed))))


WEIGHT = torch.linspace(0.5, 2, 4)
ARITHMETIC = [
    lambda x: torch.add(x, x, alpha=0.5),
    lambda x: torch.sub(x, WEIGHT, alpha=2),
    lambda x: 1 - x,
    lambda x: x**3,
    lambda x: x**-1.5,
    lambda x: F.gelu(x, approximate="tanh"),
    lambda x: F.elu(x, 0.3),
    lambda x: torch.atan2(x, WEIGHT - 1.2),
    lambda x: torch.div(x, WEIGHT, rounding_mode="trunc"),
    lambda x: x.expand(3, 2, -1, 4, 4),
    lambda x: x.select_scatter(torch.ones(2, 4, 4), 1, -2),
    lambda x: x.gather(2, torch.tensor([[[[3, 0], [1, 1]]]])),
    lambda x: x.index_select(1, torch.tensor([3, 0, 3])),
    lambda x: F.batch_norm(x, WEIGHT, WEIGHT, WEIGHT, WEIGHT),
    lambda x: F.layer_norm(x, [4], WEIGHT, WEIGHT),
    lambda x: F.group_norm(x, 2, WEIGHT, WEIGHT),
    lambda x: F.instance_norm(x, weight=WEIGHT),
    lambda x: F.rms_norm(x, [4], WEIGHT),
    lambda x: x.var((1, 3), correction=0),
    lambda x: x.std(1, keepdim=True),
    lambda x: torch.var_mean(x, 2, False, True),
    lambda x: x.softmax(1),
    lambda x: x.any(1),
    lambda x: x.sort(1),
    lambda x: x.argsort(descending=True, stable=True),
    lambda x: F.softplus(x, 2.5),
    lambda x: x.logsumexp((1, 2)),
    *(F.logsigmoid, torch.cosh, torch.sinh, torch.tan, torch.atan, torch.log2, torch.log10),
    lambda x: x.all(),
    lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True, scale=0.01),
    *(torch.neg, torch.erf, F.gelu, torch.log1p, torch.expm1, torch.ceil, torch.sign, torch.trunc, torch.logical_not),
]


@pytest.mark.parametrize("function", ARITHMETIC)
def test_a_formula_gives_pytorchs_values(function):
    torch.manual_seed(0)
    proven(written, call_of(function, 3 * torch.rand(2, 4, 4, 4)))


@pytest.mark.parametrize("function", [lambda x: x // -3, lambda x: x % 4, lambda x: x.div(3, rounding_mode="floor")])
def test_integers_are_divided_as_in_pytorch(function):
    call = call_of(function, torch.arange(-20, 20))
    proven(written, call)
    (narrow,) = proven(decomposing.in_32_bits, call)
    assert narrow.steps[1].writes[0].dtype is torch.int32


def test_operands_are_cast_as_pytorch_would():
    (program,) = proven(decomposing.promoted, call_of(lambda x: x / 4, torch.arange(-9, 9)))
    assert [step.name for step in program.steps] == ["to", "div"]


def linear_operator(pick):
    size = sizes(pick, 2, 3, 19)
    widths = sizes(pick, 4, 0, 3)
    return pick.choice(
        [
            lambda x: F.interpolate(x, size, mode="bicubic", align_corners=True),
            lambda x: F.interpolate(x, size, mode="bilinear", antialias=True),
            lambda x: F.interpolate(x, scale_factor=1.7, mode="bilinear"),
            lambda x: F.interpolate(x, size),
            lambda x: F.adaptive_avg_pool2d(x, size),
            lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
            lambda x: F.avg_pool2d(x, 2, divisor_override=3),
            lambda x: F.pad(x, widths, "circular"),
            lambda x: F.pad(x, widths, value=2.0),
            lambda x: x.flip(1, 3),
            lambda x: x.roll(widths[:2], (2, 3)),
            lambda x: x.cumsum(2),
        ]
    )


def test_what_is_linear_along_each_axis_is_read_as_matrices():
    for seed in range(40):
        pick = random.Random(seed)
        proven(linear.by_matrices, call_of(linear_operator(pick), image(pick, 2, 3)))


def test_a_long_axis_is_resized_with_gathers():
    call = call_of(lambda x: F.interpolate(x, 701, mode="linear"), torch.randn(1, 2, 300))
    assert "linear" not in {step.name for step in proven(linear.by_matrices, call)[0].steps}


@pytest.mark.parametrize("method", [linear.by_matrices, linear.by_positions])
def test_an_operator_that_is_linear_only_on_the_models_values_is_not_proven(method):
    rising = torch.arange(24.0).reshape(1, 1, 4, 6)
    call = call_of(lambda x: F.max_pool2d(x, 2), rising)
    assert not any(call.equals(call.as_program(form)) for _, form in method(call))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.unfold(x, 2, padding=1),
        lambda x: x.unfold(2, 3, 2),
        lambda x: F.pixel_shuffle(x, 2),
        lambda x: x.repeat_interleave(2, 1),
        lambda x: x.diagonal(0, 1, 2),
        lambda x: x.tril(),
        lambda x: x.index_put((torch.tensor([1]),), torch.full((6,), 7.0)),
    ],
)
def test_what_only_moves_values_is_read_from_their_positions(function):
    proven(linear.by_positions, call_of(function, torch.randn(2, 4, 5, 6)))


def test_whole_blocks_are_moved_together():
    program = proven(linear.by_positions, call_of(lambda x: x.flip(1), torch.randn(2, 12, 5, 6)))[0]
    (gather,) = (step for step in program.steps if step.name == "index_select")
    assert gather.args[0].shape == (2, 12, 30)


def of_many_axes(pick):
    rank = pick.randint(5, 7)
    shape = sizes(pick, rank, 2)
    other = torch.randn([pick.choice([1, size]) for size in shape])
    order, axis = pick.sample(range(rank), rank), pick.randrange(rank)
    functions = [
        lambda x: x * other,
        lambda x: x.permute(order),
        lambda x: x.softmax(axis),
        lambda x: x.mean((axis, axis - 1) if axis else axis),
        lambda x: torch.cat([x, x], axis),
        lambda x: x.split(1, axis),
        lambda x: x.select(axis, 1),
        lambda x: F.pad(x, (1, 0, 0, 2, 1, 1)),
        lambda x: F.linear(x, torch.ones(3, shape[-1])),
        lambda x: x @ torch.ones(*other.shape[:-2], shape[-1], 2),
    ]
    if pick.random() < 0.15:
        return lambda x: x.expand(3, *shape), other
    return pick.choice(functions), torch.randn(shape)


def test_an_operator_on_many_axes_is_done_on_four():
    for seed in range(80):
        (program,) = proven(ranks.with_fewer_axes, call_of(*of_many_axes(random.Random(seed))))
        assert all(len(step.writes[0].shape) <= 4 for step in program.steps if step.name != "reshape")


WINDOW = torch.hann_window(12)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: aten.stft.center(x, 16, 4, 12, WINDOW, return_complex=True),
        lambda x: aten.stft.default(x, 12, None, None, WINDOW, True, False, True),
        lambda x: aten._fft_r2c(x, [0, 1], 1, True),
        lambda x: torch.polar(x, x),
    ],
)
def test_a_spectrum_is_made_without_complex_arithmetic(function):
    (program,) = proven(complex_numbers.as_pairs, call_of(function, torch.randn(2, 40)))
    assert [step.name for step in program.steps if step.writes[0].dtype.is_complex] == ["view_as_complex"]


@pytest.mark.parametrize(
    "function",
    [
        lambda z: torch.istft(z, 12, 3, window=WINDOW),
        lambda z: torch.istft(z, 12, 4, window=WINDOW, normalized=True, length=30),
        lambda z: aten._fft_c2r(z, [2, 1], 2, 12),
        lambda z: z * z,
        lambda z: z / (2 + 1j),
        lambda z: z - 1,
        lambda z: z.transpose(0, 2),
        *(torch.abs, torch.angle, torch.imag),
    ],
)
def test_complex_numbers_are_pairs_of_floats(function):
    torch.manual_seed(0)
    (program,) = proven(complex_numbers.as_pairs, call_of(function, torch.randn(2, 7, 9, dtype=torch.cfloat)))
    assert program.steps[0].name == "view_as_real"


@pytest.mark.parametrize("layer", [torch.nn.LSTM, torch.nn.GRU])
def test_a_recurrent_layer_is_unrolled(layer):
    model = layer(3, 4, bidirectional=True).eval().requires_grad_(False)
    for program in proven(decomposing.decomposed, call_of(model, torch.randn(3, 2, 3))):
        assert any("sigmoid" in step.name for step in program.steps)


def test_every_written_form_is_for_an_operator_that_exists():
    assert all(hasattr(aten, name) or hasattr(torch.ops.torchvision, name) for name in WRITTEN)
