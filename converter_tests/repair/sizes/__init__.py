"""Gives each result whose size depends on the data a fixed size and a count.

`paths` exports the model with symbolic sizes. `module` runs that graph on the tensors of `padded`, by the rules in
`calls`, `indexing` and `shapes`.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tag, Tensor

from ...core.artifact import Port
from ...core.errors import CaseError
from ...core.recording import Marks, Operation, calling_line, record, record_modules, submodules
from ...core.result import Rewrite
from ...model.flat import Flat, Tensors
from ...targets.interface import Model
from .module import FixedSizes, has_variable_size
from .paths import export_paths

_FIXED = "a fixed size and a count"
_TO_PYTHON = "_local_scalar_dense"  # as when a tensor is a slice's end
_MASKED = "steps under a mask"


def with_fixed_sizes(
    model: Model, size: int | None = None, calls: Iterable[Tensors] = ()
) -> tuple[Model, list[Rewrite]]:
    """Return an equal model in which no size depends on the data, or the model itself if none does.

    An output with a variable number of rows is padded with zeros, and its port names a count, which follows the
    model's own outputs. `size` limits the rows of an output, and the boxes that NMS considers. Without it, an output
    has room for all that it could hold, and NMS for what `calls` need. A `CaseError` says what cannot be done.
    """
    flat = model.module if isinstance(model.module, Flat) else Flat(model.module, (model.example, {}))
    rewrites = _variable_sizes(flat, model.example)
    if not rewrites:
        return model, []
    try:
        if model.dynamic_axes:
            raise CaseError(f"a fixed size would also freeze the dynamic axes (at {rewrites[0].source})")
        graph = export_paths(flat, model.example)
    except Exception:
        if rewrites[0].operator != _TO_PYTHON:
            raise
        return model, []  # most integers that Python takes from a tensor decide no size
    if not any(map(has_variable_size, graph.graph.nodes)):
        return model, []
    fixed = FixedSizes(graph, size)
    if size is None:
        fixed.make_room_for(calls)
    return replace(model, module=fixed, outputs=_ports(model, fixed)), rewrites


def _variable_sizes(flat: Flat, example: Tensors) -> list[Rewrite]:
    """Call the model once, and return the places where the values of its inputs decide a size."""
    from_inputs: Marks[bool] = Marks()
    inputs = [tensor.clone() for tensor in example]
    from_inputs.put(inputs, [True])
    found: dict[str, Rewrite] = {}  # one for each line

    def observe(operation: Operation, result: Any) -> None:
        is_packing = operation.name == "_pack_padded_sequence"
        if is_packing or from_inputs.of(_deciding_size(operation)):
            line = calling_line(Flat.nested, "torchvision")
            if line not in found or found[line].operator == _TO_PYTHON or operation.name == "nms":
                module = running[-1].name if running else ""
                found[line] = Rewrite(module, operation.name, line, _MASKED if is_packing else _FIXED)
        from_inputs.propagate(operation, result)

    with torch.no_grad(), flat.called(), record_modules(submodules(flat.model)) as running, record(observe):
        flat(*inputs)
    certain = [rewrite for rewrite in found.values() if rewrite.operator != _TO_PYTHON]
    return certain or list(found.values())


def _deciding_size(operation: Operation) -> Sequence[Tensor]:
    """Return the operands whose values may decide the size of the operator's result, or of a later one."""
    operands = operation.operands
    if operation.name == "index":
        return [index for index in operands[1:] if index.dtype in (torch.bool, torch.uint8)]
    if operation.name == _TO_PYTHON:
        return [tensor for tensor in operands if tensor.dtype in (torch.int32, torch.int64)]
    return operands if Tag.dynamic_output_shape in operation.func.tags or operation.name == "nms" else []


def _ports(model: Model, fixed: FixedSizes) -> tuple[Port, ...]:
    with torch.no_grad():
        outputs, counts = fixed.padded(*model.example)
    taken = {port.name for port in (*model.inputs, *model.outputs)}
    names = ["count" if len(counts) == 1 else f"count_{number}" for number in range(len(counts))]
    while taken.intersection(names):
        names = [f"{name}_" for name in names]
    ports = [
        port if count is None else replace(port, shape=tuple(values.shape), row_axis=axis, count=names[count])
        for port, (values, axis, count) in zip(model.outputs, outputs, strict=True)
    ]
    return (*ports, *(Port(name, (1,), dtype="int32", is_count=True) for name in names))
