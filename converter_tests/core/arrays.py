"""Reads numpy files without ever unpickling."""

import contextlib
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from .errors import UsageError
from .files import GIB, refuse_lfs_pointer, shown

MAX_BYTES = 4 * GIB


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    refuse_lfs_pointer(path)
    try:
        yield
    except (ValueError, EOFError, OSError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise UsageError(
            f"{shown(path)} is not a readable {path.suffix} file ({str(error).partition('. ')[0]}). It may be "
            "truncated, or hold Python objects, which are refused since unpickling could run code."
        ) from None


def _limit(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise UsageError(f"{shown(path)} is past the limit of {MAX_BYTES // GIB} GiB")


def read_npy(path: Path) -> np.ndarray:
    _limit(path, path.stat().st_size)
    with _reading(path), path.open("rb") as file:
        return np.lib.format.read_array(file, allow_pickle=False)


def read_npz(path: Path) -> dict[str, np.ndarray]:
    with _reading(path), zipfile.ZipFile(path) as archive:
        _limit(path, sum(member.file_size for member in archive.infolist()))
        arrays = {
            name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name), allow_pickle=False)
            for name in archive.namelist()
        }
    if not arrays:
        raise UsageError(f"{shown(path)} holds no array")
    return arrays
