"""Seeded inputs that are never constant."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F

from ..model.flat import Tensors

INTEGERS = 10  # generated integers lie in [0, 10)
_UNLIKE = 30  # columns whose sizes differ by this factor are in different units
MARK = 1e30  # from here on, values such as infinities and finfo.min are marks, not measurements


def _generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(7919 + seed)


def field(shape: Sequence[int], generator: torch.Generator) -> torch.Tensor:
    """Smooth structure plus noise, of deviation near 1.

    White noise alone averages out in pooling, so that a deep model returns much the same for every input.
    """
    noise = torch.randn(tuple(shape), generator=generator)
    if len(shape) < 3 or not noise.numel():
        return noise
    planes = math.prod(shape[:-2])
    height = shape[-2]
    width = shape[-1]
    smooth = torch.zeros(planes, 1, height, width)
    for cells, weight in ((2, 0.8), (5, 0.7), (17, 0.5)):
        coarse = torch.randn(planes, 1, min(cells, height), min(cells, width), generator=generator)
        smooth += weight * F.interpolate(coarse, (height, width), mode="bilinear", align_corners=True)
    return smooth.reshape(tuple(shape)) + 0.4 * noise


def is_float(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def is_placeholder(tensor: torch.Tensor) -> bool:
    """Floats that are all the same, as in an example made by torch.zeros or torch.ones."""
    return is_float(tensor) and tensor.numel() > 0 and bool((tensor == tensor.flatten()[0]).all())


def is_binary(tensor: torch.Tensor) -> bool:
    return bool(((tensor == 0) | (tensor == 1)).all())


def is_named_mask(name: str) -> bool:
    return "mask" in name.lower()


def padded_positions(names: Sequence[str], arrays: Sequence[np.ndarray]) -> np.ndarray | None:
    """From the first mask of a batch of sequences that has any padding, at either end."""
    for name, mask in zip(names, arrays, strict=True):
        if is_named_mask(name) and mask.ndim == 2 and mask.size and np.isin(mask, (0, 1)).all():
            padded = mask == ("pad" in name.lower())  # `attention_mask` marks what counts, and `padding_mask` the rest
            if padded.any() and not padded.all(axis=1).any() and np.diff(padded, axis=1).sum(axis=1).max() <= 1:
                return np.asarray(padded)
    return None


def generate(
    shapes: Sequence[tuple[Sequence[int], torch.dtype]], seed: int, unit_range: bool = False, integers: int = INTEGERS
) -> Tensors:
    generator = _generator(seed)
    tensors = []
    for shape, dtype in shapes:
        if dtype.is_floating_point:
            values = field(shape, generator)
            tensors.append((torch.sigmoid(1.5 * values) if unit_range else values).to(dtype))
        else:
            top = {torch.bool: 2, torch.uint8: 256}.get(dtype, integers)
            tensors.append(torch.randint(top, tuple(shape), generator=generator).to(dtype))
    return tuple(tensors)


def vary(tensors: Tensors, seed: int, afresh: bool = False) -> Tensors:
    """Another input like the given one, or `afresh` with only its range. Integers stay: the probes vary those."""
    generator = _generator(seed)
    return tuple(_vary_by_unit(t, generator, afresh) if is_float(t) else t for t in tensors)


def shrink(tensors: Tensors, seed: int) -> Tensors:
    """A timid variation: each float moves a little towards zero, and whole numbers, which may be codes, stay."""
    generator = _generator(seed)
    return tuple(
        torch.where(t == t.round(), t, t * (1 - 0.2 * torch.rand(t.shape, generator=generator)).to(t.dtype))
        if t.is_floating_point()
        else t
        for t in tensors
    )


def redraw_integers(tensors: Tensors, seed: int) -> Tensors:
    """Return the input with other integers and truth values, each within its tensor's range."""
    generator = _generator(seed)

    def redrawn(tensor: torch.Tensor) -> torch.Tensor:
        low = int(tensor.min())
        high = min(int(tensor.max()), 2**62)
        return torch.randint(min(low, high), high + 1, tensor.shape, generator=generator).to(tensor.dtype)

    return tuple(tensor if is_float(tensor) or not tensor.numel() else redrawn(tensor) for tensor in tensors)


def integers_of(tensors: Tensors) -> Tensors:
    return tuple(t for t in tensors if not is_float(t))


def count_up(tensors: Tensors, step: int) -> Tensors:
    """With `step` added to the integers, as to a position. What looks like a mask stays."""

    def counts(tensor: torch.Tensor) -> bool:
        binary = tensor.numel() > 1 and is_binary(tensor)
        return not (is_float(tensor) or tensor.dtype in (torch.bool, torch.uint8) or binary)

    return tuple(t + step if counts(t) else t for t in tensors)


def _vary_by_unit(tensor: torch.Tensor, generator: torch.Generator, afresh: bool) -> torch.Tensor:
    """Columns of very different sizes, as an age beside an income or a score beside a box, each keep their own."""
    if tensor.ndim and tensor.numel():
        size = tensor.abs().double().reshape(-1, tensor.shape[-1])
        peaks = torch.where(size < MARK, size, 0).amax(0)
        ranked = peaks[peaks > 0].sort().values
        gaps = (ranked[1:] >= _UNLIKE * ranked[:-1]) & (ranked[1:] >= 10)
        if gaps.any():
            large = peaks >= ranked[1:][gaps][0]
            varied = tensor.clone()
            for columns in (large, ~large):
                varied[..., columns] = _vary_by_unit(tensor[..., columns], generator, afresh)
            return varied
    return _vary(tensor, generator, afresh)


def _vary(tensor: torch.Tensor, generator: torch.Generator, afresh: bool) -> torch.Tensor:
    noise = field(tensor.shape, generator)
    if tensor.is_complex():
        return tensor * (1 + 0.5 * noise)
    values = tensor.double()
    free = values.abs() < MARK
    if not free.any():
        return tensor
    low = values[free].min()
    high = values[free].max()
    if low == high:  # all zeros or all ones: a placeholder, so only the sign is kept
        changed = values * torch.exp(0.5 * noise) if low else 0.5 * noise.double()
    elif afresh:
        changed = low + (high - low) * torch.sigmoid(3 * noise.double())
    else:
        changed = values + 0.7 * values[free].std() * noise
        # Reflected into the example's range, where logarithms and grids stay valid.
        span = high - low
        changed = high - ((changed - low) % (2 * span) - span).abs()
    return torch.where(free, changed, values).to(tensor.dtype)


def nudge(tensors: Tensors, seed: int, size: float = 1e-5) -> Tensors:
    """The same input but for its last digits: as far as rounding in a converted model moves things."""
    generator = _generator(seed)
    return tuple(
        t * (1 + size * torch.randn(t.shape, generator=generator)).to(t.dtype) if t.is_floating_point() else t
        for t in tensors
    )


def resize(tensor: torch.Tensor, axis: int, size: int) -> torch.Tensor:
    """Another length along an axis, made of the tensor's own values. Tensors of one length get the same order."""
    length = tensor.shape[axis]
    # In no period, since a mean over whole periods is the same at any length.
    drawn = torch.randint(length, (max(size - length, 0),), generator=_generator(0))
    return tensor.index_select(axis, torch.cat([torch.arange(min(size, length)), drawn]))
