"""Operators that read at places which the data chooses. Each becomes gathers of whole rows from one table."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .linear import stretch
from .table import form, require

_BILINEAR, _NEAREST = 0, 1  # grid_sample's modes
_ZEROS, _BORDER, _REFLECTION = 0, 1, 2  # its padding
_EXACT = 1 << 24  # the whole numbers that float32 holds


def _rows(table: Tensor, places: Tensor) -> Tensor:
    return table.index_select(0, places.reshape(-1).to(torch.int32))


def _sample(images: Tensor, image: Tensor, ys: Tensor, xs: Tensor, weights: Tensor | None = None) -> Tensor:
    """Return a row of channels for each place, interpolated between its four pixels. Outside an image are zeros."""
    count, channels, height, width = images.shape
    require(count * (height + 3) * (width + 3) <= _EXACT)
    # With a border of zeros, and one more at the far side, no corner needs a test of its own.
    table = F.pad(images, (1, 2, 1, 2)).permute(0, 2, 3, 1).reshape(-1, channels)
    ys, xs = ys.clamp(-1.0, float(height)), xs.clamp(-1.0, float(width))
    top, left = ys.floor(), xs.floor()
    corner = (image * float(height + 3) + top + 1.0) * float(width + 3) + left + 1.0
    down, right = (ys - top).expand(corner.shape).reshape(-1, 1), (xs - left).expand(corner.shape).reshape(-1, 1)
    a, b, c, d = (_rows(table, corner + float(offset)) for offset in (0, 1, width + 3, width + 4))
    upper, lower = a + (b - a) * right, c + (d - c) * right
    rows = upper + (lower - upper) * down
    return rows if weights is None else rows * weights.expand(corner.shape).reshape(-1, 1)


@form("gathers of rows", "grid_sampler", "grid_sampler_2d")
def _grid_sample(images: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    require(images.ndim == 4 and mode in (_BILINEAR, _NEAREST))
    count = images.shape[0]
    places = []
    for axis, size in ((1, images.shape[2]), (0, images.shape[3])):
        span = float(size - 1 if align_corners else size)
        place = (stretch(grid, 3, axis, 1).reshape(count, -1) + 1.0) * (span / 2)
        if padding == _REFLECTION and span:
            place = span - (place - (place / (2 * span)).floor() * (2 * span) - span).abs()
        place = place if align_corners else place - 0.5
        place = place if padding == _ZEROS else place.clamp(0.0, size - 1.0)
        places.append(place.round() if mode == _NEAREST else place)
    rows = _sample(images, torch.arange(float(count))[:, None], *places)
    return rows.reshape(*grid.shape[:3], -1).permute(0, 3, 1, 2)


@form("gathers of rows and a product", "deform_conv2d")
def _deformable(x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *settings: Any) -> Tensor:
    stride_y, stride_x, pad_y, pad_x, gap_y, gap_x, groups, offset_groups, has_mask = settings
    batch, channels = x.shape[:2]
    taps = weight.shape[2] * weight.shape[3]
    height, width = offset.shape[2:]
    count = batch * offset_groups
    rows, columns, tap_y, tap_x = torch.meshgrid(*map(torch.arange, (height, width, *weight.shape[2:])), indexing="ij")
    offsets = offset.reshape(count, taps, 2, height * width).permute(0, 3, 1, 2)
    ys = stretch(offsets, 3, 0, 1).reshape(count, -1) + (rows * stride_y + tap_y * gap_y - pad_y).flatten().float()
    xs = stretch(offsets, 3, 1, 1).reshape(count, -1) + (columns * stride_x + tap_x * gap_x - pad_x).flatten().float()
    weights = mask.reshape(count, taps, -1).transpose(1, 2).reshape(count, -1) if has_mask else None
    sampled = _sample(x.reshape(count, -1, *x.shape[2:]), torch.arange(float(count))[:, None], ys, xs, weights)
    sampled = sampled.reshape(batch, offset_groups, height * width * taps, -1).permute(0, 1, 3, 2)
    y = F.conv2d(
        sampled.reshape(batch, channels, -1, taps), weight.reshape(*weight.shape[:2], 1, taps), bias, groups=groups
    )
    return y.reshape(batch, -1, height, width)


@form("gathers of rows", "roi_align")
def _roi_align(x: Tensor, rois: Tensor, scale: float, height: int, width: int, ratio: int, aligned: bool) -> Tensor:
    require(ratio > 0)
    places, weights = [], []
    for axis, bins in ((2, height), (1, width)):
        start, length = _extent(rois, axis, scale, aligned)
        place = start + length * ((torch.arange(bins * ratio) + 0.5) / (bins * ratio))
        size = x.shape[4 - axis]
        weights.append(((place >= -1.0) & (place <= float(size))).to(x.dtype))
        places.append(place.clamp(0.0, size - 1.0))
    image = stretch(rois, 1, 0, 1)[:, None]
    rows = _sample(x, image, places[0][:, :, None], places[1][:, None], weights[0][:, :, None] * weights[1][:, None])
    samples = rows.reshape(len(rois), height * ratio, width * ratio, -1).permute(0, 3, 1, 2)
    return F.avg_pool2d(samples, ratio) if ratio > 1 else samples


def _extent(rois: Tensor, axis: int, scale: float, aligned: bool) -> tuple[Tensor, Tensor]:
    """Return where each region starts along an axis, and how long it is."""
    start, end = (stretch(rois, 1, column, 1) * scale - 0.5 * aligned for column in (axis, axis + 2))
    return start, end - start if aligned else (end - start).clamp(min=1.0)


@form("a matrix for each region and axis", "roi_align")
def _adaptive_roi_align(
    x: Tensor, rois: Tensor, scale: float, height: int, width: int, ratio: int, aligned: bool
) -> Tensor:
    """A bin has a sample for about each pixel. They are half a pixel apart or more, so few lie in an image."""
    require(ratio <= 0)
    matrices = []
    for axis, bins in ((2, height), (1, width)):
        start, length = _extent(rois, axis, scale, aligned)
        size = x.shape[4 - axis]
        count = (length / float(bins)).ceil()[:, None]
        gap = (length / float(bins))[:, None] / count.clamp(min=1.0)
        origin = (start + length / float(bins) * torch.arange(float(bins)))[:, :, None] + gap * 0.5
        number = ((-1.0 - origin) / gap.clamp(min=0.5)).floor().clamp(min=0.0) + torch.arange(2.0 * size + 5)
        place = origin + gap * number
        counts = ((place >= -1.0) & (place <= float(size)) & (number < count)).to(x.dtype) / count.clamp(min=1.0)
        hats = (1.0 - (place.clamp(0.0, size - 1.0)[..., None] - torch.arange(float(size))).abs()).relu()
        matrices.append((hats * counts[..., None]).sum(2)[:, None])
    images = x if len(x) == 1 else _rows(x, stretch(rois, 1, 0, 1))
    return matrices[0] @ images @ matrices[1].transpose(2, 3)


def _flat_places(indices: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
    """Return places in the merged axes. An index may count from the end."""
    total: Any = None
    for index, size in zip(indices, sizes, strict=True):
        index = index.to(torch.int32)
        index = index + (index < 0).to(torch.int32) * size
        total = index if total is None else total * size + index
    return total


@form("a gather of rows", "index", "_unsafe_index")
def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    given = [index for index in indices if index is not None]
    require(all(index.dtype is not torch.bool for index in given))
    if axes != list(range(axes[0], axes[-1] + 1)):  # PyTorch then puts the indexed axes first
        return _index(x.permute(*axes, *(axis for axis in range(x.ndim) if axis not in axes)), given)
    before, after = x.shape[: axes[0]], x.shape[axes[-1] + 1 :]
    places = _flat_places(given, x.shape[axes[0] : axes[-1] + 1])
    rows = x.reshape(before.numel(), -1, after.numel()).index_select(1, places.reshape(-1))
    return rows.reshape(*before, *places.shape, *after)


@form("a gather of single values", "gather")
def _gather(x: Tensor, axis: int, index: Tensor, **_: Any) -> Tensor:
    axis %= x.ndim
    positions = torch.arange(x.numel(), dtype=torch.int32).reshape(x.shape)
    starts = positions[tuple(slice(1 if one == axis else size) for one, size in enumerate(index.shape))]
    return _rows(x.reshape(-1), index.to(torch.int32) * math.prod(x.shape[axis + 1 :]) + starts).reshape(index.shape)


@form("a gather of rows", "embedding")
def _embedding(table: Tensor, index: Tensor, *_: Any) -> Tensor:
    return _rows(table, index).reshape(*index.shape, -1)


@form("a product with a one-hot matrix", "index_select")
def _one_hot(x: Tensor, axis: int, index: Tensor) -> Tensor:
    require(x.is_floating_point() and index.numel() * x.shape[axis] <= _EXACT)
    matrix = (1.0 - (index.to(x.dtype).reshape(-1, 1) - torch.arange(float(x.shape[axis]))).abs()).relu()
    return (x.transpose(axis, -1) @ matrix.transpose(0, 1)).transpose(axis, -1)
