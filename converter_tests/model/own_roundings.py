"""Whether a model itself leaves float32. What it rounds too is no loss in a file, and earns it no looser rule."""

from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ..core.trace import Roundings
from .flat import to_numpy
from .subject import Subject


class _OwnRoundings(TorchFunctionMode):
    """Notes where a model itself leaves float32."""

    def __init__(self) -> None:
        super().__init__()
        self.halves: list[np.ndarray] = []  # the distinct values of each float16 tensor
        self.quantizations = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if "quant" in name and "dequant" not in name and isinstance(result, torch.Tensor):
            self.quantizations += 1
        for one in tree_leaves((args, kwargs, result)):
            if isinstance(one, torch.Tensor) and one.dtype == torch.float16:
                self.halves.append(np.unique(to_numpy(one)))
        return result


def model_rounds_alike(subject: Subject, held: Roundings) -> bool:
    """Return whether the model has each of a file's roundings too."""
    own = _OwnRoundings()
    subject.model.get().evaluate(subject.samples[0].inputs, mode=lambda: own)
    if held.grids > own.quantizations:
        return False
    if not own.halves:
        return not held.to_float16 and not held.constants
    values = np.unique(np.concatenate(own.halves))
    return all(np.isin(constant, values).all() for constant in held.constants)
