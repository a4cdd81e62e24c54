"""Transposes between PyTorch's NCHW and a file's NHWC."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np

NCHW, NHWC = "nchw", "nhwc"


def layouts_for(ranks: Sequence[int], layout: str) -> list[str]:
    """Only 4-D tensors have a layout."""
    return [layout if rank == 4 else "" for rank in ranks]


def shape_in(layout: str, shape: Sequence[int]) -> tuple[int, ...]:
    return (shape[0], shape[2], shape[3], shape[1]) if layout == NHWC and len(shape) == 4 else tuple(shape)


def to_file(array: np.ndarray, layout: str) -> np.ndarray:
    return array.transpose(0, 2, 3, 1).copy() if layout == NHWC and array.ndim == 4 else array


def from_file(array: np.ndarray, layout: str) -> np.ndarray:
    return array.transpose(0, 3, 1, 2) if layout == NHWC and array.ndim == 4 else array
