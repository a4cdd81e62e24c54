"""Whether a model itself leaves float32. What it rounds too is no loss in a file, and earns it no looser rule."""

from typing import Any

import numpy as np
import torch

from ..core.recording import Operation, record, tensors_of
from ..core.trace import Roundings
from .flat import to_numpy
from .subject import Subject


def model_rounds_alike(subject: Subject, held: Roundings) -> bool:
    """Return whether the model has each of a file's roundings too."""
    halves: list[np.ndarray] = []  # the distinct values of each float16 tensor
    quantizations: list[str] = []

    def observe(operation: Operation, result: Any) -> None:
        if "quant" in operation.name and "dequant" not in operation.name and isinstance(result, torch.Tensor):
            quantizations.append(operation.name)
        tensors = tensors_of((operation.operands, result))
        halves.extend(np.unique(to_numpy(tensor)) for tensor in tensors if tensor.dtype == torch.float16)

    subject.model.get().evaluate(subject.samples[0].inputs, mode=lambda: record(observe, functions=True))
    if held.grids > len(quantizations):
        return False
    if not halves:
        return not held.to_float16 and not held.constants
    values = np.unique(np.concatenate(halves))
    return all(np.isin(constant, values).all() for constant in held.constants)
