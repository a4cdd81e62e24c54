"""Arithmetic that is written with simpler arithmetic, where PyTorch has no such form or a slow one."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .linear import stretch, take
from .table import form, require

_WORDS = "simpler arithmetic"
# erf(x) is tanh(x * P(x * x)), to within 7e-8. They are a least-squares fit on [0, 4], past which it is 1 in float32.
_ERF = (1.12837979, 0.102764697, -1.82487127e-4, -6.27446608e-4, 9.03937922e-5, -6.10192582e-6, 1.6590054e-7)
_MOST_FACTORS = 8


def _step(condition: Tensor, like: Tensor) -> Tensor:
    return condition.to(like.dtype)


@form(_WORDS, "add")
def _add(a: Tensor, b: Any, alpha: Any = 1) -> Tensor:
    require(alpha != 1)
    return a + b * alpha


@form("a product and a sum", "sub")
def _sub(a: Tensor, b: Any, alpha: Any = 1) -> Tensor:
    return a + b * -alpha


@form("a product and a sum", "rsub")
def _rsub(a: Tensor, b: Any, alpha: Any = 1) -> Tensor:
    return a * -alpha + b


@form("a product", "neg")
def _neg(x: Tensor) -> Tensor:
    return x * -1


@form("products", "pow")
def _pow(x: Tensor, exponent: Any) -> Tensor:
    require(isinstance(exponent, int | float) and 0 < abs(exponent) <= _MOST_FACTORS and (2 * exponent) % 1 == 0)
    factors = [x] * int(abs(exponent)) + ([x.sqrt()] if exponent % 1 else [])
    product = math.prod(factors[1:], start=factors[0])
    return product if exponent > 0 else product.reciprocal()


@form(_WORDS, "erf")
def _erf(x: Tensor) -> Tensor:
    x = x.clamp(-4.0, 4.0)
    square = x * x
    series = square * _ERF[-1] + _ERF[-2]
    for coefficient in _ERF[-3::-1]:
        series = series * square + coefficient
    return (x * series).tanh()


@form(_WORDS, "gelu")
def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return x * (x * (x * x * 0.044715 + 1.0) * (2 * math.sqrt(2 / math.pi))).sigmoid()
    return x * ((x * math.sqrt(0.5)).erf() * 0.5 + 0.5)


@form(_WORDS, "elu")
def _elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    return x.relu() * float(scale) + ((x.clamp(max=0.0) * float(input_scale)).exp() - 1.0) * float(alpha * scale)


@form(_WORDS, "softplus")
def _softplus(x: Tensor, beta: float, threshold: float) -> Tensor:
    return x.relu() + (x.abs() * -float(beta)).exp().log1p() / float(beta)


@form(_WORDS, "log_sigmoid")
def _log_sigmoid(x: Tensor) -> Tensor:
    return F.softplus(x * -1.0) * -1.0


@form(_WORDS, "sinh")
def _sinh(x: Tensor) -> Tensor:
    return x.tanh() * x.cosh()


@form(_WORDS, "cosh")
def _cosh(x: Tensor) -> Tensor:
    return (x.exp() + (x * -1.0).exp()) * 0.5


@form(_WORDS, "tan")
def _tan(x: Tensor) -> Tensor:
    return x.sin() / x.cos()


@form(_WORDS, "atan")
def _atan(x: Tensor) -> Tensor:
    return torch.atan2(x, torch.ones([1] * x.ndim))


@form(_WORDS, "log2")
def _log2(x: Tensor) -> Tensor:
    return x.log() / math.log(2)


@form(_WORDS, "log10")
def _log10(x: Tensor) -> Tensor:
    return x.log() / math.log(10)


@form(_WORDS, "logsumexp")
def _logsumexp(x: Tensor, axes: list[int], keepdim: bool) -> Tensor:
    return (x - x.amax(axes, keepdim=True)).exp().sum(axes, keepdim).log() + x.amax(axes, keepdim)


@form(_WORDS, "log1p")
def _log1p(x: Tensor) -> Tensor:
    return (x + 1.0).log()


@form(_WORDS, "expm1")
def _expm1(x: Tensor) -> Tensor:
    return x.exp() - 1.0


@form(_WORDS, "ceil")
def _ceil(x: Tensor) -> Tensor:
    return (x * -1.0).floor() * -1.0


@form(_WORDS, "sign", "sgn")
def _sign(x: Tensor) -> Tensor:
    return _step(x > 0, x) - _step(x < 0, x)


@form(_WORDS, "trunc")
def _trunc(x: Tensor) -> Tensor:
    return x.abs().floor() * x.sign()


@form(_WORDS, "atan2")
def _atan2(y: Tensor, x: Tensor) -> Tensor:
    """Two halvings of the angle bring it within 22.5 degrees of the axis, where its series is short."""
    length = (x * x + y * y).sqrt()
    tangent = y.abs() / (length + x.abs()).clamp(min=1e-30)
    tangent = tangent / ((tangent * tangent + 1.0).sqrt() + 1.0)
    square = tangent * tangent
    series = square * (1 / 17) - 1 / 15
    for power in range(13, 0, -2):
        series = series * square + (-1) ** (power // 2) / power
    angle = series * tangent * 4.0
    angle = angle + _step(x < 0, x) * (angle * -2.0 + math.pi)
    return angle * (_step(y < 0, x) * -2.0 + 1.0)


@form(_WORDS, "div")
def _div(a: Tensor, b: Any, rounding_mode: str | None = None) -> Tensor:
    require(rounding_mode)
    if rounding_mode == "floor":
        return (a / b).floor() if a.is_floating_point() else torch.floor_divide(a, b)
    return (a / b).trunc().to(torch.result_type(a, b))


@form("a division of floats", "floor_divide")
def _floor_divide(a: Tensor, b: Any) -> Tensor:
    """It is exact for integers of up to 24 bits."""
    return (a.float() / (b.float() if isinstance(b, Tensor) else float(b))).floor().to(a.dtype)


@form(_WORDS, "remainder")
def _remainder(a: Tensor, b: Any) -> Tensor:
    return a - torch.floor_divide(a, b) * b


@form(_WORDS, "logical_not")
def _not(x: Tensor) -> Tensor:
    return ~x.bool()


@form(_WORDS, "logical_and")
def _and(a: Tensor, b: Tensor) -> Tensor:
    return a.bool() & b.bool()


@form(_WORDS, "logical_or")
def _or(a: Tensor, b: Tensor) -> Tensor:
    return a.bool() | b.bool()


@form("the top values, as many as there are", "sort")
def _sort(x: Tensor, axis: int = -1, is_descending: bool = False, **named: Any) -> tuple[Tensor, Tensor]:
    """The overload that may be stable takes its arguments by name."""
    axis, is_descending = named.get("dim", axis), named.get("descending", is_descending)
    values, indices = (x if is_descending else x * -1).topk(x.shape[axis], axis)
    return values if is_descending else values * -1, indices


@form("the top values, as many as there are", "argsort")
def _argsort(*args: Any, **named: Any) -> Any:
    return _sort(*args, **named)[1]


@form("a maximum", "any")
def _any(x: Tensor, axes: Any = (), keepdim: bool = False) -> Tensor:
    return x.bool().float().amax(() if axes is None else axes, keepdim) > 0


@form("a minimum", "all")
def _all(x: Tensor, axes: Any = (), keepdim: bool = False) -> Tensor:
    return x.bool().float().amin(() if axes is None else axes, keepdim) > 0


@form("a product with ones", "expand")
def _expand(x: Tensor, sizes: Sequence[int], **_: Any) -> Tensor:
    own = [1] * (len(sizes) - x.ndim) + list(x.shape)
    ones = torch.ones([max(size, 1) if have == 1 else 1 for size, have in zip(sizes, own, strict=True)], dtype=x.dtype)
    return x.reshape(own) & ones if x.dtype is torch.bool else x.reshape(own) * ones


@form("slices and a concatenation", "pad")
def _pad(x: Tensor, widths: Sequence[int], mode: str, value: float | None) -> Tensor:
    require(mode == "constant")
    return _constant_pad(x, widths, value or 0)


@form("slices and a concatenation", "constant_pad_nd")
def _constant_pad(x: Tensor, widths: Sequence[int], value: float) -> Tensor:
    for back, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True), 1):
        axis = x.ndim - back
        x = stretch(x, axis, max(-before, 0), x.shape[axis] + min(before, 0) + min(after, 0))
        borders = [
            torch.full((*x.shape[:axis], max(width, 0), *x.shape[axis + 1 :]), value, dtype=x.dtype)
            for width in (before, after)
        ]
        parts = [part for part in (borders[0], x, borders[1]) if part.shape[axis]]
        x = torch.cat(parts, axis) if len(parts) > 1 else x
    return x


@form("slices and a concatenation", "slice_scatter")
def _slice_scatter(x: Tensor, values: Tensor, axis: int, start: int | None, end: int | None, step: int) -> Tensor:
    size = x.shape[axis]
    written = range(size)[start:end:step]
    if step > 1:
        places = [size + written.index(place) if place in written else place for place in range(size)]
        return take(torch.cat([x, values], axis), axis % x.ndim, places)
    before = [stretch(x, axis, 0, written.start)] if written.start else []
    after = [stretch(x, axis, written.stop, size - written.stop)] if written.stop < size else []
    return torch.cat([*before, values, *after], axis) if before or after else values


@form("slices and a concatenation", "select_scatter")
def _select_scatter(x: Tensor, values: Tensor, axis: int, index: int) -> Tensor:
    index %= x.shape[axis]
    return _slice_scatter(x, values.unsqueeze(axis), axis, index, index + 1, 1)


@form("a product and a sum", "batch_norm")
def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *rest: Any) -> Tensor:
    require(not training)
    scale = (1 if weight is None else weight) / (variance + rest[1]).sqrt()
    shift = (0 if bias is None else bias) - mean * scale
    shape = (1, -1, *[1] * (x.ndim - 2))
    return x * scale.reshape(shape) + shift.reshape(shape)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Sequence[int]) -> Tensor:
    x = x if weight is None else x * weight.reshape(shape)
    return x if bias is None else x + bias.reshape(shape)


def _standardised(x: Tensor, axes: list[int], epsilon: float) -> Tensor:
    centred = x - x.mean(axes, keepdim=True)
    return centred * ((centred * centred).mean(axes, keepdim=True) + epsilon).rsqrt()


@form(_WORDS, "layer_norm")
def _layer_norm(x: Tensor, shape: Sequence[int], weight: Any, bias: Any, epsilon: float, *_: Any) -> Tensor:
    return _affine(_standardised(x, list(range(x.ndim - len(shape), x.ndim)), epsilon), weight, bias, shape)


@form(_WORDS, "group_norm")
def _group_norm(x: Tensor, groups: int, weight: Any, bias: Any, epsilon: float, *_: Any) -> Tensor:
    y = _standardised(x.reshape(-1, groups, x.shape[1:].numel() // groups), [2], epsilon).reshape(-1, *x.shape[1:])
    return _affine(y, weight, bias, (1, -1, *[1] * (x.ndim - 2)))


@form(_WORDS, "instance_norm")
def _instance_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, from_input: bool, *rest: Any) -> Any:
    if not from_input:
        return _batch_norm(x, weight, bias, mean, variance, False, *rest)
    return _affine(_standardised(x, list(range(2, x.ndim)), rest[1]), weight, bias, (1, -1, *[1] * (x.ndim - 2)))


@form(_WORDS, "rms_norm")
def _rms_norm(x: Tensor, shape: Sequence[int], weight: Any, epsilon: float | None) -> Tensor:
    power = (x * x).mean(list(range(x.ndim - len(shape), x.ndim)), keepdim=True)
    return _affine(
        x * (power + (torch.finfo(x.dtype).eps if epsilon is None else epsilon)).rsqrt(), weight, None, shape
    )


@form(_WORDS, "var_mean")
def _var_mean(
    x: Tensor, axes: Any = None, *rest: Any, correction: Any = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    require(not isinstance(axes, bool))
    correction, keepdim = rest or (1 if correction is None else correction, keepdim)
    axes = axes or list(range(x.ndim))
    centred = x - x.mean(axes, keepdim=True)
    count = math.prod(x.shape[axis] for axis in axes)
    return (centred * centred).mean(axes, keepdim) * (count / (count - correction)), x.mean(axes, keepdim)


@form(_WORDS, "var")
def _var(*args: Any, **kwargs: Any) -> Any:
    return _var_mean(*args, **kwargs)[0]


@form(_WORDS, "std")
def _std(*args: Any, **kwargs: Any) -> Any:
    return _var(*args, **kwargs).sqrt()


@form("a plain softmax", "_softmax")
def _softmax(x: Tensor, axis: int, *_: Any) -> Tensor:
    return x.softmax(axis)


@form(_WORDS, "softmax")
def _by_exponentials(x: Tensor, axis: int, *_: Any) -> Tensor:
    powers = (x - x.amax(axis, keepdim=True)).exp()
    return powers / powers.sum(axis, keepdim=True)


@form("products and a softmax", "scaled_dot_product_attention")
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    dropout: float,
    is_causal: bool,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        heads = [head * key.shape[-3] // query.shape[-3] for head in range(query.shape[-3])]
        key, value = (take(one, one.ndim - 3, heads) for one in (key, value))
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.transpose(-2, -1)
    if is_causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if mask is None:
        return scores.softmax(-1) @ value
    # PyTorch gives zeros for a row that is masked throughout, where a plain softmax would give NaN.
    lowest = torch.finfo(scores.dtype).min
    seen = _step(mask if mask.dtype is torch.bool else mask >= lowest, scores)
    bias = (seen * -1.0 + 1.0) * (lowest / 2) if mask.dtype is torch.bool else mask.clamp(min=lowest)
    return ((scores + bias).softmax(-1) @ value) * seen.amax(-1, keepdim=True)


@form("a linear layer", "addmm")
def _addmm(bias: Tensor, x: Tensor, weight: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    return F.linear(x, weight.T * alpha) + bias * beta
