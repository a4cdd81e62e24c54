"""What an ``.onnx`` file's graph says about its precision."""

import functools
import math
import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, numpy_helper

from ...core.artifact import Artifact, Precision
from ...core.errors import CaseError, some
from ...core.trace import OWN_FORWARD, Grid, Operator, ReducedConstant, Roundings
from .onnx import read_inlined
from .onnx_editing import graphs_in
from .onnx_operators import FUSED, PRODUCTS, WEIGHTED, attribute, input_at

QUANTIZE = "QuantizeLinear"
DEQUANTIZE = "DequantizeLinear"
# Operators that only a quantized file has.
_QUANTIZED = {*PRODUCTS, "DynamicQuantizeLinear", "MatMulNBits", "MatMulBnb4", "GatherBlockQuantized"}
_QUANTIZED |= {"QEmbedLayerNormalization", "QMoE"}
_LIMITS: dict[int, tuple[int, int]] = {
    TensorProto.INT4: (-8, 7),
    TensorProto.UINT4: (0, 15),
    TensorProto.INT8: (-128, 127),
    TensorProto.UINT8: (0, 255),
    TensorProto.INT16: (-32768, 32767),
    TensorProto.UINT16: (0, 65535),
}
_NOT_REDUCED = ("FLOAT", "DOUBLE", "INT32", "INT64", "UINT32", "UINT64", "BOOL", "STRING", "COMPLEX64", "COMPLEX128")
# These only move values, so their first output has the type of their first input, and none of its values is new.
_MOVING = {"Identity", "Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Gather", "Expand", "Tile"}
_MOVING |= {"Concat", "Split", "Pad", "MaxPool", "DepthToSpace", "SpaceToDepth"}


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


class Graph:
    """`model` need not have its large weights loaded."""

    def __init__(self, model: Any, folder: Path) -> None:
        self.model = model
        self._folder = folder
        graphs = list(graphs_in(model.graph))
        self.nodes = [node for graph in graphs for node in graph.node]
        self.makers = {name: node for node in self.nodes for name in node.output}
        self.stored = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
        for node in self.nodes:
            tensor = attribute(node, "value") if node.op_type == "Constant" else None
            if tensor is not None:
                self.stored[node.output[0]] = tensor

    @functools.cached_property
    def constants(self) -> set[str]:
        """The tensors that do not depend on the input: stored ones, and what is computed from those alone."""
        known = set(self.stored)
        # A body may read what the graph around it has computed, so that comes first.
        for graph in reversed(list(graphs_in(self.model.graph))):
            for node in graph.node:
                if node.op_type not in ("If", "Loop") and known.issuperset(filter(None, node.input)):
                    known.update(node.output)
        return known

    @functools.cached_property
    def _readers(self) -> dict[str, list[Any]]:
        readers = defaultdict(list)
        for node in self.nodes:
            for name in node.input:
                readers[name].append(node)
        return readers

    def readers(self, name: str, kind: str = "") -> list[Any]:
        """Return the nodes that read a tensor, or only those of one kind."""
        return [node for node in self._readers.get(name, ()) if kind in ("", node.op_type)]

    @functools.cached_property
    def _declared_types(self) -> dict[str, int]:
        values = (
            one for graph in graphs_in(self.model.graph) for one in (*graph.input, *graph.value_info, *graph.output)
        )
        return {one.name: one.type.tensor_type.elem_type for one in values}

    def type_of(self, name: str) -> int:
        """Return the element type of a tensor that is stored, declared or quantized, or else UNDEFINED."""
        if name in self.stored:
            return int(self.stored[name].data_type)
        maker = self.makers.get(name)
        if self._declared_types.get(name) or maker is None:
            return self._declared_types.get(name, TensorProto.UNDEFINED)
        if maker.op_type == QUANTIZE:
            zero = input_at(maker, 2)
            return self.type_of(zero) if zero else attribute(maker, "output_dtype") or TensorProto.UINT8
        if maker.op_type == "Cast":
            return int(attribute(maker, "to"))
        if maker.op_type in ("QLinearConcat", "QLinearWhere"):
            return self.type_of(maker.input[-1])
        keeps_type = maker.op_type in (*_MOVING, "Relu", "Clip", "Resize", "NhwcMaxPool", "QGemm")
        return (
            self.type_of(maker.input[0]) if keeps_type or maker.op_type.startswith("QLinear") else TensorProto.UNDEFINED
        )

    def stored_shape(self, name: str) -> tuple[int, ...]:
        return tuple(self.stored[name].dims) if name in self.stored else ()

    def limits_of(self, name: str) -> tuple[int, int] | None:
        """Return the lowest and the highest value of a quantized tensor's type."""
        return _LIMITS.get(self.type_of(name))

    @functools.cached_property
    def _is_wrapped(self) -> bool:
        """Whether all of it lies in a module called `model`, as in our wrapper."""
        scopes = (_scope(node) for node in self.nodes if not self.constants.issuperset(node.output))
        return all(scope[:1] == ["model"] for scope in scopes if scope is not None)

    def module_of(self, node: Any) -> str:
        """Its PyTorch name, or else the node's own."""
        scope = _scope(node)
        if scope is None:
            return str(node.name or node.output[0])[:120]
        return ".".join(scope[self._is_wrapped :]) or OWN_FORWARD

    def describe(self, node: Any) -> Operator:
        inputs = tuple(filter(None, node.input))
        only_moves = node.op_type in _MOVING - {"MaxPool"} or node.op_type in ("Cast", "Shape")
        return Operator(self.module_of(node), node.op_type, inputs, tuple(filter(None, node.output)), only_moves)

    def array(self, name: str) -> np.ndarray | None:
        """A stored tensor's values."""
        if name in self.makers and self.makers[name].op_type == "Identity":
            return self.array(self.makers[name].input[0])
        if name not in self.stored:
            return None
        copy = TensorProto()  # reading external data changes the tensor
        copy.CopyFrom(self.stored[name])
        return np.asarray(numpy_helper.to_array(copy, str(self._folder)))

    def _casts(self, kind: str) -> list[Any]:
        return [node for node in self.nodes if node.op_type == kind]

    @property
    def precision(self) -> Precision:
        """Whose budget applies."""
        kinds = {node.op_type for node in self.nodes}
        if any(
            node.input[0] not in self.constants and node.input[1] in self.constants for node in self._casts(QUANTIZE)
        ):
            return Precision.INT8
        if any(kind.startswith("QLinear") for kind in kinds) or self.ranges("inputs"):
            return Precision.INT8
        if kinds & _QUANTIZED or DEQUANTIZE in kinds:
            return Precision.INT8_DYNAMIC
        return Precision.FP16 if self._halves() else Precision.FP32

    def _halves(self) -> list[str]:
        """Return the float16 tensors that operators read and that are stored, given or made by a cast."""
        names = [*self.stored, *(node.output[0] for node in self._casts("Cast"))]
        names += [value.name for value in self.model.graph.input]
        return [name for name in names if self.type_of(name) == TensorProto.FLOAT16 and self.readers(name)]

    def reduced_constants(self) -> list[ReducedConstant]:
        return [
            ReducedConstant(name, name, math.prod(tensor.dims))
            for name, tensor in self.stored.items()
            if TensorProto.DataType.Name(tensor.data_type) not in _NOT_REDUCED and self.readers(name)
        ]

    def reduced_tensors(self) -> set[str]:
        """Those of less precision than float32, and the constants that are computed from them."""
        names = (*self.stored, *self.makers, *(value.name for value in self.model.graph.input))
        reduced = {
            name for name in names if TensorProto.DataType.Name(self.type_of(name)) not in ("UNDEFINED", *_NOT_REDUCED)
        }
        for node in self.nodes:
            if "Quantize" in node.op_type or (self.constants.issuperset(node.output) and reduced & {*node.input}):
                reduced.update(node.output)
        return reduced

    def roundings(self) -> Roundings | None:
        """Return None if the file stores quantized weights or computes in reduced precision."""
        if any(node.op_type in _QUANTIZED or node.op_type.startswith("QLinear") for node in self.nodes):
            return None
        if any(node.input[0] in self.constants for node in self._casts(DEQUANTIZE)):
            return None
        halves = self._halves()
        reduced = [*halves, *(node.output[0] for node in self._casts(QUANTIZE))]
        for name in reduced:
            for node in self.readers(name):
                if node.op_type in _MOVING:
                    reduced += set(node.output).difference(reduced)
                elif node.op_type not in ("Cast", "Shape", DEQUANTIZE):
                    return None
        constants = [values for values in map(self.array, halves) if values is not None]
        grids = {self.grid_of(node) or node.output[0] for node in self._casts(DEQUANTIZE)}
        return Roundings(constants, to_float16=len(constants) < len(halves), grids=len(grids))

    @property
    def label(self) -> str:
        """The precision, or a finer word for it."""
        blocks = [node for node in self.nodes if node.op_type == "MatMulNBits" or attribute(node, "block_size")]
        small = any(one.data_type in (TensorProto.INT4, TensorProto.UINT4) for one in self.stored.values())
        bits = min([4 if small else 8, *(attribute(node, "bits", 4) for node in self._casts("MatMulNBits"))])
        if self.precision is Precision.INT8:
            grids = filter(None, map(self.grid_of, self._casts(QUANTIZE)))
            kind = "int16" if any(grid.high - grid.low > 256 * grid.step for grid in grids) else "int8"
            return f"{kind} with int{bits} weights" if bits < 8 else kind
        if self.precision is Precision.INT8_DYNAMIC:
            return f"int{bits}-{'blockwise' if blocks else 'dynamic'}"
        return self.precision.value

    def float_ops(self) -> tuple[str, ...]:
        """The operators whose weights are still float32."""
        floats = {name for name, tensor in self.stored.items() if tensor.data_type == TensorProto.FLOAT}
        cast = {node.input[0] for node in self._casts(QUANTIZE)}
        kinds = (*WEIGHTED, *FUSED, "LSTM", "GRU", "RNN")
        counts = Counter(one.op_type for one in self.nodes if one.op_type in kinds and one.input[1] in floats - cast)
        return tuple(f"{name} x{count}" for name, count in counts.most_common())

    def grid_of(self, node: Any, position: int = 0) -> Grid | None:
        """Of a node's input whose one stored scale and zero point follow it, as those of a cast do."""
        scale = self.array(node.input[position + 1])
        zero_name = input_at(node, position + 2)
        zero = self.array(zero_name) if zero_name else np.zeros(())
        # Without a zero point, only the quantized tensor itself tells the type.
        quantized = node.output[0] if node.op_type == QUANTIZE else node.input[position]
        limits = self.limits_of(zero_name or quantized)
        if scale is None or zero is None or limits is None:
            return None
        if scale.size != 1 or scale.dtype.kind != "f" or zero.size != 1:
            return None
        step = float(scale.item())
        low, high = (limit - int(zero.item()) for limit in limits)
        return Grid(step, low * step, high * step)

    def ranges(self, side: str) -> dict[str, Grid]:
        """What each of the "inputs" or "outputs" can represent, by name. A float one has its cast's range."""
        find = self._grid_as_read if side == "inputs" else self._grid_as_written
        names = (value.name for value in getattr(self.model.graph, side[:-1]))
        return {name: grid for name in names if (grid := find(name))}

    def grid_of_integers(self, name: str) -> Grid | None:
        """What a tensor's integers stand for, by the operator that writes or reads them."""
        return (self._grid_as_written(name) or self._grid_as_read(name)) if self.limits_of(name) else None

    def _grid_as_read(self, name: str) -> Grid | None:
        for node in self.readers(name):
            grid = None
            if node.op_type in (QUANTIZE, DEQUANTIZE, "QGemm") or node.op_type.startswith("QLinear"):
                position = list(node.input).index(name)
                grid = self.grid_of(node, position) if position + 1 < len(node.input) else None
            elif node.op_type in _MOVING and node.input[0] == name and self.limits_of(name):
                grid = self._grid_as_read(node.output[0])
            if grid:
                return grid
        return None

    def _grid_as_written(self, name: str) -> Grid | None:
        node = self.makers.get(name)
        if node is None:
            return None
        if node.op_type in (QUANTIZE, DEQUANTIZE):
            return self.grid_of(node)
        if node.op_type == "QLinearConcat":  # the scale and the zero point of its result come first
            return self.grid_of(node, -1)
        if node.op_type.startswith("QLinear") or node.op_type == "QGemm":  # and here last, but for a bias
            scale = 6 if "Conv" in node.op_type else len(node.input) - 2
            return self.grid_of(node, scale - 1) if self.limits_of(name) else None
        is_integer = self.limits_of(name) is not None
        return self._grid_as_written(node.input[0]) if node.op_type in _MOVING and is_integer else None

    def activation_grids(self) -> list[Grid]:
        written = (node for node in self.nodes if node.op_type == QUANTIZE or node.op_type.startswith("QLinear"))
        grids = (self._grid_as_written(node.output[0]) for node in written if node.output[0] not in self.constants)
        return list(filter(None, grids))

    def inconsistencies(self) -> list[str]:
        """Tensors that are read with another scale or zero point than they were written with."""
        found = []
        for node in self._casts(DEQUANTIZE):
            maker = self.makers.get(node.input[0])
            written = self.grid_of(maker) if maker is not None and maker.op_type == QUANTIZE else None
            if maker is None or not written:
                continue
            read = self.grid_of(node)
            if read and max(abs(read.low - written.low), abs(read.high - written.high)) > read.step:
                found.append(
                    f"{maker.input[0]} is written for {written.low:.3g} to {written.high:.3g}, "
                    f"and read as {read.low:.3g} to {read.high:.3g}"
                )
        return found


def read_graph(path: Path, signature: str = "") -> Graph:
    return Graph(read_inlined(path), path.parent)


def check_precision(artifact: Artifact) -> None:
    graph = read_graph(artifact.path)
    if graph.precision is not artifact.precision:
        left = ", ".join(graph.float_ops()) or "it has no weights that could be quantized"
        raise CaseError(f"the file should be {artifact.precision}, but is {graph.label}: {left}")
    problems = graph.inconsistencies()
    if problems:
        raise CaseError(f"the file's quantization parameters contradict one another: {some(problems, 2)}")
