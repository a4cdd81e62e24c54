"""Handlers that compute what PyTorch does, as exactly as it can or as carelessly as a sound runtime may."""

import itertools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils import _pytree as pytree

from ...core.recording import Operation
from .operators import COMPARING, ROUNDING, kind_of

_WIDER = {
    **dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), torch.float64),
    torch.complex64: torch.complex128,
}
_ACCUMULATING = re.compile(r"conv|mm$|mv$|dot|sum|mean|var|std|norm|softmax|fft|attention|rnn|avg_pool|prod|linalg")
# Pointwise operators that pick or move values, and so round nothing.
_PICKING = re.compile(r"clamp|clone|where|masked_fill|relu$|hardtanh|m(ax|in)imum|abs|neg|is(nan|inf)|logical|nan_to")
_FOURIER = 1e-5  # of a transform's RMS: a tenth of the tolerance that it would have as an output
_LONG = 512  # terms, from which the order of the sum in a matrix product or a convolution matters


def _with_operands(operation: Operation, change: Callable[[torch.Tensor], torch.Tensor]) -> list[Any]:
    """The positional arguments, with `change` applied to each tensor that the operator only reads."""
    return [
        value if formal.alias_info else pytree.tree_map_only(torch.Tensor, change, value)
        for value, formal in zip(operation.args, operation.func._schema.arguments, strict=False)
    ]


def widen(value: Any) -> Any:
    """Return a float tensor or a float type in double precision, and anything else as it is."""
    if isinstance(value, torch.Tensor):
        return value.to(widen(value.dtype))
    return _WIDER.get(value, value) if isinstance(value, torch.dtype) else value


def in_float64(operation: Operation) -> Any:
    """Compute everything in float64, also past a cast inside `forward`."""
    if operation.func.is_view:
        return operation.run()
    args = [widen(value) if isinstance(value, torch.dtype) else value for value in _with_operands(operation, widen)]
    if operation.name in (*COMPARING, "threshold", "hardshrink") and len(args) > 1 and isinstance(args[1], float):
        args[1] = float(torch.tensor(args[1], dtype=torch.float32))  # as every file holds it
    result = operation.run(args, pytree.tree_map(widen, operation.kwargs))
    return result if operation.is_in_place else pytree.tree_map_only(torch.Tensor, widen, result)


class RoundingNoise:
    """Computes in the model's own precision, with the last bit of each operand in doubt and every sum taken in order.

    PyTorch sums pairwise or in double, which few runtimes do.
    """

    def __init__(self, seed: int, products_in_order: bool = False, convolutions_in_order: bool = False) -> None:
        self._multiplier = int(np.random.default_rng(seed).integers(1 << 29, 1 << 30)) * 2 + 1
        self._generator = torch.Generator().manual_seed(seed)
        self._in_order = {**_SUMS, **(_PRODUCTS if products_in_order else {})}
        if convolutions_in_order:
            self._in_order["convolution"] = _convolution
        self.resolution = 0.0  # of the coarsest float type that it has computed in

    def __call__(self, operation: Operation) -> Any:
        name = kind_of(operation)
        pointwise = torch.Tag.pointwise in operation.func.tags
        exact = name in ROUNDING or name in COMPARING or _PICKING.match(name)
        if operation.func.is_view or exact or not (pointwise or _ACCUMULATING.search(name)):
            return operation.run()
        args = _with_operands(operation, self._flip_last_bits)
        result = operation.run(args)
        if name in self._in_order and not operation.is_in_place and args[0].dtype is torch.float32:
            first = result[0] if isinstance(result, tuple) else result
            arguments = replace(operation, args=args).arguments
            in_order = self._in_order[name](arguments) if first.numel() and args[0].numel() else None
            if in_order is not None:
                first.copy_(in_order.reshape(first.shape))
        return self._with_fourier_noise(result, args[1]) if name.startswith("_fft_") else result

    def _with_fourier_noise(self, transform: torch.Tensor, axes: Sequence[int]) -> torch.Tensor:
        """A Fourier transform's error is spread over all its bins, so a quiet one has few right digits."""
        level = transform.abs().square().mean(list(axes), keepdim=True).sqrt()
        noise = torch.randn(transform.shape, dtype=transform.dtype, generator=self._generator)
        return transform + _FOURIER * level * noise

    def _flip_last_bits(self, tensor: torch.Tensor) -> torch.Tensor:
        """Flip the last bit of half the values. Equal ones stay equal, and round numbers stay as they are."""
        if tensor.dtype not in (torch.float32, torch.float16, torch.bfloat16) or tensor.layout is not torch.strided:
            return tensor
        self.resolution = max(self.resolution, torch.finfo(tensor.dtype).eps)
        if isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter):
            return tensor
        if torch.equal(tensor, tensor.round()):
            return tensor
        single = tensor.dtype is torch.float32
        bits = tensor.view(torch.int32 if single else torch.int16)
        flips = ((bits.int() * self._multiplier) >> 30 & 1).to(bits.dtype)
        return (bits ^ flips.masked_fill_(bits & (0xFF if single else 0xF) == 0, 0)).view(tensor.dtype)


def _total(tensor: torch.Tensor, axes: Sequence[int] | None) -> torch.Tensor:
    """A float32 sum in order, with the summed axes kept."""
    axes = sorted(axis % max(tensor.ndim, 1) for axis in axes) if axes else list(range(tensor.ndim))
    if not tensor.ndim:
        return tensor
    last = tensor.detach().movedim(axes, list(range(-len(axes), 0))).flatten(-len(axes))
    totals = np.cumsum(last.numpy(), axis=-1, dtype=np.float32)[..., -1]
    return torch.from_numpy(np.array(totals)).view([1 if a in axes else n for a, n in enumerate(tensor.shape)])


def _mean(tensor: torch.Tensor, axes: Sequence[int] | None, correction: float = 0) -> torch.Tensor:
    total = _total(tensor, axes)
    return total / (tensor.numel() // total.numel() - correction)


def _variance(given: dict[str, Any]) -> torch.Tensor:
    tensor = given["self"]
    axes = given.get("dim")
    correction = given.get("correction")
    return _mean((tensor - _mean(tensor, axes)).square(), axes, 1 if correction is None else correction)


def _normalised(given: dict[str, Any], tensor: torch.Tensor, axes: Sequence[int], channels: bool) -> torch.Tensor:
    centred = tensor - _mean(tensor, axes)
    result = (centred * (_mean(centred.square(), axes) + given["eps"]).rsqrt()).reshape(given["input"].shape)
    for key, apply in (("weight", torch.mul), ("bias", torch.add)):
        values = given[key]
        if values is not None:
            result = apply(result, values.view(-1, *[1] * (result.ndim - 2)) if channels else values)
    return result


def _product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor | None:
    if left.shape[-1] < _LONG:
        return None
    columns = left.movedim(-1, 0).unsqueeze(-1).contiguous()
    rows = right.movedim(-2, 0).unsqueeze(-2).contiguous()
    total = columns[0] * rows[0]
    for column, row in zip(columns[1:], rows[1:], strict=True):
        total.addcmul_(column, row)
    return total


def _added_product(given: dict[str, Any], left: str, right: str) -> torch.Tensor | None:
    total = _product(given[left], given[right])
    if total is None:
        return None
    return given["alpha"] * total + (given["beta"] * given["self"] if given["beta"] else 0)


def _convolution(given: dict[str, Any]) -> torch.Tensor | None:
    """From the bias on, tap by tap, and within a tap channel by channel."""
    weight = given["weight"]
    groups = given["groups"]
    bias = given["bias"]
    if given["transposed"] or weight[0].numel() < _LONG:
        return None
    kernel = weight.shape[2:]
    strides, pads, gaps = (
        np.broadcast_to(given[key], len(kernel)).tolist() for key in ("stride", "padding", "dilation")
    )
    windows = nn.functional.pad(given["input"], [pad for pad in reversed(pads) for _ in range(2)])
    for axis, (size, stride, gap) in enumerate(zip(kernel, strides, gaps, strict=True), 2):
        windows = windows.unfold(axis, (size - 1) * gap + 1, stride)[..., ::gap]
    filters = weight.unflatten(0, (groups, -1))
    total = weight.new_zeros(len(windows), *filters.shape[:2], math.prod(windows.shape[2 : weight.ndim]))
    if bias is not None:
        total += bias.view(groups, -1, 1)
    for tap in itertools.product(*map(range, kernel)):
        place: tuple[Any, ...] = (..., *tap)
        values = windows[place].reshape(len(windows), groups, 1, weight.shape[1], -1)
        for value, factor in zip(values.unbind(3), filters[place].unbind(2), strict=True):
            total.addcmul_(value, factor.unsqueeze(-1))
    return total


def _running_sum(given: dict[str, Any]) -> torch.Tensor:
    return torch.from_numpy(np.cumsum(np.atleast_1d(given["self"].detach()), given["dim"], np.float32))


def _softmax(given: dict[str, Any]) -> torch.Tensor:
    powers = (given["self"] - given["self"].amax(given["dim"], keepdim=True)).exp()
    return powers / _total(powers, [given["dim"]])


# Each takes an operator's arguments by name, and gives its first result, or None to leave PyTorch's.
_SUMS: dict[str, Callable[[dict[str, Any]], torch.Tensor | None]] = {
    "sum": lambda given: _total(given["self"], given.get("dim")),
    "mean": lambda given: _mean(given["self"], given.get("dim")),
    "cumsum": _running_sum,
    "var": _variance,
    "var_mean": _variance,
    "std": lambda given: _variance(given).sqrt(),
    "_softmax": _softmax,
    "linalg_vector_norm": lambda given: (
        _total(given["self"].square(), given.get("dim")).sqrt() if math.isclose(given["ord"], 2) else None
    ),
    "native_layer_norm": lambda given: _normalised(
        given, given["input"], range(-len(given["normalized_shape"]), 0), channels=False
    ),
    "native_group_norm": lambda given: _normalised(
        given, given["input"].reshape(given["N"], given["group"], -1), [2], channels=True
    ),
    # Instance norm arrives as a batch norm in training.
    "native_batch_norm": lambda given: (
        _normalised(given, given["input"], [0, *range(2, given["input"].ndim)], True) if given["training"] else None
    ),
}
_PRODUCTS: dict[str, Callable[[dict[str, Any]], torch.Tensor | None]] = {
    "mm": lambda given: _product(given["self"], given["mat2"]),
    "bmm": lambda given: _product(given["self"], given["mat2"]),
    "addmm": lambda given: _added_product(given, "mat1", "mat2"),
    "baddbmm": lambda given: _added_product(given, "batch1", "batch2"),
}
