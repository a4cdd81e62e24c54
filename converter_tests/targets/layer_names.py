"""Which of a file's operators the option `keep_float` means. Its names are those of PyTorch's modules."""

from collections.abc import Iterable, Sequence
from typing import Any

from ..core.errors import UsageError, some, suggest
from ..core.trace import Operator
from .module_calls import full_names

OWN = "forward"  # the operators that a module with children computes itself


def layers_of(flat: Any, example: Sequence[Any], operators: Sequence[Operator]) -> list[str]:
    """Return each operator's layer. `flat` is the model in our wrapper."""
    return layers_named(flat, full_names(flat, example, operators))


def layers_named(flat: Any, modules: Iterable[str]) -> list[str]:
    """Return the layer that an operator of each of those modules belongs to."""
    known = dict(flat.model.named_modules())
    layers = []
    for name in modules:
        while name not in known:
            name = name.rpartition(".")[0]
        has_children = next(known[name].children(), None) is not None
        layers.append(name if name and not has_children else f"{name}.{OWN}".lstrip("."))
    return layers


def kept_in_float(names: Sequence[object], layers: Sequence[str]) -> list[bool]:
    """Return for each operator whether one of the names covers its layer. A module covers all that lies in it."""
    covered: set[str] = set()
    for name in map(str, names):
        inside = {layer for layer in layers if layer == name or layer.startswith(f"{name}.")}
        if not inside:
            hint = suggest(name, layers) or f" Its layers are: {some(dict.fromkeys(layers))}."
            raise UsageError(
                f"keep_float names no layer of the file: {name}.{hint} "
                "A normalisation or an activation is often fused into the layer before it"
            )
        covered |= inside
    if names and covered == set(layers):
        raise UsageError("keep_float covers every layer, so nothing is left to quantize")
    return [layer in covered for layer in layers]
