"""A converted file as converters and runtimes hand it on, and how and where a runtime computes it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import Any

# How and where a runtime computes.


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


# A converted file, as one converter hands it to the next and finally to a runtime.

NCHW = "nchw"
NHWC = "nhwc"


class Precision(StrEnum):
    FP32 = "fp32"
    FP16 = "fp16"
    INT8_DYNAMIC = "int8-dynamic"
    INT8 = "int8"


@dataclass(frozen=True)
class TensorInfo:
    """What an app needs to know about one input or output of a converted file."""

    name: str
    shape: tuple[int, ...] = ()  # -1 is dynamic
    dtype: str = ""
    layout: str = ""
    scale: float | None = None
    zero_point: int | None = None
    model_name: str = ""  # of the model's argument or output that it stands for
    model_dtype: str = ""  # its type there, if that is another
    is_bounded: bool = False  # `shape` is only the largest that it may have
    memory_order: tuple[int, ...] = ()  # of its axes, if its values do not lie in the order of `shape`
    count: str = ""  # the file's output that says how many of this one's rows are real, if the rest are padding
    row_axis: int = 0  # of those rows, in `shape`
    is_count: bool = False  # it is such an output, which the model does not have

    @property
    def is_channels_last_in_memory(self) -> bool:
        return self.memory_order == (0, *range(2, len(self.shape)), 1)


@dataclass(frozen=True)
class Port:
    """One of the model's inputs or outputs, and how the file holds it."""

    name: str
    shape: tuple[int, ...]  # in PyTorch, for the example
    layout: str = ""  # in the file; NHWC is channels last. Given to a converter, it overrides the file's usual one
    name_in_file: str = ""  # empty where it is not known, or where the file lacks the tensor
    dtype: str = ""  # in PyTorch
    count: str = ""  # the port that says how many of its rows are real, where `shape` is a fixed size with padding
    row_axis: int = 0
    is_count: bool = False  # it is such a port, after the model's own. Below 0, it is minus the rows that are needed


def held_as(ports: Sequence[Port], layout: str, prefix: str = "") -> tuple[Port, ...]:
    """The ports in a file whose 4-D tensors have that layout. With a prefix, the file calls them prefix_0 and so on."""
    layouts = [(port.layout or layout) if len(port.shape) == 4 else "" for port in ports]
    return tuple(
        replace(port, layout=layouts[index], name_in_file=prefix and f"{prefix}_{index}")
        for index, port in enumerate(ports)
    )


@dataclass(frozen=True)
class Artifact:
    path: Path
    inputs: tuple[Port, ...] = ()  # in the order of the model's call
    outputs: tuple[Port, ...] = ()
    in_order: bool = True  # where names do not pair them, the file lists its tensors in that order too
    precision: Precision = Precision.FP32
    unquantized: Artifact | None = None  # the float file that this one was made from
    tuned: Artifact | None = None  # that file as the quantizer got it, if its weights and biases were changed
    spare_outputs: tuple[str, ...] = ()  # those of the file that the user has left out of the comparison
    compiled: Any = None  # what a compiler made of the file, for its own runtime

    @property
    def suffix(self) -> str:
        """It says which format the file has."""
        return self.path.suffix.lower()

    def set_aside(self) -> Artifact:
        """Rename a float file, so that the quantized one can have its name."""
        return replace(self, path=self.path.rename(self.path.with_stem("float")))
