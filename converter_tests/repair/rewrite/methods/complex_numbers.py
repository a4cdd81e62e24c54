"""Complex tensors as pairs of floats. Where two such forms meet, no complex tensor is left between them."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tag, Tensor
from torch.utils import _pytree as pytree

from ..calls import Formula, StepCall
from .linear import stretch
from .table import require

aten = torch.ops.aten
Pair = tuple[Any, Any]
_LONGEST = 4096  # a transform that is written as a matrix


def as_pairs(call: StepCall) -> Iterator[tuple[str, Formula]]:
    tensors = [leaf for leaf in pytree.tree_leaves((call.args, call.results[0])) if isinstance(leaf, Tensor)]
    require(any(tensor.is_complex() for tensor in tensors))
    op: Any = call.step.op
    name = call.step.name
    if name in _TRANSFORMS:
        yield "a product with the transform's own matrix", _TRANSFORMS[name]
    elif name in _ARITHMETIC:
        yield "real and imaginary parts", _ARITHMETIC[name]
    elif call.result.is_complex() and Tag.pointwise not in op.tags and len(call.step.results) == 1:
        yield "real and imaginary parts", lambda *args, **kwargs: _on_each_part(op, args, kwargs)


def _parts(z: Any) -> Pair:
    if not isinstance(z, Tensor):
        return z.real, z.imag
    if not z.is_complex():
        return z, torch.zeros_like(z)
    pairs = torch.view_as_real(z.resolve_conj())
    return pairs.select(-1, 0), pairs.select(-1, 1)


def _joined(real: Tensor, imaginary: Tensor) -> Tensor:
    shape = torch.broadcast_shapes(real.shape, imaginary.shape)
    return _complex(torch.stack([real.expand(shape), imaginary.expand(shape)], -1))


def _complex(pairs: Tensor) -> Tensor:
    return torch.view_as_complex(pairs.contiguous())


def _on_each_part(op: Any, args: Sequence[Any], kwargs: Any) -> Tensor:
    """For an operator that only moves or adds values."""

    def part(place: int) -> Any:
        return pytree.tree_map_only(Tensor, lambda z: _parts(z)[place] if z.is_complex() else z, args)

    return _joined(op(*part(0), **kwargs), op(*part(1), **kwargs))


def _product(a: Any, b: Any) -> Tensor:
    (p, q), (r, s) = _parts(a), _parts(b)
    return _joined(p * r - q * s, q * r + p * s)


def _quotient(a: Any, b: Any) -> Tensor:
    (p, q), (r, s) = _parts(a), _parts(b)
    power = r * r + s * s
    return _joined((p * r + q * s) / power, (q * r - p * s) / power)


def _sum(a: Any, b: Any, alpha: Any = 1) -> Tensor:
    (p, q), (r, s) = _parts(a), _parts(b)
    return _joined(p + r * float(alpha), q + s * float(alpha))


def _magnitude(z: Tensor) -> Tensor:
    real, imaginary = _parts(z)
    return (real * real + imaginary * imaginary).sqrt()


def _polar(length: Tensor, angle: Tensor) -> Tensor:
    return _joined(length * angle.cos(), length * angle.sin())


def _conjugate(z: Tensor) -> Tensor:
    return _joined(_parts(z)[0], _parts(z)[1] * -1.0)


_ARITHMETIC: dict[str, Formula] = {
    "abs": _magnitude,
    "add": _sum,
    "angle": lambda z: torch.atan2(*_parts(z)[::-1]),
    "complex": _joined,
    "div": _quotient,
    "exp": lambda z: _polar(_parts(z)[0].exp(), _parts(z)[1]),
    "imag": lambda z: _parts(z)[1],
    "mul": _product,
    "neg": lambda z: _product(z, -1.0),
    "polar": _polar,
    "real": lambda z: _parts(z)[0],
    "sub": lambda a, b, alpha=1: _sum(a, b, -alpha),
    "to": lambda x, *_: _joined(*_parts(x)),
    **dict.fromkeys(("conj", "_conj", "conj_physical", "_conj_physical"), _conjugate),
}


def _along(transform: Any, x: Tensor, axis: int) -> Tensor:
    """Apply a transform of rows along an axis, as a product with the matrix that it makes of the identity."""
    size = x.shape[axis]
    require(size <= _LONGEST)
    is_complex = x.is_complex()
    impulses = _complex(torch.eye(2 * size).reshape(-1, size, 2)) if is_complex else torch.eye(size)
    responses = transform(impulses)
    last = x.ndim - 1
    axis %= x.ndim
    lines = torch.view_as_real(x) if is_complex else x
    lines = lines if axis == last else lines.transpose(axis, last)
    matrix = torch.view_as_real(responses) if responses.is_complex() else responses
    y = F.linear(lines.flatten(last), matrix.flatten(1).T).unflatten(last, matrix.shape[1:])
    y = y if axis == last else y.transpose(axis, last)
    return _complex(y) if responses.is_complex() else y


def _complex_to_complex(x: Tensor, axes: Sequence[int], scaling: int, is_forward: bool) -> Tensor:
    for axis in axes:
        x = _along(lambda rows: aten._fft_c2c(rows, [1], scaling, is_forward), x, axis)
    return x


def _real_to_complex(x: Tensor, axes: Sequence[int], scaling: int, is_one_sided: bool) -> Tensor:
    x = _along(lambda rows: aten._fft_r2c(rows, [1], scaling, is_one_sided), x, axes[-1])
    return _complex_to_complex(x, axes[:-1], scaling, True)


def _complex_to_real(x: Tensor, axes: Sequence[int], scaling: int, size: int) -> Tensor:
    x = _complex_to_complex(x, axes[:-1], scaling, False)
    return _along(lambda rows: aten._fft_c2r(rows, [1], scaling, size), x, axes[-1])


def _stft(x: Tensor, size: int, hop: int | None, length: Any, window: Any, *rest: Any) -> Tensor:
    """A strided convolution, whose kernel is the transform of each impulse."""
    require(not x.is_complex() and size <= _LONGEST)
    signals = x.reshape(-1, 1, x.shape[-1])
    if isinstance(rest[1], str):  # the overload that pads
        is_centred, mode, *rest = rest  # type: ignore[assignment]
        signals = F.pad(signals, (size // 2, size // 2), mode) if is_centred else signals
    responses = aten.stft.default(torch.eye(size), size, size, length, window, rest[0], rest[1], True)
    kernel = torch.view_as_real(responses).reshape(size, 1, -1).permute(2, 1, 0)
    y = F.conv1d(signals, kernel, stride=hop or size // 4)
    return _complex(y.reshape(*x.shape[:-1], -1, 2, y.shape[-1]).transpose(-2, -1))


def _istft(
    z: Tensor,
    size: int,
    hop: int | None,
    own: Any,
    window: Any,
    is_centred: bool,
    is_normalised: bool,
    is_one_sided: Any,
    length: int | None,
    is_complex: bool,
) -> Tensor:
    """Each frame's inverse transform, added where frames overlap and divided by the window's power there."""
    bins, frames = z.shape[-2:]
    require(not is_complex and bins == size // 2 + 1 and size <= _LONGEST)
    hop = hop or size // 4
    window = torch.ones(own or size) if window is None else window
    window = F.pad(window, ((size - len(window)) // 2, (size - len(window) + 1) // 2))
    impulses = _complex(torch.eye(2 * bins).reshape(-1, bins, 2))
    kernel = torch.fft.irfft(impulses, size, norm="ortho" if is_normalised else None) * window
    spectra = torch.view_as_real(z).transpose(-2, -1).reshape(-1, 2 * bins, frames)
    signals = F.conv_transpose1d(spectra, kernel[:, None], stride=hop)
    power = F.conv_transpose1d(torch.ones(1, 1, frames), window.square()[None, None], stride=hop)
    start = size // 2 * is_centred
    count = min(length or signals.shape[-1] - 2 * start, signals.shape[-1] - start)
    y = stretch(signals, 2, start, count) * stretch(power, 2, start, count).reciprocal()
    return (F.pad(y, (0, length - count)) if length and length > count else y).reshape(*z.shape[:-2], -1)


_TRANSFORMS: dict[str, Formula] = {
    "_fft_c2c": _complex_to_complex,
    "_fft_r2c": _real_to_complex,
    "_fft_c2r": _complex_to_real,
    "stft": _stft,
    "istft": _istft,
}
