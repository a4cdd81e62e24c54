"""Finds the lines that make a model give two results for one input."""

from collections.abc import Callable
from typing import Any

import torch

from ..core.recording import Marks, Operation, calling_line, dense_tensors, record
from .flat import Flat, Tensors, tensors_in, to_numpy


def random_lines(flat: Flat, inputs: Tensors) -> list[str]:
    """Return the lines at which two calls begin to differ, if the difference reaches an output.

    Values are compared, so NumPy's and Python's generators and a global counter are found as well as PyTorch's own.
    """
    first_call: list[int] = []
    _call(flat, inputs, lambda operation, result: first_call.append(_digest(operation, result)))
    earlier = iter(first_call)
    marks = Marks[str]()

    def mark(operation: Operation, result: Any) -> None:
        differs = next(earlier, None) != _digest(operation, result)
        marks.propagate(operation, result)
        is_drawn = torch.Tag.nondeterministic_seeded in operation.func.tags
        is_unwritten = "empty" in operation.name or operation.func.is_view
        if differs and not is_unwritten and (is_drawn or not marks.of(result)):
            marks.put(result, {*marks.of(result), calling_line(Flat.nested)})

    outputs = _call(flat, inputs, mark)
    return sorted(filter(None, marks.of(outputs)))


@torch.no_grad()
def _call(flat: Flat, inputs: Tensors, observe: Callable[[Operation, Any], object]) -> Tensors:
    copies = [tensor.clone() for tensor in inputs]
    with flat.called(), record(observe):
        return tensors_in(flat.nested(*copies))


def _digest(operation: Operation, result: Any) -> int:
    return hash((operation.name, *(to_numpy(tensor).tobytes() for tensor in dense_tensors(result))))
