"""Lists the models of a source, in a worker."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from torch import nn

from ..core.case import Source
from ..core.errors import describe
from ..run.catalogue import Listing
from . import custom, user_code


def list_models(request: tuple[Source, str, bool]) -> Listing:
    source, location, whole_package = request
    if source is Source.TORCHVISION:
        from .zoo import torchvision_sizes

        sizes = torchvision_sizes()
        return Listing(tuple((name, "") for name in sizes), tuple(sizes.values()))
    if source is Source.TIMM:
        import timm

        names = timm.list_models()
        return Listing(tuple((name, "") for name in names), (0,) * len(names), tuple(timm.list_pretrained()))
    if source is Source.CUSTOM:
        models = tuple(_walk(custom))
        return Listing(models, (0,) * len(models))
    module = user_code.import_file(Path(location)) if source is Source.FILE else user_code.import_module(location)
    models = tuple(_walk(module) if whole_package else ((name, location) for name in model_classes(module)))
    others = tuple(name for name in dir(module) if not name.startswith("__"))
    return Listing(models, others=others, sources=tuple({*user_code.loaded_files(), module.__file__ or location}))


def model_classes(module: ModuleType) -> list[str]:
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


def _walk(root: ModuleType) -> Iterator[tuple[str, ...]]:
    """The models of a package and its submodules. One that cannot be imported is listed with the reason."""
    yield from ((name, root.__name__) for name in model_classes(root))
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
                yield location, location, f"importing {location} failed: {describe(error)}"
            else:
                yield from ((name, location) for name in model_classes(module))
