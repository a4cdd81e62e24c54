"""Keeps a long-lived worker from hiding faults that depend on memory addresses.

A converter that copies a non-contiguous constant, frees the copy and remembers its address (litert-torch does) goes
wrong when the next copy lands on that address. In a fresh script it mostly does. A worker's heap is full of holes of
just that size, left by copies of the model, and there it mostly does not.
"""

import contextlib
import ctypes
from collections.abc import Iterator

import torch
from torch import nn

from ..core.files import MIB

_BLOCKS = 4096
_BYTES = 8 * MIB  # for each size
_SIZES = 16


@contextlib.contextmanager
def fill_heap_gaps(model: nn.Module) -> Iterator[list[torch.Tensor]]:
    """Holds blocks while `model` is converted. There are none unless it has non-contiguous constants."""
    sizes = sorted({tensor.nbytes for tensor in (*model.parameters(), *model.buffers()) if not tensor.is_contiguous()})
    counts = {size: min(_BLOCKS, _BYTES // size) for size in sizes[:_SIZES]}
    blocks = [torch.empty(size, dtype=torch.uint8) for size, count in counts.items() for _ in range(count)]
    yield blocks


def return_free_memory() -> None:
    """To the system, where the C library would keep it."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)
