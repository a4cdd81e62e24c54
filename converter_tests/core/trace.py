"""What checks learn of a converted file's inside, in the same terms for every format."""

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import TypeVar

import numpy as np

from .artifact import TensorInfo

OWN_FORWARD = "(the model's own forward)"
HeldInputs = Mapping[str, np.ndarray]  # one call's inputs, as the file takes them
_Node = TypeVar("_Node", bound=Hashable)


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


class OperatorRole(Enum):
    """What an operator does to values."""

    COMPUTE = auto()
    SELECT = auto()  # it picks among them, as max pooling does, and so rounds none
    INTEGER = auto()  # it computes on integers just as PyTorch does, and so adds no error
    MOVE = auto()
    CAST = auto()
    QUANTIZE = auto()  # a cast to or from integers that stand for real numbers
    CALL = auto()  # it runs a body, which may read more than the operator's inputs


@dataclass(frozen=True)
class Operator:
    module: str  # its PyTorch name, where the file tells
    op: str  # as the format calls it
    inputs: tuple[Hashable, ...] = ()  # the keys of its tensors
    outputs: tuple[Hashable, ...] = ()
    role: OperatorRole = OperatorRole.COMPUTE
    in_float: bool = False  # a quantizer could have reduced it, and has left it in float32

    @property
    def only_moves(self) -> bool:
        """Whether it moves or casts values, and computes none."""
        return self.role in (OperatorRole.MOVE, OperatorRole.CAST, OperatorRole.QUANTIZE)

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
class TraceRequest:
    feeds: Sequence[HeldInputs]  # consecutive calls
    threads: int = 1
    narrow: bool = False  # in the arithmetic that the options choose, rather than in float32
    only: Sequence[Hashable] = ()  # with `narrow`, show just these tensors, so that the rest may be fused
    is_plain_float: bool = False  # only the activations of a float file are wanted, from the fastest kernels


@dataclass(frozen=True)
class LayerPair:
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

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows.shape


@dataclass(frozen=True)
class Roundings:
    """All the precision that a file loses, if it only rounds values and then computes with them in float32."""

    constants: Sequence[np.ndarray]  # those that it stores in float16
    to_float16: bool  # whether it rounds a result to float16
    grids: int  # the number of different grids on which it rounds results


def reachable(starts: Iterable[_Node], step: Callable[[_Node], Iterable[_Node]]) -> Iterator[_Node]:
    """Yield the starts, and all that repeated steps lead to, nearest first. A step is taken only when it is needed."""
    waiting = list(dict.fromkeys(starts))
    seen = set(waiting)
    for node in waiting:
        yield node
        new = [one for one in dict.fromkeys(step(node)) if one not in seen]
        seen.update(new)
        waiting += new
