"""From the paths that the user names to the folders that each hold one model. Imports no ONNX."""

import os
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from ...core.case import ModelRef
from ...core.errors import UsageError, describe
from ...core.files import GIB, MIB, natural_key, refuse_lfs_pointer, shown
from .. import ONNX_DATA

ARCHIVES = (".tar.gz", ".tgz", ".zip")
MAX_UNPACKED = 8 * GIB
MAX_MEMBERS = 20_000
MAX_DEPTH = 8


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(ARCHIVES) and path.is_file()


def entries(folder: Path) -> list[Path]:
    """A folder's contents in numeric order, without hidden files and what macOS adds to archives."""
    names = (name for name in os.listdir(folder) if not name.startswith(".") and name != "__MACOSX")
    return [folder / name for name in sorted(names, key=natural_key)]


def model_folders(path: Path, depth: int = 0) -> Iterator[Path]:
    """The folders and archives at or under a path that look like one model's."""
    if is_archive(path):
        yield path
    elif path.is_dir():
        if depth > MAX_DEPTH:
            raise UsageError(f"{shown(path)} is nested deeper than the limit of {MAX_DEPTH} folders")
        inside = entries(path)
        if any(one.name.lower().startswith("test_data_") or one.suffix.lower() == ".onnx" for one in inside):
            yield path
        else:
            for one in inside:
                yield from model_folders(one, depth + 1)


def find_models(paths: list[Path]) -> list[ModelRef]:
    found: dict[Path, None] = {}
    for path in paths:
        path = Path(os.path.abspath(path))
        here = list(model_folders(path.parent if path.suffix.lower() == ".onnx" and path.is_file() else path))
        if not here:
            raise UsageError(f"{shown(path)} holds no .onnx file, test_data_set_* folder, .tar.gz or .zip")
        found.update(dict.fromkeys(here))
    return [ModelRef(shown(path), ONNX_DATA, location=str(path)) for path in found]


def _members(archive: Path) -> Iterator[tuple[str, int, IO[bytes] | None]]:
    """Each member's name, stated size and content; a folder has none."""
    if archive.suffix.lower() == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            for info in zipped.infolist():
                yield info.filename, info.file_size, None if info.is_dir() else zipped.open(info)
        return
    with tarfile.open(archive) as tarred:
        for member in tarred:
            if not (member.isfile() or member.isdir()):
                raise UsageError(f"{shown(archive)} holds a link or device, which is refused: {member.name}")
            yield member.name, member.size, tarred.extractfile(member)


def unpack(archive: Path, destination: Path) -> Path:
    """Write an archive's plain files under `destination` and nowhere else, and return its one model's folder."""
    refuse_lfs_pointer(archive)
    total = 0
    try:
        for count, (name, size, content) in enumerate(_members(archive), 1):
            inner = PurePosixPath(name.replace("\\", "/"))
            total = total + size
            if total > MAX_UNPACKED or count > MAX_MEMBERS:
                raise UsageError(
                    f"{shown(archive)} unpacks past the limit of {MAX_UNPACKED // GIB} GiB and {MAX_MEMBERS} files"
                )
            if inner.is_absolute() or ".." in inner.parts or len(inner.parts) > 2 * MAX_DEPTH:
                raise UsageError(
                    f"{shown(archive)} holds a path that leads out of it or too deep, which is refused: {name}"
                )
            if content is not None:
                (destination / inner).parent.mkdir(parents=True, exist_ok=True)
                with content, (destination / inner).open("wb") as file:
                    shutil.copyfileobj(content, file, MIB)
    except (tarfile.TarError, zipfile.BadZipFile, EOFError, zlib.error, RuntimeError) as error:
        raise UsageError(f"{shown(archive)} is not a readable archive; is it truncated? {describe(error)}") from None
    folders = [folder for folder in model_folders(destination) if folder.is_dir()]
    if len(folders) != 1:
        raise UsageError(f"{shown(archive)} holds {len(folders)} models, not one; unpack it and name the folder")
    return folders[0]
