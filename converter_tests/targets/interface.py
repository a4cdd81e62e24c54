"""What converters are given, and what runtimes return."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..core.artifact import Port, TensorInfo

if TYPE_CHECKING:
    import torch

    from ..core.artifact import GpuUse, Saturating

Options = Mapping[str, Any]  # all of a target's, with their defaults


@dataclass(frozen=True)
class Model:
    """A PyTorch model, ready to convert. ``module(*example)`` is a tuple of tensors."""

    module: torch.nn.Module
    example: tuple[torch.Tensor, ...]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    dynamic_axes: Mapping[int, Mapping[int, str]] = field(default_factory=dict)  # by input, each axis with its name
    calibration: Sequence[Sequence[torch.Tensor]] = ()  # inputs for a quantizer to observe


@dataclass(frozen=True)
class Workspace:
    """Where a converter writes, and how much of the machine it may use."""

    folder: Path
    threads: int = 1
    low_memory: bool = False
    # For a search that quantizes one file many times, what each calibrator has observed of it.
    calibrations: dict[str, Any] | None = None
    writes_recipe: bool = False  # a quantizer leaves its settings in `recipe.json`


@dataclass(frozen=True)
class OpenFile:
    """A file in its runtime, with the file's own names, layouts and types. One that cannot tell lists no tensors."""

    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    run: Callable[[Mapping[str, Any]], Mapping[str, Any]]  # from arrays by name to arrays by name
    reset: Callable[[], None] = lambda: None  # forgets the state that calls have left in the file
    in_order: bool = True  # False for a format whose converters are known to shuffle the tensors
    axis_names: Mapping[tuple[str, int], str] = field(default_factory=dict)  # of dynamic axes, by input and axis
    gpu: GpuUse | None = None
    saturating: Saturating | None = None
