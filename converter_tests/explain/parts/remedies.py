"""The faults that have a known way round. A remedy is only a guess until a part has passed with it."""

import copy
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn

from ...model.flat import Flat, Tensors
from . import replacements

Arguments = dict[str, Any]


@dataclass(frozen=True)
class Remedy:
    operators: tuple[str, ...]  # without a closing "2d"
    advice: str
    function: Callable[..., Any] | None = None
    # The function's arguments, from the operator's and the shape of its result. None where it does not apply.
    translate: Callable[[Arguments, tuple[int, ...]], Arguments | None] = lambda given, shape: None

    @property
    def text(self) -> str:
        return f"{self.advice}\n{inspect.getsource(self.function).strip()}" if self.function else self.advice


def _subtraction(given: Arguments, shape: tuple[int, ...]) -> Arguments | None:
    a, b = (given["other"], given["self"]) if given["operator"] == "rsub" else (given["self"], given["other"])
    return {"a": a, "b": b} if given["alpha"] == 1 and isinstance(b, fx.Node) else None


def _pooling(given: Arguments, shape: tuple[int, ...]) -> Arguments | None:
    size = list(given["kernel_size"])
    axes = int(given["operator"][-2])
    words = {"stride": given["stride"] or None, "padding": given["padding"], "divisor": given.get("divisor_override")}
    return {"x": given["self"], "size": size * (axes // len(size)), **words} if words["divisor"] else None


def _attention(given: Arguments, shape: tuple[int, ...]) -> Arguments | None:
    return {name: value for name, value in given.items() if name != "operator"} if given["attn_mask"] else None


def _slice(given: Arguments, shape: tuple[int, ...]) -> Arguments | None:
    axis = given["dim"]
    values = given["src"]
    start = slice(given.get("index", given.get("start")), None).indices(shape[axis])[0]
    if "index" in given:
        with values.graph.inserting_after(values):
            values = values.graph.call_function(torch.unsqueeze, (values, axis))
    return {"x": given["self"], "values": values, "axis": axis, "start": start} if given.get("step", 1) == 1 else None


WRITE = "a write into a slice"
STRIDED = "strided constants"
REMEDIES = {
    "nearest resizing": Remedy(
        ("upsample_nearest",),
        "in place of nearest-neighbour F.interpolate or nn.Upsample, call this with the size that you want:",
        replacements.resize_nearest,
        lambda given, shape: {"x": given.get("input", given.get("self")), "size": shape[2:]},
    ),
    "a subtraction from a constant": Remedy(
        ("rsub", "sub"), "in place of a - b, call subtract(a, b):", replacements.subtract, _subtraction
    ),
    "divisor_override": Remedy(
        ("avg_pool",),
        "in place of average pooling with divisor_override, call this:",
        replacements.average_pool,
        _pooling,
    ),
    "the exact GELU": Remedy(
        ("gelu",),
        "in place of F.gelu or nn.GELU, call this:",
        replacements.gelu,
        lambda given, shape: {"x": given["self"]} if given["approximate"] == "none" else None,
    ),
    "the approximate GELU": Remedy(
        ("gelu",),
        'in place of GELU with approximate="tanh", call this:',
        replacements.gelu_tanh,
        lambda given, shape: {"x": given["self"]} if given["approximate"] == "tanh" else None,
    ),
    "a fully masked row": Remedy(
        ("scaled_dot_product_attention",),
        "define this, and set F.scaled_dot_product_attention = attention. It gives a fully masked row zeros:",
        replacements.attention,
        _attention,
    ),
    WRITE: Remedy(
        ("slice_scatter", "select_scatter"),
        "in place of x[:, start:stop] = values, or += and the like, write x = with_slice(x, values, 1, start):",
        replacements.with_slice,
        _slice,
    ),
    STRIDED: Remedy((), "call .contiguous() on each transposed or sliced constant, where __init__ stores it"),
}


def remedied(piece: nn.Module, name: str, example: Tensors) -> nn.Module | None:
    """A copy with the remedy in every place that it applies to. None if there is no such place."""
    flat = Flat(copy.deepcopy(piece), (example, {}))
    flat.evaluate(example)  # which shows whether it writes to its inputs
    if name == STRIDED:
        strided = [tensor for tensor in (*flat.parameters(), *flat.buffers()) if not tensor.is_contiguous()]
        for tensor in strided:
            tensor.data = tensor.data.contiguous()
        return flat if strided else None
    with torch.no_grad():
        program = torch.export.export(flat, tuple(tensor.clone() for tensor in example), strict=False)
    # With nothing to decompose, that only turns writes into operators that return a new tensor.
    module = (program.run_decompositions({}) if name == WRITE else program).module(check_guards=False)
    if not [node for node in list(module.graph.nodes) if _replace(node, REMEDIES[name])]:
        return None
    for node in list(module.graph.nodes):
        if node.target is torch.ops.aten.copy.default:  # what is left of the write, beside the new slice
            node.target = torch.ops.aten.expand_as.default
            node.args = (node.args[1], node.args[0])
        elif node.target is torch.ops.aten._assert_tensor_metadata.default:
            module.graph.erase_node(node)
    return fx.GraphModule(module, module.graph).eval()


def _replace(node: fx.Node, remedy: Remedy) -> bool:
    schema = getattr(node.target, "_schema", None)
    operator = schema.name.partition("::")[2] if schema else ""
    if not (schema and remedy.function and re.sub(r"\dd$", "", operator) in remedy.operators):
        return False
    given = {argument.name: argument.default_value for argument in schema.arguments} | {"operator": operator}
    given |= {argument.name: value for argument, value in zip(schema.arguments, node.args, strict=False)}
    arguments = remedy.translate(given | node.kwargs, tuple(node.meta["val"].shape))
    if arguments is None:
        return False
    node.target = remedy.function
    node.args = ()
    node.kwargs = arguments
    return True
