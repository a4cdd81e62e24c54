"""What is installed and what machine this is, found without importing any of it."""

import contextlib
import importlib.metadata
import importlib.util
import os
import platform
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from . import resources
from .files import GIB, digest

# For a package whose name is not that of its distribution, or whose work is partly done by others.
_DISTRIBUTIONS = {
    "converter_tests": ("torch", "numpy", "pillow"),
    "litert_torch": ("litert-converter", "jax"),
    "ai_edge_litert": ("tensorflow", "tensorflow-cpu"),
    "tinynn": ("TinyNeuralNetwork",),
    "onnxscript": ("onnx-ir",),
    "onnxruntime": ("onnxruntime-gpu",),
    "tvm": ("apache-tvm",),
}


def package_folder(name: str) -> Path | None:
    """Where an import of a top-level package would find it. A bare folder of that name does not count."""
    try:
        spec = importlib.util.find_spec(name)
        if not (spec and spec.submodule_search_locations):
            return None
        if spec.origin:
            return Path(spec.origin).parent
        return Path(str(importlib.metadata.distribution(name).locate_file(name)))  # it has no __init__.py
    except (ImportError, ValueError):
        return None


def missing_extra(extra: str, *packages: str) -> str:
    """Why an extra cannot be used, or nothing."""
    absent = [name for name in packages if package_folder(name) is None]
    if not absent:
        return ""
    wanted = f".[{extra}]" if extra else "."
    return f'{", ".join(absent)} is not installed. In a clone of converter-tests, run: pip install "{wanted}"'


def versions(packages: Iterable[str]) -> dict[str, str]:
    """Of the distributions behind this package and the given ones."""
    found = {}
    for package in dict.fromkeys(("converter_tests", *packages)):
        names = (package.replace("_", "-"), *_DISTRIBUTIONS.get(package, ()))
        for name in names:
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                found[name] = importlib.metadata.version(name)
        if found.keys().isdisjoint(names) and package_folder(package):
            found[names[-1]] = "checkout"
    return found


def stamp(paths: Iterable[Path | str]) -> str:
    """Changes whenever one of the files, or one inside one of the folders, is written, added or removed."""
    seen: list[object] = []

    def add(file: str) -> None:
        try:
            status = os.stat(file)
            seen.append((file, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        except OSError:
            seen.append(file)

    for path in map(str, paths):
        if not os.path.isdir(path):
            add(path)
        for folder, folders, files in os.walk(path):
            folders[:] = sorted(name for name in folders if name != "__pycache__" and not name.startswith("."))
            # The blacklist decides what runs, not how it ends.
            for name in sorted(set(files) - {"blacklist.yaml"}):
                add(os.path.join(folder, name))
    return digest(seen)


def package_stamp(name: str) -> str:
    folder = package_folder(name)
    return stamp([folder] if folder else [])


def _cpu() -> str:
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


def describe_machine(packages: Iterable[str]) -> dict[str, Any]:
    return {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "platform": platform.platform(),
        "python": platform.python_version(),
        "cpu": _cpu(),
        "cores": resources.cores(),
        "memory_gib": round(resources.total_memory() / GIB, 1),
        "packages": versions(packages),
    }
