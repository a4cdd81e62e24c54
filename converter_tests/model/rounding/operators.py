"""Kinds of PyTorch's operators. A step is one whose result jumps as its operand moves."""

import torch

from ...core.recording import Operation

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


def cast_to_integer(operation: Operation) -> torch.dtype | None:
    """Return the integer type to which it casts floats, if it does."""
    dtype = operation.kwargs.get("dtype") if operation.func is torch.ops.aten._to_copy.default else None
    whole = dtype is not None and dtype is not torch.bool and not (dtype.is_floating_point or dtype.is_complex)
    return dtype if whole and operation.args[0].is_floating_point() else None


def kind_of(operation: Operation) -> str:
    """Return its name as the sets above have it, which tells apart the forms of an operator that are steps."""
    if cast_to_integer(operation):
        return CAST
    if operation.kwargs.get("rounding_mode"):
        return DIVISION
    name = operation.name
    return f"{name}.dim" if name in ("max", "min") and operation.func._overloadname == "dim" else name


def some_values(tensor: torch.Tensor) -> torch.Tensor:
    """Return an even sample of at most 10,000 of a tensor's values."""
    return tensor.flatten()[:: tensor.numel() // 10_000 + 1]
