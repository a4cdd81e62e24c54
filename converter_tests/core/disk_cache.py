"""Remembers between runs what is slow to find out."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from . import store
from .errors import UsageError
from .files import write_text

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class _Entry:
    key: str
    value: Any


@dataclass(frozen=True)
class DiskCache(Generic[_Value]):
    """One value in a JSON file. A file that is damaged or cannot be written costs only time."""

    file: Path
    kind: type[_Value]  # anything that `store.decode` builds, such as a dataclass or dict[str, bool]
    key: str  # a digest of all that the value depends on. The stamps in `environment` are made for it

    def read(self) -> _Value | None:
        """Return the value, if it was written with the same key."""
        with contextlib.suppress(UsageError, ValueError):
            entry = store.decode(_Entry, store.read_json(self.file))
            if entry.key == self.key:
                return store.decode(self.kind, entry.value)
        return None

    def write(self, value: _Value) -> None:
        """Replace the file in one step, so that other processes may read and write it meanwhile."""
        with contextlib.suppress(OSError, UsageError):
            self.file.parent.mkdir(parents=True, exist_ok=True)
            write_text(self.file, store.to_json(_Entry(self.key, value)))
