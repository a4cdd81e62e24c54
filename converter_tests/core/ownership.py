"""Tells the files that we wrote from everybody else's, so that only ours are deleted or overwritten.

A folder that we write to has a list of our files, each with its hash. A file that is not on the list, or that somebody
has changed since, is moved out of the way.
"""

import contextlib
import json
import sys
import tempfile
from collections.abc import Container, Iterable
from datetime import datetime
from pathlib import Path

from .errors import UsageError
from .files import LOG, RECORD, clear, sha256, shown, write_text
from .store import decode, read_json

LIST = ".written-by-converter-tests"
SET_ASIDE = "set-aside"  # in the output folder


def record_as_ours(folder: Path, files: Iterable[Path]) -> None:
    """Replace the folder's list with these files."""
    hashes = {str(file.relative_to(folder)): sha256(file) for file in files if file.is_file()}
    if hashes:
        write_text(folder / LIST, json.dumps(hashes))


def not_ours(files: Iterable[Path], lists: Iterable[Path]) -> list[Path]:
    """Return the files that exist, and that none of the lists vouches for as they are now."""
    known: set[tuple[Path, str]] = set()
    for path in lists:
        with contextlib.suppress(UsageError, ValueError):  # a damaged list vouches for nothing
            hashes = decode(dict[str, str], read_json(path))
            known.update((path.parent / name, digest) for name, digest in hashes.items())
    listed = {file for file, _ in known}

    def is_ours(file: Path) -> bool:
        return file in listed and file.is_file() and (file, sha256(file)) in known

    return [file for file in files if (file.exists() or file.is_symlink()) and not is_ours(file)]


def set_aside(files: Iterable[Path], out: Path) -> None:
    """Move files of the output folder to a new folder in it, and tell the user where each went."""
    files = list(files)
    if not files:
        return
    try:
        (out / SET_ASIDE).mkdir(exist_ok=True)
        home = Path(tempfile.mkdtemp(prefix=f"{datetime.now():%Y-%m-%d}-", dir=out / SET_ASIDE))
        for file in files:
            destination = home / file.relative_to(out)
            destination.parent.mkdir(parents=True, exist_ok=True)
            file.rename(destination)
            with contextlib.suppress(OSError, ValueError):  # a run goes on when nobody is reading
                print(f"{shown(file)} is not as we wrote it, so it was moved to {shown(destination)}", file=sys.stderr)
    except OSError as error:
        raise UsageError(f"cannot move {error.filename} out of the way: {error.strerror}") from None


def case_files(folder: Path) -> list[Path]:
    """Return the files under a case's folder, without its bookkeeping. Links are listed, and never followed."""
    files = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(file for file in files if file.name not in (LIST, LOG, RECORD))


def make_room(folder: Path, out: Path) -> None:
    """Empty a case's folder before the case runs. Our files are deleted, and any others are set aside."""
    log = [folder / LOG] if (folder / LIST).exists() else []  # with no list, nothing shows that it was edited
    set_aside(not_ours([*case_files(folder), *log], folder.rglob(LIST)), out)
    clear(folder)


def record_case(folder: Path, but: Container[Path] = ()) -> None:
    """Note that all the files in a case's folder are ours. It must have been emptied before the case ran."""
    with contextlib.suppress(UsageError):  # without the list, the next run only sets more files aside
        record_as_ours(folder, [file for file in (*case_files(folder), folder / LOG) if file not in but])
