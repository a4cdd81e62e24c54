"""Lines of a model's own code, for messages."""

from __future__ import annotations

import linecache

from ..core.environment import package_folder
from ..core.errors import PACKAGE
from ..core.files import shown

_TORCH = f"{package_folder('torch')}/"


def is_model_code(filename: str) -> bool:
    ours = filename.startswith(f"{PACKAGE}/") and not filename.startswith(f"{PACKAGE}/sources/custom/")
    return not ours and not filename.startswith((_TORCH, "<"))


def source_line(filename: str, line: int) -> str:
    return f"{shown(filename).rpartition('site-packages/')[2]}:{line}: {linecache.getline(filename, line).strip()}"
