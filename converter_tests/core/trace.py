"""The inside of a converted file, in the same terms for every format."""

import functools
from collections.abc import Hashable, Mapping, Sequence, Set
from dataclasses import dataclass, field

import numpy as np

OWN_FORWARD = "(the model's own forward)"
Feed = Mapping[str, np.ndarray]  # one call's inputs, as the file takes them


@dataclass(frozen=True)
class Grid:
    """The values that a quantized tensor can hold."""

    step: float
    low: float
    high: float


@dataclass(frozen=True)
class Operator:
    module: str  # its PyTorch name, where the file tells
    op: str  # as the format calls it
    inputs: tuple[Hashable, ...] = ()  # the keys of its tensors
    outputs: tuple[Hashable, ...] = ()

    def __str__(self) -> str:
        return f"{self.module} ({self.op})"


@dataclass(frozen=True)
class Trace:
    """One call of a file, with what each operator computed."""

    operators: Sequence[Operator]  # in the order in which they run
    values: Mapping[Hashable, np.ndarray]  # as real numbers. It lacks what the runtime does not show
    constants: Set[Hashable]
    grids: Mapping[Hashable, Grid] = field(default_factory=dict)

    @functools.cached_property
    def read(self) -> set[Hashable]:
        """The tensors that some operator reads."""
        return {key for operator in self.operators for key in operator.inputs}


@dataclass(frozen=True)
class Watch:
    """What to trace."""

    feeds: Sequence[Feed]  # consecutive calls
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

    @classmethod
    def along(cls, axis: int, operator: Operator, values: np.ndarray, steps: np.ndarray | None) -> "StoredWeights":
        """`steps` broadcasts against `values`. Floats have none: theirs is that of each row's largest value."""
        rows = np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1)
        if steps is None:
            step = np.spacing(np.maximum(rows.max(axis=1), -rows.min(axis=1)))
        else:
            step = np.moveaxis(np.broadcast_to(steps, values.shape), axis, 0).max(axis=tuple(range(1, values.ndim)))
        return cls(operator, rows.astype(np.float32, copy=False), step.astype(np.float32))
