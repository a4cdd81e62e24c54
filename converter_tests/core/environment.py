"""What is installed and what machine this is, found without importing any of it."""

import contextlib
import importlib.metadata
import importlib.util
import os
import platform
import re
import sys
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from . import resources
from .files import GIB, digest, walk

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
# The variables that tell one terminal or test runner from the next, and our own, which arrive as settings.
_BOOKKEEPING = re.compile(
    r"_|SHLVL|PWD|OLDPWD|PS1|COLUMNS|LINES|COLORTERM|LS_COLORS|STY|WINDOW|WINDOWID|DISPLAY|GPG_TTY|PYTHONHASHSEED|IS_CI|CI"
    r"|(TERM|TMUX)(_\w+)?|(SSH|XDG_SESSION|DBUS|VSCODE|GNOME_TERMINAL|KONSOLE|KITTY|WT|PYTEST|CONVERTER_TESTS)_\w+"
    r"|TORCHINDUCTOR_CACHE_DIR"  # importing PyTorch's compiler sets it
)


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
        try:
            for file in walk(path) if os.path.isdir(path) else [path]:
                if not file.endswith("/blacklist.yaml"):  # it decides what runs, not how it ends
                    add(file)
        except OSError as error:
            seen.append(str(error))  # the worker meets it too, and reports it
    return digest(seen)


def package_stamp(name: str) -> str:
    folder = package_folder(name)
    return stamp([folder] if folder else [])


def installed_stamp() -> str:
    """Changes when any package is installed, upgraded or removed, or when imports would look elsewhere."""
    # Without the working directory, which only some ways of starting Python put on the path.
    folders = {Path(entry).absolute() for entry in sys.path} - {Path.cwd()}
    kinds = ("*.dist-info/METADATA", "*.egg-info/PKG-INFO", "*.pth")
    records = sorted({file for folder in folders for kind in kinds for file in folder.glob(kind)})
    searched = [os.path.abspath(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    return digest(stamp(records), searched)


def variables_stamp() -> str:
    """Changes with any environment variable that a model, a converter or a runtime might read."""
    return digest(sorted(item for item in os.environ.items() if not _BOOKKEEPING.fullmatch(item[0])))


def cpu_name() -> str:
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


def describe_machine(packages: Iterable[str]) -> dict[str, Any]:
    return {
        "started": datetime.now(UTC).isoformat(timespec="milliseconds"),
        "platform": platform.platform(),
        "python": platform.python_version(),
        "cpu": cpu_name(),
        "cores": resources.cores(),
        "memory_gib": round(resources.total_memory() / GIB, 1),
        "packages": versions(packages),
    }
