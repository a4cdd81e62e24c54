"""One call of a model, with what PyTorch returns for it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np
    import torch

Outputs = Sequence["np.ndarray"]  # of one call


class SampleKind(StrEnum):
    GIVEN = "given"
    GENERATED = "generated"
    PROBE = "probe"
    CALIBRATION = "calibration"


@dataclass(frozen=True, eq=False)
class Sample:
    id: str  # the same in every build of the case, so that a failure can be replayed
    kind: SampleKind
    label: str  # it completes "it differs ...": "on photos/a.png", "when `mask` is padded on the left"
    inputs: tuple[torch.Tensor, ...] = ()
    expected: Outputs = ()  # a calibration sample has none
    in_range: bool = True  # its values lie where those of the ordinary inputs do, which not every probe's do

    @property
    def is_probe(self) -> bool:
        return self.kind is SampleKind.PROBE

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.inputs) + sum(array.nbytes for array in self.expected)


@dataclass(frozen=True)
class StreamedInput:
    """An input that is read each time that its turn comes, so that any number of them take no memory."""

    id: str
    label: str
    load: Callable[[], tuple[torch.Tensor, ...]]

    @classmethod
    def of(cls, sample: Sample) -> StreamedInput:
        return cls(sample.id, sample.label, lambda: sample.inputs)


def ordinary(samples: Sequence[Sample]) -> list[Sample]:
    """Return the samples that are not probes. They always come first."""
    return [sample for sample in samples if not sample.is_probe]


def by_output(samples: Sequence[Sample]) -> list[list[np.ndarray]]:
    """Return, for each output, its expected value on each of the samples."""
    return [list(values) for values in zip(*(sample.expected for sample in samples), strict=True)]
