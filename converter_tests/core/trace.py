"""The inside of a converted file, in the same terms for every format."""

import functools
from collections.abc import Hashable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace

import numpy as np

from .artifact import TensorInfo

OWN_FORWARD = "(the model's own forward)"
HeldInputs = Mapping[str, np.ndarray]  # one call's inputs, as the file takes them


@dataclass(frozen=True)
class Grid:
    """The values that a quantized tensor can hold."""

    step: float
    low: float
    high: float

    @classmethod
    def of(cls, scale: float, zero_point: int, dtype: str) -> "Grid":
        limits = np.iinfo(dtype)
        return cls(scale, (limits.min - zero_point) * scale, (limits.max - zero_point) * scale)


def with_scales(tensors: Sequence[TensorInfo], grids: Mapping[str, Grid]) -> tuple[TensorInfo, ...]:
    """Return a file's inputs or outputs, each one of integers with the scale and zero point of its grid."""

    def scaled(tensor: TensorInfo, grid: Grid) -> TensorInfo:
        return replace(tensor, scale=grid.step, zero_point=np.iinfo(tensor.dtype).min - round(grid.low / grid.step))

    return tuple(scaled(one, grids[one.name]) if one.name in grids and "int" in one.dtype else one for one in tensors)


@dataclass(frozen=True)
class Operator:
    module: str  # its PyTorch name, where the file tells
    op: str  # as the format calls it
    inputs: tuple[Hashable, ...] = ()  # the keys of its tensors
    outputs: tuple[Hashable, ...] = ()
    only_moves: bool = False  # it moves or casts values, and computes none

    def __str__(self) -> str:
        return f"{self.module} ({self.op})"


@dataclass(frozen=True)
class Trace:
    """One call of a file, with what each operator computed."""

    operators: Sequence[Operator]  # in the order in which they run
    values: Mapping[Hashable, np.ndarray]  # as real numbers. It lacks what the runtime does not show
    constants: Set[Hashable]
    grids: Mapping[Hashable, Grid] = field(default_factory=dict)
    outputs: Set[Hashable] = frozenset()  # what the file returns
    reduced: Set[Hashable] = frozenset()  # the tensors that it holds in less than float32, and constants made of such

    @functools.cached_property
    def read(self) -> set[Hashable]:
        """The tensors that some operator reads."""
        return {key for operator in self.operators for key in operator.inputs}


@dataclass(frozen=True)
class Watch:
    """What to trace."""

    feeds: Sequence[HeldInputs]  # consecutive calls
    threads: int = 1
    narrow: bool = False  # in the arithmetic that the options choose, rather than in float32
    only: Sequence[Hashable] = ()  # with `narrow`, show just these tensors, so that the rest may be fused


@dataclass(frozen=True)
class Twins:
    """What a layer of a quantized file computed, and what the float file's computes from the same input."""

    operator: Operator
    expected: np.ndarray
    actual: np.ndarray
    grid: Grid | None


@dataclass(frozen=True)
class StoredWeights:
    """A layer's weights as the file holds them."""

    operator: Operator
    rows: np.ndarray  # real numbers, with a row for each output channel
    step: np.ndarray  # between two values that the file can hold, for each row
    sources: Set[Hashable] = frozenset()  # the keys of the stored tensors that belong to this layer

    @classmethod
    def along(
        cls, axis: int, operator: Operator, values: np.ndarray, steps: np.ndarray | None, sources: Set[Hashable]
    ) -> "StoredWeights":
        """`steps` broadcasts against `values`. Floats have none: theirs is that of each row's largest value."""
        rows = np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1)
        if steps is None:
            step = np.spacing(np.maximum(rows.max(axis=1), -rows.min(axis=1)))
        else:
            step = np.moveaxis(np.broadcast_to(steps, values.shape), axis, 0).max(axis=tuple(range(1, values.ndim)))
        return cls(operator, rows.astype(np.float32, copy=False), step.astype(np.float32), sources)


@dataclass(frozen=True)
class ReducedConstant:
    """A tensor that a file stores with less precision than float32."""

    key: Hashable
    name: str
    size: int  # in values


@dataclass(frozen=True)
class Roundings:
    """All the precision that a file loses, if it only rounds values and then computes with them in float32."""

    constants: Sequence[np.ndarray]  # those that it stores in float16
    to_float16: bool  # whether it rounds a result to float16
    grids: int  # the number of different grids on which it rounds results


def unpack_bits(packed: np.ndarray, bits: int) -> np.ndarray:
    """Split each byte of the last axis into values of so many bits, lowest first. They are signed if `packed` is."""
    parts = [(packed << (8 - bits - shift)) >> (8 - bits) for shift in range(0, 8, bits)]
    return np.stack(parts, axis=-1).reshape(*packed.shape[:-1], -1)
