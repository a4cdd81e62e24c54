"""What `explain` found when it searched for a quantized file that works."""

from dataclasses import dataclass
from typing import Any

from .task import TaskResult


@dataclass(frozen=True)
class LayerCost:
    """What is lost when this layer alone is quantized. The figures are None if that file gives no numbers."""

    name: str
    ops: tuple[str, ...]
    source: str
    loss: float | None
    noise: float | None  # against what the output varies by
    share: float  # of the model's multiply-adds
    is_kept: bool


@dataclass(frozen=True)
class FileFigures:
    """One file, on the inputs that the search did not use."""

    name: str  # float, failing, and fixed or best
    size: int
    latency_ms: float | None
    reduced: float  # the share of its multiply-adds that lies in quantized layers
    task: TaskResult | None


@dataclass(frozen=True)
class Repair:
    options: dict[str, Any]  # of the target, which make the best file that was found
    passes: bool  # on the inputs that the search did not use
    problem: str  # why not
    file: str
    recipe: str  # the same options in the quantizer's own terms
    calibration: str  # a folder of the inputs that it was calibrated on instead, if any
    searched: int  # inputs
    files: tuple[FileFigures, ...]
    layers: tuple[LayerCost, ...]  # the costliest first
    is_complete: bool
    is_in_doubt: bool = False  # the best file does not fail, but nothing vouches for it
    command: str = ""  # it makes that file again
