"""Reads a checkpoint as training leaves it, without running any code from the file."""

import pickle
import re
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

from ..core.errors import UsageError, describe
from ..core.files import refuse_lfs_pointer, shown

SAVE_WEIGHTS = "Save the weights alone: torch.save(model.state_dict(), FILE)"


class _AnyObject:
    """Stands in for a class or a function that the file names. torch's safe reader fills nothing but plain dicts."""

    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()


class _Deque:
    """The same for a deque, which is filled as a list is."""

    def __new__(cls, *arguments: object) -> Any:
        return []


class _NumpyObject:
    """The same for numpy's arrays and types, whose state is a tuple."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def _stand_in(name: str) -> type:
    return _NumpyObject if name.startswith("numpy.") else _Deque if name == "collections.deque" else _AnyObject


def read_checkpoint(path: Path) -> tuple[Any, list[str]]:
    """Its content, and the names of the classes and functions that were passed over and never imported."""
    refuse_lfs_pointer(path)
    with path.open("rb") as file:
        head = file.read(9)
    try:
        if head[8:] == b"{":
            from safetensors.torch import load_file

            return load_file(path), []
        names = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path)) if zipfile.is_zipfile(path) else []
        stand_ins: list[Any] = [(_stand_in(name), name) for name in names]
        with path.open("rb") as file, torch.serialization.safe_globals(stand_ins):
            return torch.load(file, map_location="cpu", weights_only=True), names
    except pickle.UnpicklingError as error:
        held = re.search(r"GLOBAL (\S+)", str(error))
        raise UsageError(
            f"{shown(path)} {f'holds a pickled {held[1]}' if held else 'is not a plain checkpoint'}, and loading "
            f"such a file could run code. {SAVE_WEIGHTS}"
        ) from None
    except Exception as error:
        if "torchscript" in str(error).lower():
            raise UsageError(f"{shown(path)} is a TorchScript program; give it as MODEL, not as a checkpoint") from None
        raise UsageError(f"{shown(path)} is not a readable checkpoint; is it truncated? {describe(error)}") from None
