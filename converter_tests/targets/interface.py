"""What converters are given, and what runtimes return."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..core.artifact import Port, TensorInfo

if TYPE_CHECKING:
    import numpy as np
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
class NewWeights:
    """What a layer gets in place of the float file's weights."""

    values: np.ndarray  # in the same shape
    correction: np.ndarray  # to add to its bias


@dataclass(frozen=True)
class Tuning:
    """What a search has chosen for a quantizer, in the float file's names. An operator has that of its first result.

    With it, a quantizer also keeps each bias from overflowing, and gives weights 127 steps on each side of zero.
    """

    ranges: Mapping[str, tuple[float, float]]  # of the activations, for int8
    weights: Mapping[str, NewWeights] = field(default_factory=dict)  # by operator
    in_float: Collection[str] = ()  # in place of the option `keep_float`
    in_int16: Collection[str] = ()  # only for a quantizer that HAS_INT16


@dataclass(frozen=True)
class Workspace:
    """Where a converter writes, and how much of the machine it may use."""

    folder: Path
    threads: int = 1
    low_memory: bool = False
    is_zoo: bool = False  # the model is torchvision's own, so each trace of it is the same and need not be checked
    is_scratch: bool = False  # the file is only run, and deleted if it passes, so it may take the form that is fastest
    writes_recipe: bool = False  # a quantizer leaves its settings in `recipe.json`
    tuning: Tuning | None = None  # without one, the stock quantizer is used as it is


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
