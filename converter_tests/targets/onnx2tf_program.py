"""Finds onnx2tf. Its pinned packages conflict with ours, so it runs as a program from an environment of its own."""

import importlib.metadata
import shutil
import sys
from pathlib import Path

_OURS = Path(sys.prefix, "onnx2tf", "bin")  # where scripts/setup puts it


def program() -> Path | None:
    found = shutil.which("onnx2tf") or shutil.which("onnx2tf", path=_OURS)
    return Path(found).resolve() if found else None


def why_missing() -> str:
    if program():
        return ""
    return (
        "the program onnx2tf is not on PATH. In a clone of converter-tests, run: scripts/setup --onnx2tf. "
        "Elsewhere, install onnx2tf in a Python 3.12 environment of its own, and link its program into a folder on PATH"
    )


def _site_folders() -> list[Path]:
    found = program()
    return sorted(found.parent.parent.glob("lib/python3.*/site-packages")) if found else []


def files() -> list[Path]:
    """Return those whose change makes earlier passes run again."""
    return [*filter(None, [program()]), *(folder / "onnx2tf" for folder in _site_folders())]


def versions() -> dict[str, str]:
    found = importlib.metadata.distributions(name="onnx2tf", path=list(map(str, _site_folders())))
    return {distribution.name: distribution.version for distribution in found}
