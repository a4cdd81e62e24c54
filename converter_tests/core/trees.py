"""Reads the tree specs in which saved programs say how their tensors are nested.

PyTorch's own reader imports any module that a spec names, and fails on a class that it does not know. Here a spec is
only JSON, and every container that is not one of Python's own becomes a dict or a tuple.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

_TUPLE = "builtins.tuple"
_DICT = "builtins.dict"
_KEPT = (_TUPLE, "builtins.list", _DICT, "collections.OrderedDict")
Branch = str | int | float | None


@dataclass(frozen=True)
class Tree:
    kind: str | None  # None for a leaf
    children: tuple[Tree, ...] = ()
    keys: tuple[Branch, ...] | None = None  # of the children, in a dict

    def paths(self) -> Iterator[tuple[Branch, ...]]:
        """Yield the keys that lead to each leaf. A place in a tuple or a list counts as None."""
        if self.kind is None:
            yield ()
        for key, child in zip(self.keys or [None] * len(self.children), self.children, strict=True):
            for path in child.paths():
                yield (key, *path)

    def encode(self) -> str:
        """Return a spec that PyTorch can read without importing anything."""
        return json.dumps([1, self._as_json()])

    def _as_json(self) -> dict[str, Any]:
        context = None if self.kind is None else json.dumps(self.keys)
        return {"type": self.kind, "context": context, "children_spec": [child._as_json() for child in self.children]}


def read_tree(encoded: str) -> Tree:
    _, root = json.loads(encoded)
    return _tree(root)


def _tree(node: dict[str, Any]) -> Tree:
    if node["type"] is None:
        return Tree(None)
    children = tuple(map(_tree, node["children_spec"]))
    keys = _keys(node)
    if node["type"] in _KEPT:
        return Tree(node["type"], children, keys)
    return Tree(_TUPLE if keys is None else _DICT, children, keys)


def _keys(node: dict[str, Any]) -> tuple[Branch, ...] | None:
    """Return the keys of a container's children, if its context has them."""
    context = node["context"]
    if isinstance(context, dict):  # a defaultdict
        context = context.get("dict_context")
    elif isinstance(context, str) and context.startswith("["):
        context = json.loads(context)
    if not isinstance(context, list):
        return None
    if node["type"] not in _KEPT and len(context) == 2 and all(isinstance(part, list) for part in context):
        context = context[0]  # a dataclass lists the fields that are set, and then those that are None
    return tuple(map(_key, context)) if len(context) == len(node["children_spec"]) else None


def _key(key: Any) -> Branch:
    if isinstance(key, dict):  # a member of an enum
        return str(key.get("name"))
    return str(key) if isinstance(key, list) else key
