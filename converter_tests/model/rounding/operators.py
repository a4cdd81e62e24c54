"""What the dispatch modes need to know about PyTorch's operators."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

CAST = "cast to integer"
DIVISION = "integer division"
ROUNDING = frozenset(
    (
        *(CAST, DIVISION, "round", "floor", "ceil", "trunc", "frac", "sign", "sgn", "fmod", "remainder"),
        *("floor_divide", "bucketize", "hardshrink", "threshold", "quantize_per_tensor"),
        *("fake_quantize_per_tensor_affine_cachemask", "fake_quantize_per_channel_affine_cachemask"),
        *("_fake_quantize_per_tensor_affine_cachemask_tensor_qparams", "_fused_moving_avg_obs_fq_helper"),
    )
)
COMPARING = frozenset(("gt", "ge", "lt", "le", "eq", "ne"))
POOLING = frozenset(
    f"{kind}max_pool{rank}d{end}" for rank in "23" for kind, end in (("", "_with_indices"), ("adaptive_", ""))
)
ORDERING = frozenset(("topk", "sort", "argmax", "argmin", "max.dim", "min.dim", "kthvalue"))
SOFTMAXES = frozenset(("_softmax", "_safe_softmax"))
_SATURATING = 1e5  # from such a score on, rounding can move all the weight to another, as in an argmax


def cast_to_integer(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> torch.dtype | None:
    dtype = kwargs.get("dtype") if func is torch.ops.aten._to_copy.default else None
    whole = dtype is not None and dtype is not torch.bool and not (dtype.is_floating_point or dtype.is_complex)
    return dtype if whole and args[0].is_floating_point() else None


def name_of(func: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None) -> str:
    """Return one name for an operator and its in-place twin. With the arguments, it tells the forms that are steps."""
    name: str = func.overloadpacket.__name__.removesuffix("_")
    if kwargs and cast_to_integer(func, args, kwargs):
        return CAST
    if kwargs and kwargs.get("rounding_mode"):
        return DIVISION
    return f"{name}.dim" if name in ("max", "min") and func._overloadname == "dim" else name


def is_step(name: str, operand: Any) -> bool:
    """Whether an operator's result jumps as this first operand of it moves."""
    has_floats = isinstance(operand, torch.Tensor) and operand.is_floating_point() and operand.numel() > 0
    return has_floats and (name in ROUNDING or name in COMPARING)


def is_saturated_softmax(name: str, args: Sequence[Any]) -> bool:
    return name in SOFTMAXES and bool((args[0] > _SATURATING).any())


def arguments_of(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return a call's arguments by their names in the operator's schema, with the defaults of those not given."""
    formals = func._schema.arguments
    defaults = {formal.name: formal.default_value for formal in formals}
    return {**defaults, **{formal.name: value for formal, value in zip(formals, args, strict=False)}, **kwargs}


def some_values(tensor: torch.Tensor) -> torch.Tensor:
    """Return an even sample of at most 10,000 of a tensor's values."""
    return tensor.flatten()[:: tensor.numel() // 10_000 + 1]
