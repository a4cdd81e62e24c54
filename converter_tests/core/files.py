"""Reading text as people save it, and writing so that a file or a folder is whole or untouched."""

import contextlib
import hashlib
import math
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from charset_normalizer import from_bytes

from .errors import UsageError

# A file or a folder gets its name only once it is whole.


@contextlib.contextmanager
def written_whole(path: Path) -> Iterator[Path]:
    """Yield the name to write to. It becomes `path` when the block ends, and is removed if that fails."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        yield draft
        draft.replace(path)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    finally:
        if draft.is_dir():
            shutil.rmtree(draft)
        elif draft.exists():
            draft.unlink()


def copy_whole(source: Path, destination: Path) -> None:
    with written_whole(destination) as draft:
        draft.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, draft)


MIB = 1 << 20
GIB = 1 << 30
RECORD = "result.json"  # in a case's folder
LOG = "log.txt"  # likewise
_JPEG = (".jpg", ".jpeg", ".jpe", ".jfif")
INPUT_SUFFIXES = (".npy", ".npz", *_JPEG, ".png", ".avif", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm")
PROCESSED_SUFFIXES = (".txt", ".wav")  # inputs only for a model that brings its own processor


def read_text(path: Path, limit: int = MIB) -> str:
    """A text file in UTF-8, UTF-16 or Windows-1252, with any line ending."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > limit:
        raise UsageError(f"{path} is larger than the limit of {limit // MIB} MiB")
    # Guessing from the content garbles some short UTF-8 files. With one sample of one byte, and no limit on how
    # odd that may look, the first encoding that decodes the whole file wins.
    encodings = ["utf_8", "utf_16", "cp1252", "latin_1"]
    text = str(from_bytes(data, 1, 1, threshold=math.inf, cp_isolation=encodings, preemptive_behaviour=False).best())
    if "\0" in text:
        raise UsageError(f"{path} is not a text file; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode("utf-8", errors="replace"))


def write_bytes(path: Path, data: bytes) -> None:
    """Replace a file in one step. On failure, a full disk included, the old one stays."""
    with written_whole(path) as draft:
        draft.write_bytes(data)


def walk(folder: str, hidden: bool = False, above: tuple[str, ...] = ()) -> Iterator[str]:
    """All files under a folder, through links too. A broken link counts as a file."""
    real = os.path.realpath(folder)
    if real in above:
        return  # a link back up, whose files are all found anyway
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if (hidden or not entry.name.startswith(".")) and entry.name not in ("__pycache__", "__MACOSX"):
            yield from walk(entry.path, hidden, (*above, real)) if os.path.isdir(entry) else [entry.path]


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest(*parts: object) -> str:
    """A short, stable name for plain data."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def contents_digest(files: Iterable[Path]) -> str:
    """A short name for what some files hold."""
    return digest([(file.name, sha256(file)) for file in files if file.is_file()])


def folder_name(text: str) -> str:
    """A readable folder name that no other text shares, even where letter case is ignored."""
    safe = re.sub(r"[^A-Za-z0-9_.=-]+", "_", text).strip("._")
    return safe if safe == text.lower() and 0 < len(safe) <= 80 else f"{safe[-70:]}-{digest(text)[:6]}"


def natural_key(text: object) -> list[int | str]:
    """Sorts 10 after 9."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", str(text)))]


def shown(path: Path | str) -> str:
    """A path as the user would type it from the working directory."""
    path = Path(path)
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(32).startswith(b"version https://git-lfs"):
            raise UsageError(f"{shown(path)} is a Git LFS pointer, not the file itself: run `git lfs pull`")


def clear(folder: Path, sparing: Sequence[str] = (RECORD,)) -> None:
    """Make a case's folder, or empty it, so that no stale file can pass for a new one."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path in folder.iterdir():
            if path.name not in sparing:
                shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
    except OSError as error:
        raise UsageError(f"cannot write to {folder}: {error.strerror}") from None
