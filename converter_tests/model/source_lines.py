"""Lines of a model's own code, for messages."""

import linecache

from ..core.environment import package_folder
from ..core.errors import PACKAGE
from ..core.files import shown

_TORCH = f"{package_folder('torch')}/"


def is_model_code(filename: str) -> bool:
    in_package = filename.startswith(f"{PACKAGE}/") and not filename.startswith(f"{PACKAGE}/sources/custom/")
    return not in_package and not filename.startswith((_TORCH, "<"))


def source_line(filename: str, line: int) -> str:
    return f"{shown(filename).rpartition('site-packages/')[2]}:{line}: {linecache.getline(filename, line).strip()}"
