"""Graphs that nobody wrote. `random/7` is the same Python source on every machine."""

import linecache

from ...core.case import ModelRef
from ...core.errors import UsageError
from ..built import Built
from .writer import write_graph


def load(model: ModelRef, seed: int, trained: bool) -> Built:
    if model.arguments:
        raise UsageError(f"random/{model.attribute} takes no arguments")
    source = write_graph(int(model.attribute))
    name = f"{model.name}/model.py"
    linecache.cache[name] = (
        len(source),
        None,
        source.splitlines(keepends=True),
        name,
    )  # so that messages quote its lines
    namespace = {"__name__": "graph"}
    exec(compile(source, name, "exec"), namespace)  # our own text, from a number
    return Built(namespace["Graph"](), source=source)  # type: ignore[operator]
