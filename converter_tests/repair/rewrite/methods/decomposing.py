"""Forms that PyTorch itself has for an operator, and the same operator on other types."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tag, Tensor
from torch._decomp import decomposition_table
from torch.utils import _pytree as pytree

from ..calls import Formula, StepCall

_WORDS = "PyTorch's own decomposition"


def decomposed(call: StepCall) -> Iterator[tuple[str, Formula]]:
    op: Any = call.step.op
    for function in (decomposition_table.get(op), op.decompose if op._can_decompose() else None):
        if function:
            # Otherwise a recurrent layer becomes one operator of Intel's library.
            yield _WORDS, torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)(function)


def promoted(call: StepCall) -> Iterator[tuple[str, Formula]]:
    """PyTorch gives the operands one type by rules of its own, which converters miss."""
    op: Any = call.step.op
    dtype = call.result.dtype

    def cast(operand: Any) -> Any:
        if isinstance(operand, Tensor):
            return operand.to(dtype)
        return float(operand) if type(operand) is int and dtype.is_floating_point else operand

    if Tag.pointwise in op.tags and dtype is not torch.bool and any(cast(one) is not one for one in call.args):
        yield "operands of one type", lambda *args, **kwargs: op(*map(cast, args), **kwargs)


def in_32_bits(call: StepCall) -> Iterator[tuple[str, Formula]]:
    """Runtimes lack many kernels for int64. The proof and the probes show whether the model's integers fit."""

    def narrow(tensor: Tensor) -> Tensor:
        return tensor.to(torch.int32) if tensor.dtype is torch.int64 else tensor

    def form(*args: Any, **kwargs: Any) -> list[Any]:
        args, kwargs = pytree.tree_map_only(Tensor, narrow, (args, kwargs))
        results = pytree.tree_leaves(call.step.op(*args, **kwargs))
        return [value and result.to(value.dtype) for value, result in zip(call.step.results, results, strict=True)]

    if any(getattr(leaf, "dtype", None) is torch.int64 for leaf in pytree.tree_leaves(call.args)):
        yield "32-bit integers", form
