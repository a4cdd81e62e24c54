"""What a model asks of a converter: the configurations of its operators, and which operator feeds which."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

# The integers that these take are axes, or describe a window. Those of any other operator are sizes or values.
_EXACT = ("conv", "pool", "pad", "permute", "transpose", "swapaxes", "flatten", "squeeze", "cat", "stack", "softmax")
_EXACT_KEYWORDS = ("dim", "dims")
_LARGE = 7  # windows, strides and dilations past this size are all alike


def _describe(value: Any, exact: bool) -> str:
    """An argument, without the sizes and values that make no difference to how it is converted."""
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}[{value.ndim}]"
    if isinstance(value, slice):
        return ":".join(_describe(part, exact) for part in (value.start, value.stop, value.step))
    if isinstance(value, list | tuple):
        parts = [_describe(part, exact) for part in value]
        if value and all(isinstance(part, torch.Tensor) for part in value):
            parts = sorted(set(parts))  # joining five tensors is like joining two
        return f"({', '.join(parts)})"
    if type(value) is float or (type(value) is int and not (exact and value <= _LARGE)):
        return "-n" if value < 0 else "n"
    return "" if value is None or isinstance(value, torch.device) else str(value)


def configuration(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    exact = any(word in name for word in _EXACT) and "adaptive" not in name
    parts = [_describe(argument, exact) for argument in args]
    if name.startswith("conv") and len(args) > 6:
        groups, (_, channels, *kernel) = args[6], args[1].shape
        parts[1] = _describe(kernel, exact)
        parts[6] = "whole" if groups == 1 else "depthwise" if channels == 1 else "grouped"
    parts += [f"{key}={_describe(value, exact or key in _EXACT_KEYWORDS)}" for key, value in sorted(kwargs.items())]
    return f"{name}({', '.join(parts)})"


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: set[str] = set()
        self._made_by = WeakIdKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.__name__.strip("_")  # `add_` is exported as `add` is
        changed = args[0] if name == "setitem" else result
        made = [leaf for leaf in pytree.tree_leaves(changed) if isinstance(leaf, torch.Tensor)]
        if made and "dropout" not in name:  # in eval mode, dropout leaves nothing in a graph
            self.seen.add(configuration(name, args, kwargs or {}))
            given = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
            self.seen.update(f"{self._made_by[tensor]} -> {name}" for tensor in given if tensor in self._made_by)
            self._made_by.update((tensor, name) for tensor in made)
        return result


def features(model: nn.Module, inputs: Sequence[torch.Tensor], keywords: Mapping[str, Any]) -> set[str]:
    """Each configuration of an operator that one call runs, and each pair of neighbours as ``first -> second``."""
    with torch.no_grad(), _Recorder() as recorder:
        model.eval()(*inputs, **keywords)
    return recorder.seen
