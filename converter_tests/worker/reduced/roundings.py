"""A file that `verify` is handed gets a looser rule only for the precision that it really lost.

What the model rounds too is no loss, and a little float16 does not excuse the noise of a whole budget.
"""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ...compare import metrics, rows
from ...core.artifact import Precision
from ...core.case import Case
from ...core.trace import Roundings
from ..flat import Flat, to_numpy
from ..subject import Subject
from ..toolchain import Toolchain
from .findings import Findings
from .padding import Batch, without_padding

_INPUTS = 8
_MARGIN = 4.0  # times. A file's operators are not PyTorch's, so it rounds other values
_SHARE = 0.9  # of the errors, so that a few values which flip at a threshold do not count
_HALF_STEP = 2.0**-11  # of float16, relative to the value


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


def rounds_only_as_the_model_does(case: Case, tools: Toolchain, subject: Subject) -> bool:
    """Return whether a handed file is a float file after all, since the model has each of its roundings too."""
    if not case.existing or not tools.inspector or tools.precision is Precision.FP32:
        return False
    held: Roundings | None = tools.inspector.read_graph(case.existing.path, case.existing.signature).roundings()
    if held is None:
        return False
    own = _OwnRoundings()
    subject.model.evaluate(subject.samples[0], mode=lambda: own)
    if held.grids > own.quantizations:
        return False
    if not own.halves:
        return not held.to_float16 and not held.constants
    values = np.unique(np.concatenate(own.halves))
    return all(np.isin(constant, values).all() for constant in held.constants)


def _rounded(tensor: torch.Tensor) -> torch.Tensor:
    """Whole numbers are kept, since they may be indices, and so are values that float16 cannot hold."""
    if tensor.dtype != torch.float32:
        return tensor
    rounded = tensor.half().float()
    return torch.where(rounded.isinf() | (tensor == tensor.round()), tensor, rounded)


class _InFloat16(TorchDispatchMode):
    """Rounds all that each operator reads to float16: inputs, weights and earlier results."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view and not func._schema.is_mutable:
            args = tree_map_only(torch.Tensor, _rounded, args)
        return func(*args, **(kwargs or {}))


def require_noise_of_float16(model: Flat, subject: Subject, actual: Batch, found: Findings) -> None:
    """Fail a file that computes in float32, wholly or partly, and is much noisier than the model wholly in float16."""
    samples = subject.samples[: min(subject.ordinary, _INPUTS)]
    if subject.state:
        narrow = model.evaluate_calls(samples, _InFloat16)
    else:
        narrow = [model.evaluate(sample, mode=_InFloat16) for sample in samples]
    expected, actual, _ = without_padding(subject, actual)
    compared = defaultdict(list)
    for wanted, of_file, of_float16 in zip(expected, actual, narrow, strict=False):
        if len(of_file) != len(wanted):
            return  # the budget's verdict is about that
        of_file = rows.align(subject.names, wanted, of_file, subject.rule)
        of_float16 = rows.align(subject.names, wanted, of_float16, subject.rule)
        for name, *arrays in zip(subject.names, wanted, of_file, of_float16, strict=False):
            if metrics.kind(arrays[0]) == "float" and len({array.shape for array in arrays}) == 1:
                compared[name].append(np.stack([metrics.wide(array).ravel() for array in arrays]))
    for name, pieces in compared.items():
        times = _excess(*np.concatenate(pieces, axis=1))
        if times > _MARGIN:
            found.faults.append(
                f"{name}: its error is {times:.0f} times that of the model with every value rounded to float16, "
                "so the file's float16 does not explain it"
            )


def _excess(expected: np.ndarray, actual: np.ndarray, narrow: np.ndarray) -> float:
    """Return how many times larger the errors of `actual` are than those of `narrow`, leaving out masks and zeros."""
    usable = metrics.ordinary(np.abs(expected)) & np.isfinite(actual) & np.isfinite(narrow) & (expected != 0)
    if not usable.any():
        return 0.0
    errors = np.abs(actual[usable] - expected[usable])
    explained = np.maximum(np.abs(narrow[usable] - expected[usable]), _HALF_STEP * np.abs(expected[usable]))
    return float(np.quantile(errors, _SHARE) / np.quantile(explained, _SHARE))
