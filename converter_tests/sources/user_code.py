"""Importing users' files, in a worker, as their own scripts would."""

import importlib
import importlib.machinery
import importlib.util
import itertools
import os
import sys
from pathlib import Path
from types import ModuleType

from ..core.errors import is_users
from ..core.files import digest

_SEEN_UP_TO = f"{__name__}:seen"  # a key in sys.modules, which keeps its modules in the order of their import
_users: set[str] = set()


def _search(folder: Path | str) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


def _without_bytecode() -> None:
    # Bytecode counts as current by size and whole seconds, so it can hide an edit made just after a run.
    sys.dont_write_bytecode = True


def import_module(name: str) -> ModuleType:
    _without_bytecode()
    _search(os.getcwd())
    return importlib.import_module(name)


def package_root(path: Path) -> Path:
    """The folder from which a file is imported: its own, or the one above its outermost package."""
    root = path.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    return root


def import_file(path: Path) -> ModuleType:
    """Import a file so that it can import its neighbours, absolutely or relatively."""
    _without_bytecode()
    root = package_root(path)
    for folder in (os.getcwd(), root, path.parent):
        _search(folder)
    # Its real name where that leads to it, so that a neighbour importing it gets the same module.
    for base in [root] if root != path.parent else [Path.cwd(), root]:
        parts = path.relative_to(base).with_suffix("").parts if path.is_relative_to(base) else ()
        name = ".".join(parts).removesuffix(".__init__")
        if parts and all(part.isidentifier() for part in parts) and _leads_to(parts[0], base):
            module = importlib.import_module(name)
            if module.__file__ and path.samefile(module.__file__):
                return module
    name = f"_converter_tests_{digest(str(path))}"
    if name not in sys.modules:
        loader = importlib.machinery.SourceFileLoader(name, str(path))
        spec = importlib.util.spec_from_file_location(name, path, loader=loader)
        assert spec is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _leads_to(top: str, base: Path) -> bool:
    try:
        spec = importlib.util.find_spec(top)
    except ValueError:
        return False
    places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    return str(base / top) in places or str(base / f"{top}.py") in places


def _is_users(module: object) -> bool:
    # vars(), since lazy modules answer a missing attribute by importing.
    file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    return isinstance(file, str) and os.path.isabs(file) and is_users(file)


def users_modules() -> dict[str, ModuleType]:
    """Return the modules that belong to no installed package, by name. Thousands of others are each looked at once."""
    new = list(itertools.takewhile(_SEEN_UP_TO.__ne__, reversed(sys.modules)))
    sys.modules[_SEEN_UP_TO] = sys.modules.pop(_SEEN_UP_TO, sys)
    found = {name: sys.modules[name] for name in (*_users, *new) if _is_users(sys.modules.get(name))}
    _users.update(found)
    return found


def loaded_files() -> tuple[str, ...]:
    """The source files of those modules."""
    return tuple(sorted({vars(module)["__file__"] for module in users_modules().values()}))
