"""A little float16 does not excuse the noise of a whole budget.

A file that computes in float32, wholly or partly, must not be much noisier than the model wholly in float16.
"""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from ...compare import metrics, rows
from ...core.artifact import Precision
from ...core.finding import FindingKind, Severity
from ...core.recording import Operation, intercept
from ..differences import OUTPUT_COUNT
from ..evidence import Evidence, Observations

_INPUTS = 8
_MARGIN = 4.0  # times. A file's operators are not PyTorch's, so it rounds other values
_SHARE = 0.9  # of the errors, so that a few values which flip at a threshold do not count
_HALF_STEP = 2.0**-11  # of float16, relative to the value

NOISIER_THAN_FLOAT16 = FindingKind(
    "noisier-than-float16",
    Severity.FAULT,
    "output '{subject}' errs {times:.0f} times as much as the model with every value rounded to float16, "
    "so the file's float16 does not explain it",
)


def _needs_float16_noise(evidence: Evidence) -> bool:
    artifact = evidence.file.artifact
    if not evidence.judges_quantized or artifact.precision is not Precision.FP16 or artifact.unquantized:
        return False
    computes_in_float32 = bool(evidence.graph.float_ops() or evidence.graph.roundings())
    return computes_in_float32 and not evidence.has(OUTPUT_COUNT)


def check_float16_noise(evidence: Evidence) -> Observations:
    if not _needs_float16_noise(evidence):
        return
    subject = evidence.subject
    samples = subject.ordinary[:_INPUTS]
    narrow = subject.model.get().evaluate_each([sample.inputs for sample in samples], lambda: intercept(_in_float16))
    unpadded = evidence.padding.left_out(samples, (evidence.on_cpu or evidence.file).ran)
    compared = defaultdict(list)
    for expected, of_file, of_float16 in zip(unpadded.expected, unpadded.actual, narrow, strict=True):
        of_file = rows.align(subject.names, expected, of_file, subject.rule)
        of_float16 = rows.align(subject.names, expected, of_float16, subject.rule)
        for name, *arrays in zip(subject.names, expected, of_file, of_float16, strict=False):
            is_comparable = metrics.kind(arrays[0]) == "float" and len({array.shape for array in arrays}) == 1
            if is_comparable and not evidence.case.criteria.has_own_budget(name):
                compared[name].append(np.stack([metrics.wide(array).ravel() for array in arrays]))
    for name, pieces in compared.items():
        times = _excess(*np.concatenate(pieces, axis=1))
        if times > _MARGIN:
            yield NOISIER_THAN_FLOAT16(name, times=times)


def _rounded(tensor: torch.Tensor) -> torch.Tensor:
    """Whole numbers are kept, since they may be indices, and so are values that float16 cannot hold."""
    if tensor.dtype != torch.float32:
        return tensor
    rounded = tensor.half().float()
    return torch.where(rounded.isinf() | (tensor == tensor.round()), tensor, rounded)


def _in_float16(operation: Operation) -> Any:
    """Round all that an operator reads to float16: inputs, weights and earlier results."""
    if operation.func.is_view or operation.is_in_place:
        return operation.run()
    return operation.run(tree_map_only(torch.Tensor, _rounded, operation.args))


def _excess(expected: np.ndarray, actual: np.ndarray, narrow: np.ndarray) -> float:
    """Return how many times larger the errors of `actual` are than those of `narrow`, leaving out masks and zeros."""
    usable = metrics.countable(np.abs(expected)) & np.isfinite(actual) & np.isfinite(narrow) & (expected != 0)
    if not usable.any():
        return 0.0
    errors = np.abs(actual[usable] - expected[usable])
    explained = np.maximum(np.abs(narrow[usable] - expected[usable]), _HALF_STEP * np.abs(expected[usable]))
    return float(np.quantile(errors, _SHARE) / np.quantile(explained, _SHARE))
