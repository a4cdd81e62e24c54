"""Lines of a model's own code, for messages."""

import inspect
import linecache
from collections.abc import Callable

from ..core.environment import package_folder
from ..core.errors import PACKAGE
from ..core.files import shown

_TORCH = f"{package_folder('torch')}/"


def is_model_code(filename: str) -> bool:
    in_package = filename.startswith(f"{PACKAGE}/") and not filename.startswith(f"{PACKAGE}/sources/custom/")
    return not in_package and not filename.startswith((_TORCH, "<"))


def source_line(filename: str, line: int) -> str:
    return f"{shown(filename).rpartition('site-packages/')[2]}:{line}: {linecache.getline(filename, line).strip()}"


def calling_line(outermost: Callable[..., object]) -> str:
    """Return the innermost line of the model's code that is running now, within a call of that function."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not outermost.__code__:
        if is_model_code(frame.f_code.co_filename):
            return source_line(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return ""
