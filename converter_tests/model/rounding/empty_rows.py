"""A dispatch mode that fills the rows of attention that have nothing to attend to, whose result is undefined.

Padding a causal model's mask on the left makes such rows. PyTorch's kernels give zeros or an even average there, and
converters give NaN or another average.
"""

import math
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .operators import SOFTMAXES, name_of

_MASKED = -1e8  # a score this low is a mask, and float32 has lost whatever was added to it
_LOUD = 10  # the deviation of the weights that fill a row, so that even an argmax after it moves


class FilledRows(TorchDispatchMode):
    def __init__(self, seed: int | None = None) -> None:
        """With a seed the rows get random weights, and without one NaN."""
        super().__init__()
        self.found_any = False
        self._generator = None if seed is None else torch.Generator().manual_seed(seed)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if name_of(func) not in SOFTMAXES or not result.numel():
            return result
        # Where PyTorch itself gives NaN, a model that gets by has replaced it, and so defines the result.
        empty = (args[0].amax(args[1], keepdim=True) <= _MASKED) & ~result.isnan()
        if not empty.any():
            return result
        self.found_any = True
        if self._generator is None:
            return result.masked_fill(empty, math.nan)
        weights = _LOUD * torch.randn(result.shape, generator=self._generator)
        return torch.where(empty, weights.to(result.dtype), result)
