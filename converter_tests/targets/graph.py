"""A converted file's operators and tensors, in the same terms for every format, and all that follows from them.

Each format has a reader in ``formats`` that fills a `Graph`. Nothing here knows a format.
"""

import functools
import math
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..core.artifact import Precision
from ..core.errors import CaseError, some
from ..core.trace import Grid, Operator, OperatorRole, Roundings, StoredWeights, reachable


@dataclass(frozen=True)
class GraphTensor:
    name: str
    dtype: str  # in numpy's words, extended with such as int4 and bfloat16. Empty if the file does not tell
    shape: tuple[int, ...] = ()  # an ONNX file is sure to tell it only for a stored tensor
    # What it makes of a file that uses it. Of integers that stand for real numbers, an activation with a stored scale
    # is INT8, and weights or an activation that is scaled at run time are INT8_DYNAMIC.
    precision: Precision = Precision.FP32
    is_reduced: bool = False  # it holds less than a float32 does, whether or not that changes the file's precision
    is_stored: bool = False
    is_blockwise: bool = False  # it has a scale for each block of a row
    grid: Grid | None = None
    load: Callable[[], np.ndarray | None] = lambda: None  # its stored values, before any scale, if they can be read

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_quantized(self) -> bool:
        return self.precision in (Precision.INT8, Precision.INT8_DYNAMIC)


@dataclass(frozen=True)
class RealValues:
    """A constant as the real numbers that it stands for."""

    values: np.ndarray
    steps: np.ndarray | None = None  # it broadcasts against the values. Floats have none


@dataclass(frozen=True)
class WeightInput:
    """An input of an operator that may be a layer's weights."""

    operator: Operator
    real: RealValues | None  # None if it is no constant, or cannot be read
    axis: int  # of the output channels
    reads: Sequence[Hashable]  # the layer's tensors, with its bias and its scales


@dataclass(frozen=True)
class Graph:
    """What a file runs for one signature. A tensor's key is the format's own, and is unique across the bodies."""

    operators: Sequence[Operator]  # in the order in which they run
    bodies: Sequence[Sequence[Operator]]  # of loops, branches and delegates, each after the one that calls it
    tensors: Mapping[Hashable, GraphTensor]
    inputs: Mapping[str, Hashable]  # by their names in the file
    outputs: Mapping[str, Hashable]
    weight_inputs: Callable[[], Iterable[WeightInput]]  # it loads the values, one layer at a time
    native: Any  # the file in its format's own terms, for the code that runs or edits it
    # Its runtime may turn a layer whose weights are quantized at run time into an integer one.
    fuses_casts: bool = False

    @functools.cached_property
    def all_operators(self) -> list[Operator]:
        return [operator for body in (self.operators, *self.bodies) for operator in body]

    @functools.cached_property
    def _used(self) -> dict[Hashable, GraphTensor]:
        """A file may hold tensors that no operator touches."""
        keys = {key for operator in self.all_operators for key in (*operator.inputs, *operator.outputs)}
        return {key: tensor for key, tensor in self.tensors.items() if key in keys}

    @functools.cached_property
    def constants(self) -> set[Hashable]:
        return find_constants(self.all_operators, (key for key, tensor in self.tensors.items() if tensor.is_stored))

    @functools.cached_property
    def precision(self) -> Precision:
        """The coarsest of its tensors', which decides the noise limit."""
        used = {tensor.precision for tensor in self._used.values()}
        return next((one for one in reversed(Precision) if one in used), Precision.FP32)

    @property
    def label(self) -> str:
        """The precision, or a finer word for it."""
        tensors = self._used.values()
        types = (re.fullmatch(r"u?int(\d+)", one.dtype) for one in tensors if one.is_stored and one.is_reduced)
        bits = min((int(match[1]) for match in types if match), default=8)
        if self.precision is Precision.INT8:
            has_int16 = any(one.precision is Precision.INT8 and "int16" in one.dtype for one in tensors)
            kind = "int16" if has_int16 else "int8"
            return f"{kind} with int{bits} weights" if bits < 8 else kind
        if self.precision is Precision.INT8_DYNAMIC:
            return f"int{bits}-{'blockwise' if any(one.is_blockwise for one in tensors) else 'dynamic'}"
        return self.precision.value

    def float_ops(self) -> tuple[str, ...]:
        """Return the kinds of operator that are left in float, each with its count."""
        counts = Counter(operator.op for operator in self.all_operators if operator.in_float)
        return tuple(f"{name} x{count}" for name, count in counts.most_common())

    def ranges(self, side: str) -> dict[str, Grid]:
        """Return what each of the "inputs" or "outputs" can represent, by name. A float one has its cast's range."""
        casts = [(one.inputs[0], one.outputs[0]) for one in self.operators if one.role is OperatorRole.QUANTIZE]
        inwards = casts if side == "inputs" else [(after, before) for before, after in casts]
        ranges = {}
        for name, key in getattr(self, side).items():
            candidates = (key, *(inner for outer, inner in inwards if outer == key))
            grid = next(filter(None, (self.tensors[one].grid for one in candidates)), None)
            if grid:
                ranges[name] = grid
        return ranges

    def activation_grids(self) -> list[Grid]:
        """Return the grid of each result that a quantizer had to calibrate."""
        rounding = (
            one
            for one in self.all_operators
            if one.role not in (OperatorRole.MOVE, OperatorRole.SELECT, OperatorRole.CALL)
        )
        results = (self.tensors[key] for operator in rounding for key in operator.outputs)
        return [tensor.grid for tensor in results if tensor.grid and tensor.precision is Precision.INT8]

    def reduced_constants(self) -> dict[Hashable, GraphTensor]:
        """Return all that it stores with less precision than float32."""
        return {key: tensor for key, tensor in self._used.items() if tensor.is_stored and tensor.is_reduced}

    def reduced_tensors(self) -> set[Hashable]:
        """Return those of less precision than float32, and the constants that are computed from them."""
        reduced = {key for key, tensor in self.tensors.items() if tensor.is_reduced}
        for operator in self.all_operators:
            if not reduced.isdisjoint(operator.inputs):
                reduced |= self.constants.intersection(operator.outputs)
        return reduced

    def roundings(self) -> Roundings | None:
        """Return all the precision that it loses, or None if it stores quantized weights or computes in less."""
        rounded = {
            key: tensor
            for key, tensor in self._used.items()
            if tensor.precision is not Precision.FP32 or tensor.dtype.startswith(("bfloat", "float8"))
        }
        computing = (operator for operator in self.all_operators if operator.role is OperatorRole.COMPUTE)
        if any(key in rounded for operator in computing for key in (*operator.inputs, *operator.outputs)):
            return None
        if self.fuses_casts and any(tensor.is_quantized and key in self.constants for key, tensor in rounded.items()):
            return None
        stored = [tensor for tensor in rounded.values() if tensor.is_stored]
        halves = [values for one in stored if one.dtype == "float16" and (values := one.load()) is not None]
        if len(halves) < len(stored):
            return None
        to_float16 = any(not tensor.is_stored and not tensor.is_quantized for tensor in rounded.values())
        grids = {tensor.grid or key for key, tensor in rounded.items() if tensor.is_quantized}
        return Roundings(halves, to_float16, len(grids))

    def stored_weights(self) -> Iterator[StoredWeights]:
        """Yield the weights of every layer that can be read, in the bodies too."""
        made_from = {key: operator.inputs for operator in self.all_operators for key in operator.outputs}
        for layer in self.weight_inputs():
            if layer.real is None or layer.real.values.ndim < 2:
                continue
            values, steps = layer.real.values, layer.real.steps
            rows = np.moveaxis(values, layer.axis, 0).reshape(values.shape[layer.axis], -1)
            if steps is None:  # that of each row's largest value
                step = np.spacing(np.maximum(rows.max(axis=1), -rows.min(axis=1)))
            else:
                by_row = np.moveaxis(np.broadcast_to(steps, values.shape), layer.axis, 0)
                step = by_row.max(axis=tuple(range(1, values.ndim)))
            sources = reachable(self.constants.intersection(layer.reads), lambda key: made_from.get(key, ()))
            yield StoredWeights(
                layer.operator, rows.astype(np.float32, copy=False), step.astype(np.float32), frozenset(sources)
            )


def find_constants(operators: Iterable[Operator], stored: Iterable[Hashable]) -> set[Hashable]:
    """Return the tensors that do not depend on the input: stored ones, and what is computed from those alone."""
    known = set(stored)
    for operator in operators:
        if operator.inputs and operator.role is not OperatorRole.CALL and known.issuperset(operator.inputs):
            known.update(operator.outputs)
    return known


def dequantize(values: np.ndarray, scales: Any, zeros: Any, axis: int, block: int = 0) -> RealValues:
    """Apply scales and zero points: one in all, one for each index of `axis`, or one for each block along it."""

    def spread(given: Any) -> np.ndarray:
        parameter = np.asarray(given).astype(np.float32)
        if parameter.size == 1:
            return parameter.reshape(())
        if block:
            return parameter.take(np.arange(values.shape[axis]) // block, axis)
        if parameter.ndim == values.ndim:
            return parameter
        return parameter.reshape([-1 if place == axis % values.ndim else 1 for place in range(values.ndim)])

    steps = spread(scales)
    return RealValues((values.astype(np.float32) - spread(zeros)) * steps, np.abs(steps))


def unpack_bits(packed: np.ndarray, bits: int) -> np.ndarray:
    """Split each byte of the last axis into values of so many bits, lowest first. They are signed if `packed` is."""
    parts = [(packed << (8 - bits - shift)) >> (8 - bits) for shift in range(0, 8, bits)]
    return np.stack(parts, axis=-1).reshape(*packed.shape[:-1], -1)


def refuse_contradictions(problems: Sequence[str]) -> None:
    if problems:
        raise CaseError(f"the file's quantization parameters contradict one another: {some(problems, 2)}")
