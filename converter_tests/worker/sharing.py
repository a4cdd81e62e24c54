"""Files that several cases need, written by the first that comes to them."""

from __future__ import annotations

import contextlib
import json
import shutil
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

from .tracing import TracedLine, traced_lines

_WARNINGS = "warnings.json"


def write_once(folder: Path, shared: Path | None, write: Callable[[], None]) -> None:
    """Put into `folder` what `write` would: a copy of `shared`, if another case has filled that."""
    if shared and shared.is_dir():
        print("another target of this model has exported it with the same options; that export is used")
        for file in shared.iterdir():
            if file.name != _WARNINGS:
                shutil.copyfile(file, folder / file.name)
        _warn_again(json.loads((shared / _WARNINGS).read_text()))
        return
    before = set(folder.iterdir())
    with traced_lines() as warned:
        write()
    if shared:
        # It appears whole or not at all. If it does not, the next case exports for itself.
        with contextlib.suppress(OSError):
            shared.parent.mkdir(exist_ok=True)
            with tempfile.TemporaryDirectory(dir=shared.parent) as draft:
                for file in set(folder.iterdir()) - before:
                    shutil.copyfile(file, Path(draft, file.name))
                Path(draft, _WARNINGS).write_text(json.dumps(warned))
                Path(draft).rename(shared)


def _warn_again(warned: list[TracedLine]) -> None:
    from torch.jit import TracerWarning

    for filename, line, text in warned:
        warnings.warn_explicit(text, TracerWarning, filename, line)
