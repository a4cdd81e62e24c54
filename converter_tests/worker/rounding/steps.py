"""A dispatch mode that decides near-ties the other way: at roundings, comparisons, and wherever values are ranked.

It runs in float64. There, a value that float32 holds exactly came from an input or from exact arithmetic, so no runtime
has an excuse for it: a half that must round to even, a zero from a ReLU, or the first of two equal maxima.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_CAST, _DIVISION = "cast to integer", "integer division"
ROUNDING = frozenset(
    (
        *(_CAST, _DIVISION, "round", "floor", "ceil", "trunc", "frac", "sign", "sgn", "fmod", "remainder"),
        *("floor_divide", "bucketize", "hardshrink", "threshold", "quantize_per_tensor"),
        *("fake_quantize_per_tensor_affine_cachemask", "fake_quantize_per_channel_affine_cachemask"),
        *("_fake_quantize_per_tensor_affine_cachemask_tensor_qparams", "_fused_moving_avg_obs_fq_helper"),
    )
)
COMPARING = frozenset(("gt", "ge", "lt", "le", "eq", "ne"))
ORDERING = frozenset(("topk", "sort", "argmax", "argmin", "max.dim", "min.dim", "kthvalue"))
_POOLING = frozenset(
    f"{kind}max_pool{rank}d{end}" for rank in "23" for kind, end in (("", "_with_indices"), ("adaptive_", ""))
)
_NEAR = 1e-5  # relative to an operand's size: as far as rounding in a converted model moves it


def cast_to_integer(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> torch.dtype | None:
    dtype = kwargs.get("dtype") if func is torch.ops.aten._to_copy.default else None
    whole = dtype is not None and dtype is not torch.bool and not (dtype.is_floating_point or dtype.is_complex)
    return dtype if whole and args[0].is_floating_point() else None


def name_of(func: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None) -> str:
    """One name for an operator and its in-place twin. With the arguments, it tells the forms that are steps."""
    name: str = func.overloadpacket.__name__.removesuffix("_")
    if kwargs and cast_to_integer(func, args, kwargs):
        return _CAST
    if kwargs and kwargs.get("rounding_mode"):
        return _DIVISION
    return f"{name}.dim" if name in ("max", "min") and func._overloadname == "dim" else name


class Jittered(TorchDispatchMode):
    """Draw 0 decides every near-tie upwards and draw 1 downwards. Later ones toss a coin for each."""

    def __init__(self, draw: int, resolution: float, pool_indices: bool, break_ties: bool) -> None:
        """`break_ties` lets an argmax pick any of its equal maxima, as it may where a probe has made them equal."""
        super().__init__()
        self._draw, self._pool_indices, self._break_ties = draw, pool_indices, break_ties
        self._near = max(_NEAR, 2 * resolution)
        self._generator = torch.Generator().manual_seed(draw // 2)  # a pair of draws has opposite noise

    @staticmethod
    def applies_to(operators: Collection[str], pool_indices: bool) -> bool:
        steps = {*ROUNDING, *COMPARING, *ORDERING, "nms", *(_POOLING if pool_indices else ())}
        return not steps.isdisjoint(operators)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = name_of(func, args, kwargs)
        if not (args and isinstance(args[0], torch.Tensor) and args[0].numel()):
            return func(*args, **kwargs)
        operand = args[0]
        if name in ROUNDING and operand.is_floating_point():
            moved = operand + self._reach(operand) * self._directions(operand) * _inexact(operand)
            return func(operand.copy_(moved) if func._schema.is_mutable else moved, *args[1:], **kwargs)
        if name in COMPARING and not func._schema.is_mutable:
            return self._compare(func(*args, **kwargs), operand, torch.as_tensor(args[1], dtype=torch.float64))
        if name == "nms":
            return func(operand, self._shuffled(args[1], keep_ties=False), *args[2:], **kwargs)
        if name in ORDERING or (name in _POOLING and self._pool_indices):
            return self._rank(func, name, args, kwargs)
        return func(*args, **kwargs)

    def _reach(self, tensor: torch.Tensor) -> torch.Tensor:
        size = tensor.abs().nan_to_num(0, 0, 0)
        some = size.flatten()[:: size.numel() // 10_000 + 1]
        some = some[(some > 0) & (some < 1e8)]  # neither padding nor a mask
        return self._near * (size + (some.median() if some.numel() else 1e-30))

    def _directions(self, like: torch.Tensor) -> torch.Tensor:
        noise = self._noise(like).sign() if self._draw > 1 else torch.ones(())
        return -noise if self._draw == 1 else noise

    def _noise(self, like: torch.Tensor) -> torch.Tensor:
        noise = 2 * torch.rand(like.shape, generator=self._generator, dtype=torch.float64) - 1
        return -noise if self._draw % 2 else noise

    def _compare(self, result: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        if left.is_complex() or not result.numel():
            return result
        left = left.double()
        near = ((left - right).abs() <= self._reach(left)) & (left != right)
        # A threshold such as 0.3 is inexact too, but is the same number wherever it is compared.
        near &= _inexact(left) | _inexact(right) if right.ndim else _inexact(left)
        return torch.where(near, self._directions(result) > 0, result)

    def _shuffled(self, tensor: torch.Tensor, keep_ties: bool) -> torch.Tensor:
        if not tensor.is_floating_point():
            return tensor if keep_ties else tensor.double() + 0.25 * self._noise(tensor)
        if not keep_ties:
            return tensor + self._reach(tensor) * self._noise(tensor)
        reach = self._reach(tensor)
        by_value = torch.sin(tensor / reach * (1e4 + 1e3 * (self._draw // 2))).nan_to_num(0)
        return tensor + reach * (-by_value if self._draw % 2 else by_value) * _inexact(tensor)

    def _rank(self, func: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The indices come from jittered values, and the values from the true ones."""
        # PyTorch promises the first of equal maxima, and the order of a stable sort, but nothing for other ties.
        promised = name not in ("topk", "sort", "kthvalue") or bool(kwargs.get("stable"))
        keep_ties = promised and not (self._break_ties and args[0].is_floating_point())
        jittered = func(self._shuffled(args[0], keep_ties), *args[1:], **kwargs)
        return (func(*args, **kwargs)[0], jittered[1]) if isinstance(jittered, tuple) else jittered


def _inexact(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor != tensor.float()) & tensor.isfinite() & (tensor.abs() < 1e38)
