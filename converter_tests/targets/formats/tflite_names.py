"""The PyTorch module that made a tensor of a TFLite file, where its name says so, as litert-torch's names do."""

import re
from collections.abc import Collection, Iterable
from typing import Any

from ...core.trace import OWN_FORWARD

_SCOPE = re.compile(r"[\w.<>]*\w\._?[A-Z]\w*(/|$)")  # package.Class/package.Class_attribute/...
_WEIGHTED_STEP = re.compile(r"torch\.nn\.modules\.(linear|conv)\.")


def _name_of(tensor: Any) -> str:
    return str((tensor.name or b"").decode(errors="replace"))


def _kind_of(scope: str) -> str:
    step = scope.rpartition("/")[2]
    return "weighted" if _WEIGHTED_STEP.match(step) else re.sub(r"(\._?[A-Z][A-Za-z0-9]*)_.*", r"\1", step)


def _candidates(tensor: Any) -> list[str]:
    """A fused operator lists its parts last first: relu, batch norm, convolution. The first of them is the layer.

    It also lists other layers of that kind, with which it shares a constant or a reshape.
    """
    scopes = [part for part in _name_of(tensor).split(";") if _SCOPE.match(part)]
    return [scope for scope in scopes if _kind_of(scope) == _kind_of(scopes[-1])]


def sole_scopes(results: Iterable[Any]) -> set[str]:
    """Return the layers that some operator's result names beyond doubt."""
    return {scopes[0] for scopes in map(_candidates, results) if len(scopes) == 1}


def layer_name(output: Any, *weights: Any, of_two_activations: bool = False, taken: Collection[str] = ()) -> str:
    """An output of the file is named after its signature, and then its weights may still tell.

    `taken` are the layers that have operators of their own.
    """
    scopes = next(filter(None, map(_candidates, (output, *weights))), None)
    if not scopes:
        return _name_of(output)[:120]
    scope = next((one for one in scopes if one not in taken), scopes[0])
    # The first step is the model itself. Ours is inside a wrapper, or inside two.
    steps = re.split(r"\.Flat(?:_\w+)?/?", scope, maxsplit=1)[-1].split("/")[1:]
    if of_two_activations and steps and _WEIGHTED_STEP.match(steps[-1]):
        steps.pop()  # it was moved across that layer's reshape, and got the reshape's name
    # Each step reads package.Class_attribute. Class names start with a capital; attributes may hold underscores.
    attributes = [re.sub(r"^.*?\.?_?[A-Z][A-Za-z0-9]*(_[A-Z][A-Za-z0-9]*)*_", "", step, count=1) for step in steps]
    return ".".join(attributes) or OWN_FORWARD
