"""A file or a folder gets its name only once it is whole."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from .errors import UsageError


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
