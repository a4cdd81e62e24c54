"""Objects that hold tensors, such as a transformer's cache, as containers among a model's inputs and outputs."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

from .state import is_plain_object

_DEPTH = 4  # of objects in objects


def fields_of(value: Any, depth: int = 0) -> dict[str, Any]:
    """The public attributes that hold tensors. Nothing, unless it is a plain object."""
    if callable(value) or depth > _DEPTH or not is_plain_object(value):
        return {}
    return {
        name: item
        for name, item in vars(value).items()
        if not name.startswith("_")
        and any(isinstance(leaf, torch.Tensor) or fields_of(leaf, depth + 1) for leaf in pytree.tree_leaves(item))
    }


@dataclass(frozen=True)
class _Rest:
    """What an object is besides its tensors. The first example's stands for every example's."""

    kind: Any
    names: tuple[str, ...]
    others: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Rest) and (self.kind, self.names) == (other.kind, other.names)

    def __hash__(self) -> int:
        return hash((self.kind, self.names))


@dataclass(frozen=True)
class Opened:
    rest: _Rest
    fields: list[Any]


pytree.register_pytree_node(
    Opened,
    lambda one: (one.fields, one.rest),
    lambda fields, rest: Opened(rest, list(fields)),
    flatten_with_keys_fn=lambda one: (
        list(zip(map(pytree.GetAttrKey, one.rest.names), one.fields, strict=True)),
        one.rest,
    ),
)


def opened(value: Any, depth: int = 0) -> Any:
    """With such objects in a form that pytrees see into."""

    def open_one(leaf: Any) -> Any:
        fields = fields_of(leaf, depth)
        if not fields:
            return leaf
        others = {name: item for name, item in vars(leaf).items() if name not in fields}
        return Opened(_Rest(type(leaf), tuple(fields), others), opened(list(fields.values()), depth + 1))

    return pytree.tree_map(open_one, value)


def closed(value: Any) -> Any:
    """The inverse of `opened`. The objects are new, since a call may change them."""

    def close_one(leaf: Any) -> Any:
        if not isinstance(leaf, Opened):
            return leaf
        made = object.__new__(leaf.rest.kind)
        vars(made).update(pytree.tree_map(lambda item: item, leaf.rest.others))
        vars(made).update(zip(leaf.rest.names, closed(leaf.fields), strict=True))
        return made

    return pytree.tree_map(close_one, value, is_leaf=lambda one: isinstance(one, Opened))
