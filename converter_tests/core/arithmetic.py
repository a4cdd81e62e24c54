"""How and where a runtime computes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any


class Arithmetic(StrEnum):
    """How a runtime computes with a file's floats."""

    FLOAT32 = "float32"
    FLOAT16_RESULTS = "float16-results"  # each operator's result is rounded to float16, but it sums in float32
    FLOAT16 = "float16"


@dataclass(frozen=True)
class Refusal:
    """Operators of one kind in one module, which a GPU leaves to the CPU."""

    module: str
    op: str
    reason: str
    count: int = 1


@dataclass(frozen=True)
class GpuUse:
    """How much of a file runs on a GPU."""

    adapter: str
    software: bool  # the adapter is a program on the CPU
    operators: int
    on_gpu: int
    partitions: int  # stretches of operators that it accepts, between those that it refuses
    partitions_on_gpu: int
    refused: tuple[Refusal, ...] = ()


@dataclass(frozen=True)
class Saturating:
    """A file whose int8 products can saturate on x86 without VNNI. Its runtime has made them exact."""

    run: Callable[[Mapping[str, Any]], Mapping[str, Any]]  # runs it unchanged, as an app would
    here: bool  # whether this processor is such a one
