"""Reads an ``.onnx`` file as a `Graph`, and checks that it is what was asked for."""

import functools
import re
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

from onnx import TensorProto

from ...core.artifact import Artifact, Precision
from ...core.errors import CaseError
from ...core.trace import OWN_FORWARD, Grid, Operator
from ..graph import Graph, GraphTensor, refuse_contradictions
from ..interface import Options
from .onnx import (
    DEQUANTIZE,
    FUSED,
    MOVING,
    PRODUCTS,
    QUANTIZE,
    WEIGHTED,
    IndexedModel,
    as_operator,
    attribute,
    check_structure,
    external_files,
    input_at,
    read_model,
    required_inputs,
)
from .onnx_weights import weight_inputs

# Operators that only a quantized file has, beside the casts and those whose names start with QLinear.
_QUANTIZED = {*PRODUCTS, "MatMulNBits", "MatMulBnb4", "GatherBlockQuantized", "QEmbedLayerNormalization", "QMoE"}
_DTYPES = {number: name.lower() for name, number in TensorProto.DataType.items()}
_DTYPES |= {TensorProto.FLOAT: "float32", TensorProto.DOUBLE: "float64", TensorProto.UNDEFINED: ""}
_REDUCED = re.compile(r"u?int(2|4|8|16)|b?float16|float[468]e.*")


def read_graph(path: Path, signature: str = "") -> Graph:
    """A tensor's key is its name."""
    file = IndexedModel(path)
    main = file.model.graph
    # All of it lies in a module called `model` if our wrapper was exported.
    scopes = (_scope(node) for node in file.nodes if not file.constants.issuperset(node.output))
    is_wrapped = all(scope[:1] == ["model"] for scope in scopes if scope is not None)
    bodies = [[_operator(file, node, is_wrapped) for node in graph.node] for graph in file.graphs]
    inputs = {value.name: value.name for value in required_inputs(main)}
    outputs = {value.name: value.name for value in main.output}
    operators = [operator for body in bodies for operator in body]
    tensors = _tensors(file, [*inputs, *outputs])
    weights = functools.partial(weight_inputs, file, operators)
    return Graph(bodies[0], bodies[1:], tensors, inputs, outputs, weights, file, fuses_casts=True)


def _operator(file: IndexedModel, node: Any, is_wrapped: bool) -> Operator:
    scope = _scope(node)
    if scope is None:
        module = str(node.name or "".join(node.output[:1]))[:120]
    else:
        module = ".".join(scope[is_wrapped:]) or OWN_FORWARD
    weights = input_at(node, 1) if node.op_type in (*WEIGHTED, *FUSED, "LSTM", "GRU", "RNN") else ""
    is_float = weights in file.stored and file.type_of(weights) == TensorProto.FLOAT
    return as_operator(node, module, in_float=is_float and not file.readers(weights, QUANTIZE))


def _scope(node: Any) -> list[str] | None:
    """The attributes that lead to the module that a node came from, as either exporter records them."""
    scopes = next((one.value for one in node.metadata_props if one.key == "pkg.torch.onnx.name_scopes"), None)
    if scopes:
        return ["", "", *re.findall(r"'([^']*)'", scopes)][-2].split(".")  # the last is the node itself
    if not node.name.startswith("/"):
        return None
    steps: list[str] = []
    for step in node.name.split("/")[1:-1]:  # a child of a Sequential repeats its parent: /body/body.0/Conv
        parts = step.split(".")
        steps += parts[-1:] if len(parts) > 1 and steps[-len(parts) + 1 :] == parts[:-1] else parts
    return steps


def _tensors(file: IndexedModel, ports: Sequence[str]) -> dict[Hashable, GraphTensor]:
    """ONNX says on operators what other formats say on tensors, so it is gathered from those."""
    precisions = _precisions(file)
    packed = {node.input[1]: attribute(node, "bits", 4) for node in file.nodes if node.op_type == "MatMulNBits"}
    in_blocks = {name for node in file.nodes if attribute(node, "block_size") for name in node.input}
    rounded = {name for node in file.nodes if "Quantize" in node.op_type for name in node.output}
    used = (name for node in file.nodes for name in (*node.input, *node.output) if name)
    tensors: dict[Hashable, GraphTensor] = {}
    for name in dict.fromkeys((*file.stored, *ports, *used)):
        dtype = f"uint{packed[name]}" if name in packed else _DTYPES[file.type_of(name)]
        tensors[name] = GraphTensor(
            name,
            dtype,
            tuple(file.stored[name].dims) if name in file.stored else (),
            precisions.get(name, Precision.FP32),
            is_reduced=name in rounded or bool(_REDUCED.fullmatch(dtype)),
            is_stored=name in file.stored or name in file.literals,
            is_blockwise=name in in_blocks,
            grid=None if name in file.constants else _grid(file, name),
            load=functools.partial(file.array, name),
        )
    return tensors


def _precisions(file: IndexedModel) -> dict[str, Precision]:
    """Return the precision of each tensor that is not FP32. Float16 that is only returned rounds nothing inside."""
    given = [value.name for graph in file.graphs for value in graph.input]
    cast = [node.output[0] for node in file.nodes if node.op_type == "Cast"]
    halves = (name for name in (*file.stored, *given, *cast) if file.type_of(name) == TensorProto.FLOAT16)
    found = {name: Precision.FP16 for name in halves if file.readers(name)}
    found |= {value.name: Precision.INT8 for value in required_inputs(file.model.graph) if _grid(file, value.name)}
    for node in file.nodes:
        kind = node.op_type
        for name in _quantized_inputs(file, node):
            found.setdefault(name, Precision.INT8_DYNAMIC)
        if kind == QUANTIZE and node.input[0] not in file.constants and node.input[1] in file.constants:
            found[node.output[0]] = Precision.INT8
        elif kind in (QUANTIZE, "DynamicQuantizeLinear"):
            found[node.output[0]] = Precision.INT8_DYNAMIC
        elif kind.startswith("QLinear"):
            found[node.output[0]] = Precision.INT8
        elif kind in MOVING and (moved := [found[name] for name in node.input if name in found]):
            found |= dict.fromkeys(node.output if kind == "Split" else node.output[:1], moved[0])
    return found


def _quantized_inputs(file: IndexedModel, node: Any) -> list[str]:
    """Return those that a node reads with a scale. A bias in int32 loses nothing."""
    if node.op_type == DEQUANTIZE:
        return [] if file.type_of(node.input[0]) == TensorProto.INT32 else [node.input[0]]
    if node.op_type not in _QUANTIZED:
        return []
    small = (
        name
        for name in node.input
        if _REDUCED.fullmatch(dtype := _DTYPES[file.type_of(name)]) and "float16" not in dtype
    )
    return [*small, *(node.input[slot.values] for slot in PRODUCTS.get(node.op_type, ()))]


def _grid(file: IndexedModel, name: str) -> Grid | None:
    """Return what a tensor's integers stand for, by the operator that writes or reads them."""
    if not (file.limits_of(name) or file.readers(name, DEQUANTIZE)):
        return None
    return _grid_as_written(file, name) or _grid_as_read(file, name)


def _grid_as_read(file: IndexedModel, name: str) -> Grid | None:
    for node in file.readers(name):
        grid = None
        if node.op_type in (QUANTIZE, DEQUANTIZE, "QGemm") or node.op_type.startswith("QLinear"):
            position = list(node.input).index(name)
            grid = file.grid_of(node, position) if position + 1 < len(node.input) else None
        elif node.op_type in MOVING and node.input[0] == name and file.limits_of(name):
            grid = _grid_as_read(file, node.output[0])
        if grid:
            return grid
    return None


def _grid_as_written(file: IndexedModel, name: str) -> Grid | None:
    node = file.makers.get(name)
    if node is None or not file.limits_of(name):
        return None
    if node.op_type == QUANTIZE:
        return file.grid_of(node)
    if node.op_type == "QLinearConcat":  # the scale and the zero point of its result come first
        return file.grid_of(node, -1)
    if node.op_type.startswith("QLinear") or node.op_type == "QGemm":  # and here last, but for a bias
        scale = 6 if "Conv" in node.op_type else len(node.input) - 2
        return file.grid_of(node, scale - 1)
    return _grid_as_written(file, node.input[0]) if node.op_type in MOVING else None


def weights_beside(path: Path) -> list[Path]:
    return list(external_files(read_model(path), path.parent))


def check(artifact: Artifact, options: Options) -> None:
    check_structure(artifact.path)
    if artifact.precision is Precision.FP32:
        return
    graph = read_graph(artifact.path)
    if graph.precision is not artifact.precision:
        left = ", ".join(graph.float_ops()) or "it has no weights that could be quantized"
        raise CaseError(f"the file should be {artifact.precision}, but is {graph.label}: {left}")
    refuse_contradictions(list(_misread_tensors(graph.native)))


def _misread_tensors(file: IndexedModel) -> Iterator[str]:
    """Yield the tensors that are read with another scale or zero point than they were written with."""
    for writer in file.nodes:
        written = file.grid_of(writer) if writer.op_type == QUANTIZE else None
        if written is None:
            continue
        for read in map(file.grid_of, file.readers(writer.output[0], DEQUANTIZE)):
            if read and max(abs(read.low - written.low), abs(read.high - written.high)) > read.step:
                yield (
                    f"{writer.input[0]} is written for {written.low:.3g} to {written.high:.3g}, "
                    f"and read as {read.low:.3g} to {read.high:.3g}"
                )
