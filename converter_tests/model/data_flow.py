"""A dispatch mode that follows marked tensors through a call, whatever their values are."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode


class DataFlow(TorchDispatchMode):
    """A mark lies on a tensor's memory, so that views and writes in place carry it too."""

    def __init__(self) -> None:
        super().__init__()
        self._marks: dict[int, frozenset[str]] = {}
        self._in_python: set[str] = set()  # what has become a plain number may steer anything after it

    def marked(self, mark: str, tensor: torch.Tensor) -> torch.Tensor:
        self._marks[_memory(tensor)] = self._on(tensor) | {mark}
        return tensor

    def marks_of(self, tensors: Sequence[torch.Tensor]) -> set[str]:
        """Return the marks of all that these tensors may depend on."""
        return self._in_python | self._on(tensors)

    def _on(self, values: Any) -> frozenset[str]:
        return frozenset[str]().union(*(self._marks.get(_memory(tensor), ()) for tensor in dense_tensors(values)))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        marks = self._on((args, kwargs))
        result = func(*args, **(kwargs or {}))
        results = dense_tensors(result)
        if not results:
            self._in_python |= marks
        for tensor in results:
            self._marks[_memory(tensor)] = marks
        return result


def dense_tensors(values: Any) -> list[torch.Tensor]:
    leaves = pytree.tree_leaves(values)
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided]


def _memory(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
