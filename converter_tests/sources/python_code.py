"""The classes, factories and instances in a user's Python file or module."""

import copy
import functools
import importlib
import inspect
import os
import runpy
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn
from torch.export import ExportedProgram

from ..core.case import ModelRef
from ..core.errors import UsageError, describe
from ..core.syntax import parse_arguments
from . import Listed, Listing, user_code
from .built import Built, seed_everything
from .programs import as_built


def list_models(location: str) -> Listing:
    """`location` is a file's absolute path, a module's name, or ``package.*`` for a package with all its modules."""
    module = _import(location.removesuffix(".*"))
    models = walk(module) if location.endswith(".*") else (Listed(name, location) for name in _model_classes(module))
    return Listing(
        tuple(models),
        names=tuple(name for name in dir(module) if not name.startswith("__")),
        code_files=tuple(sorted({*user_code.loaded_files(), module.__file__ or location.removesuffix(".*")})),
    )


def load(model: ModelRef, seed: int, trained: bool) -> Built:
    return as_built(instantiate(_import(model.location), model, seed))


def _import(location: str) -> ModuleType:
    return user_code.import_file(Path(location)) if os.path.isabs(location) else user_code.import_module(location)


def _model_classes(module: ModuleType) -> list[str]:
    """The public nn.Module classes that a module itself defines, and that need no arguments."""
    return [
        name
        for name, value in vars(module).items()
        if inspect.isclass(value)
        and issubclass(value, nn.Module)
        and (value.__module__, value.__name__) == (module.__name__, name)
        and not name.startswith("_")
        and not inspect.isabstract(value)
        and value.forward is not nn.Module.forward
        and _needs_no_arguments(value)
    ]


def _needs_no_arguments(kind: type[nn.Module]) -> bool:
    try:
        inspect.signature(kind.__init__).bind(None)
    except TypeError:
        return False
    return True


def walk(root: ModuleType) -> Iterator[Listed]:
    """The models of a package and its submodules. One that cannot be imported is listed with the reason."""
    yield from (Listed(name, root.__name__) for name in _model_classes(root))
    for folder in map(Path, getattr(root, "__path__", ())):
        for file in sorted(folder.rglob("*.py")):
            parts = file.relative_to(folder).with_suffix("").parts
            parts = parts[:-1] if parts[-1] == "__init__" else parts
            if not parts or parts[-1] == "__main__" or any("." in part for part in parts):
                continue
            location = ".".join((root.__name__, *parts))
            try:
                module = importlib.import_module(location)
            except (Exception, SystemExit) as error:
                yield Listed(location, location, problem=f"importing {location} failed: {describe(error)}")
            else:
                yield from (Listed(name, location) for name in _model_classes(module))


def instantiate(home: ModuleType, model: ModelRef, seed: int) -> Any:
    """`home` is the module that defines the model."""
    args, kwargs = parse_arguments(model.arguments)
    first, *rest = model.attribute.split(".")
    found = functools.reduce(getattr, rest, getattr(home, first))
    seed_everything(seed)  # again, since a first import may have drawn numbers
    if isinstance(found, nn.Module | ExportedProgram):
        if model.arguments:
            raise UsageError(f"{model.attribute} is an instance, so it takes no constructor arguments")
        if seed and home.__file__:  # an instance is built by running its file
            again = runpy.run_module(home.__name__) if home.__package__ else runpy.run_path(home.__file__)
            found = functools.reduce(getattr, rest, again[first])
        return copy.deepcopy(found)
    if not callable(found):
        raise UsageError(f"{model.name} is a {type(found).__name__}, not an nn.Module class, factory or instance")
    try:
        inspect.signature(found).bind(*args, **kwargs)
    except TypeError as error:
        example = f"{model.name.removesuffix(model.arguments)}(name=value)"
        raise UsageError(f"cannot call {model.attribute}: {error}. Give arguments as '{example}'") from None
    module = found(*args, **kwargs)
    if not isinstance(module, nn.Module | ExportedProgram):
        raise UsageError(f"{model.name} returned a {type(module).__name__}, not an nn.Module")
    return module
