"""Convolution and max pooling, from their plainest kinds in two dimensions."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .linear import stretch, take
from .table import form, require

_CONVOLUTIONS = ("conv1d", "conv2d", "conv3d")
_MOST_GROUPS = 32  # that are convolved one by one


def _each(values: Any, axes: int) -> list[int]:
    """Return a setting for each axis, which PyTorch lets a caller give once for all."""
    values = values if isinstance(values, list | tuple) else [values]
    return list(values) * (axes // len(values))


def _convolve(x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    return getattr(F, f"conv{weight.ndim - 2}d")(x, weight, *rest)


def _padded(x: Tensor, widths: Sequence[tuple[int, int]], value: float = 0.0) -> Tensor:
    """`widths` are for the last axes, in their order."""
    flat = [width for pair in reversed(widths) for width in pair]
    return F.pad(x, flat, value=value) if any(flat) else x


@form("explicit padding", *_CONVOLUTIONS)
def _same(x: Tensor, weight: Tensor, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int) -> Tensor:
    require(isinstance(padding, str))
    sizes = zip(weight.shape[2:], _each(dilation, weight.ndim - 2), strict=True)
    reaches = [(size - 1) * gap * (padding == "same") for size, gap in sizes]
    return _convolve(
        _padded(x, [(one // 2, one - one // 2) for one in reaches]), weight, bias, stride, 0, dilation, groups
    )


@form("a batch of one", *_CONVOLUTIONS)
def _unbatched(x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    require(x.ndim < weight.ndim)
    return _convolve(x[None], weight, *rest).squeeze(0)


@form("a convolution in two dimensions", "conv1d")
def _lifted(x: Tensor, weight: Tensor, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int) -> Tensor:
    settings = [1, *_each(stride, 1)], [0, *_each(padding, 1)], [1, *_each(dilation, 1)]
    return F.conv2d(x.unsqueeze(2), weight.unsqueeze(2), bias, *settings, groups).squeeze(2)


@form("convolutions in two dimensions", "conv3d")
def _by_frames(x: Tensor, weight: Tensor, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int) -> Tensor:
    """The frames become the batch, and each step of the kernel through them is one convolution."""
    stride, padding, dilation = (_each(one, 3) for one in (stride, padding, dilation))
    batch, channels, _, height, width = x.shape
    frames = _padded(
        x.transpose(1, 2).reshape(batch, -1, channels, height * width), [(padding[0],) * 2, (0, 0), (0, 0)]
    )
    count = (frames.shape[1] - dilation[0] * (weight.shape[2] - 1) - 1) // stride[0] + 1
    terms = []
    for tap in range(weight.shape[2]):
        chosen = stretch(frames, 1, tap * dilation[0], count, stride[0]).reshape(-1, channels, height, width)
        terms.append(
            F.conv2d(chosen, weight[:, :, tap], None if tap else bias, stride[1:], padding[1:], dilation[1:], groups)
        )
    total = sum(terms[1:], terms[0])
    return total.reshape(batch, count, *total.shape[1:]).transpose(1, 2)


@form("a convolution for each group", *_CONVOLUTIONS)
def _by_groups(x: Tensor, weight: Tensor, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int) -> Tensor:
    require(1 < groups <= _MOST_GROUPS)
    biases = [None] * groups if bias is None else bias.chunk(groups)
    parts = [stretch(x, 1, group * weight.shape[1], weight.shape[1]) for group in range(groups)]
    return torch.cat(
        [_convolve(*own, stride, padding, dilation) for own in zip(parts, weight.chunk(groups), biases, strict=True)], 1
    )


@form("a plain convolution whose channels are interleaved", *(f"conv_transpose{axes}d" for axes in (1, 2, 3)))
def _subpixel(
    x: Tensor, weight: Tensor, bias: Any, stride: Any, padding: Any, extra: Any, groups: int, dilation: Any
) -> Tensor:
    """Each phase of the stride is a channel of its own, so no product has an inserted zero in it."""
    axes = weight.ndim - 2
    stride, padding, extra, dilation = (_each(one, axes) for one in (stride, padding, extra, dilation))
    reach = [(size - 1) * gap + 1 for size, gap in zip(weight.shape[2:], dilation, strict=True)]
    taps = [math.ceil(size / step) for size, step in zip(reach, stride, strict=True)]
    spread = weight.new_zeros(*weight.shape[:2], *(count * step for count, step in zip(taps, stride, strict=True)))
    places: Any = (..., *(slice(0, size, gap) for size, gap in zip(reach, dilation, strict=True)))
    spread[places] = weight
    channels = groups * weight.shape[1]
    # From (group, input, output, tap, phase, tap, phase...) to (group, output, phase..., input, tap...).
    split = spread.reshape(groups, -1, weight.shape[1], *itertools.chain(*zip(taps, stride, strict=True)))
    kernel = split.permute(0, 2, *range(4, 4 + 2 * axes, 2), 1, *range(3, 3 + 2 * axes, 2))
    kernel = kernel.reshape(channels * math.prod(stride), -1, *taps).flip(list(range(2, 2 + axes)))
    # The far end gets enough zeros to reach the output's padding too.
    beyond = [math.ceil(more / step) for more, step in zip(extra, stride, strict=True)]
    padded = _padded(x, [(count - 1, count - 1 + more) for count, more in zip(taps, beyond, strict=True)])
    biases = None if bias is None else bias.repeat_interleave(math.prod(stride))
    y = _convolve(padded, kernel, biases, 1, 0, 1, groups)
    sizes = y.shape[2:]
    if math.prod(stride) > 1:
        y = y.reshape(-1, *stride, *sizes).permute(
            0, *itertools.chain(*((1 + axes + one, 1 + one) for one in range(axes)))
        )
        y = y.reshape(-1, channels, *(size * step for size, step in zip(sizes, stride, strict=True)))
    for axis in range(axes):
        length = (x.shape[2 + axis] - 1) * stride[axis] + reach[axis] - 2 * padding[axis] + extra[axis]
        y = stretch(y, 2 + axis, padding[axis], length)
    return y


@form("a plain convolution", "convolution")
def _named(
    x: Tensor,
    weight: Tensor,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    extra: Any,
    groups: int,
) -> Any:
    if transposed:
        return _subpixel(x, weight, bias, stride, padding, extra, groups, dilation)
    return _convolve(x, weight, bias, stride, padding, dilation, groups)


def _max_pool_forms(axes: int) -> None:
    def settings(x: Tensor, size: Any, stride: Any, padding: Any, dilation: Any, ceil: bool) -> list[tuple[int, ...]]:
        """Return the window, stride, padding, dilation and number of results of each axis."""
        each = [_each(one, axes) for one in (size, stride or size, padding, dilation)]
        pooled = getattr(F, f"max_pool{axes}d")(torch.zeros(1, *x.shape[-axes:]), *each, ceil)
        return list(zip(*each, pooled.shape[1:], strict=True))

    @form("explicit padding and plain pooling", f"max_pool{axes}d")
    def plain(x: Tensor, *given: Any) -> Tensor:
        windows = settings(x, *given)
        require(all(gap == 1 for _, _, _, gap, _ in windows))
        x = _pooled(x, x.ndim - min(axes, 2), windows[-2:])
        if axes == 3:
            x = _pooled(x, x.ndim - 3, windows[:1])
        return x

    @form("a maximum of slices", f"max_pool{axes}d")
    def by_slices(x: Tensor, *given: Any) -> Tensor:
        for axis, window in enumerate(settings(x, *given), x.ndim - axes):
            first, *others = (take(x, axis, places) for places in _taps(x.shape[axis], *window))
            x = first
            for other in others:
                x = torch.maximum(x, other)
        return x

    @form("a maximum of slices", f"max_pool{axes}d_with_indices")
    def with_indices(x: Tensor, *given: Any) -> tuple[Tensor, Tensor]:
        """The last axis goes first, so that of equal values the first one wins, as in PyTorch."""
        indices = torch.arange(x.shape[-axes:].numel(), dtype=torch.int32).reshape(x.shape[-axes:])
        indices = indices.reshape(*[1] * (x.ndim - axes), *indices.shape)
        for axis, window in reversed(list(enumerate(settings(x, *given), x.ndim - axes))):
            taps = [(take(x, axis, places), take(indices, axis, places)) for places in _taps(x.shape[axis], *window)]
            x, indices = taps[0]
            for values, own in taps[1:]:
                indices = indices + (values > x).to(torch.int32) * (own - indices)
                x = torch.maximum(x, values)
        return x, indices.expand(x.shape).to(torch.int64)


def _pooled(x: Tensor, first: int, windows: Sequence[tuple[int, ...]]) -> Tensor:
    """Pool one axis or two, from `first` on, with no setting but the window and the stride."""
    lead, rest = x.shape[:first], x.shape[first + len(windows) :]
    windows = [*windows, (1, 1, 0, 1, rest.numel())][:2]
    planes = x if x.ndim == 4 and first == 2 else x.reshape(1, lead.numel(), x.shape[first], -1)
    widths = [
        (before, max((count - 1) * step + size - before - length, 0))
        for (size, step, before, _, count), length in zip(windows, planes.shape[2:], strict=True)
    ]
    y = F.max_pool2d(_padded(planes, widths, -math.inf), [one[0] for one in windows], [one[1] for one in windows])
    return y if planes is x else y.reshape(*lead, *y.shape[2 : 2 + x.ndim - first - len(rest)], *rest)


def _taps(length: int, size: int, stride: int, padding: int, gap: int, count: int) -> list[list[int]]:
    """Return the places that each tap of a window reads. One outside the tensor reads the window's first instead."""
    places = torch.arange(count)[:, None] * stride - padding + torch.arange(size) * gap
    inside = (places >= 0) & (places < length)
    return places.where(inside, places.gather(1, inside.int().argmax(1, keepdim=True))).T.tolist()


for _axes in (1, 2, 3):
    _max_pool_forms(_axes)
