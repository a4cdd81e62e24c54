"""Reads and writes numpy files, without ever pickling."""

import contextlib
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO

import numpy as np

from .errors import UsageError
from .files import GIB, refuse_lfs_pointer, shown, written_whole

MAX_BYTES = 4 * GIB


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    refuse_lfs_pointer(path)
    try:
        yield
    except (ValueError, EOFError, OSError, MemoryError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise UsageError(
            f"{shown(path)} is not a readable {path.suffix} file ({str(error).partition('. ')[0]}). It may be "
            "truncated, or hold Python objects, which are refused since unpickling could run code."
        ) from None


def _limit(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise UsageError(f"{shown(path)} is past the limit of {MAX_BYTES // GIB} GiB")


def _read_array(file: IO[bytes], name: str) -> np.ndarray:
    if file.read(len(np.lib.format.MAGIC_PREFIX)) != np.lib.format.MAGIC_PREFIX:
        raise UsageError(f"{name} is not a numpy array; write it with np.save or np.savez")
    file.seek(0)
    array = np.lib.format.read_array(file, allow_pickle=False)
    if file.read(1):
        raise UsageError(f"{name} holds more after its first array; save each array in a file of its own")
    return array


def read_npy(path: Path) -> np.ndarray:
    _limit(path, path.stat().st_size)
    with _reading(path), path.open("rb") as file:
        return _read_array(file, shown(path))


def read_npz(path: Path) -> dict[str, np.ndarray]:
    arrays = {}
    with _reading(path), zipfile.ZipFile(path) as archive:
        _limit(path, sum(member.file_size for member in archive.infolist()))
        for member in archive.infolist():
            name = member.filename.removesuffix(".npy")
            if name in arrays:
                raise UsageError(f"{shown(path)} holds two arrays named {name}")
            arrays[name] = _read_array(archive.open(member), f"{member.filename} in {shown(path)}")
    if not arrays:
        raise UsageError(f"{shown(path)} holds no array")
    return arrays


def write_npz(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    # np.savez would take an array called `file` for its own argument.
    with written_whole(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
