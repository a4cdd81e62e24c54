"""What an ``.onnx`` file's graph says about its precision."""

import functools
import math
import re
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from ...core.artifact import Artifact, Precision
from ...core.errors import CaseError, some
from ...core.trace import OWN_FORWARD, Grid
from .onnx import read_model
from .onnx_editing import graphs_in

QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"
WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_DYNAMIC = {"DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM", "MatMulIntegerToFloat"}
_DYNAMIC |= {"QAttention", "MatMulNBits", "MatMulBnb4", "GatherBlockQuantized"}


def attribute(node: Any, name: str, default: Any = None) -> Any:
    return next((helper.get_attribute_value(one) for one in node.attribute if one.name == name), default)


def _scope(node: Any) -> list[str] | None:
    """The attributes that lead to the module that a node came from, as either exporter records them."""
    if scopes := next((one.value for one in node.metadata_props if one.key == "pkg.torch.onnx.name_scopes"), None):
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
        self.model, self._folder = model, folder
        graphs = list(graphs_in(model.graph))
        self.nodes = [node for graph in graphs for node in graph.node]
        self.makers = {name: node for node in self.nodes for name in node.output}
        self.stored = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
        for node in self.nodes:
            if node.op_type == "Constant" and (tensor := attribute(node, "value")) is not None:
                self.stored[node.output[0]] = tensor

    @functools.cached_property
    def constants(self) -> set[str]:
        """The tensors that do not depend on the input: stored ones, and what is computed from those alone."""
        known = set(self.stored)
        for node in self.nodes:
            if node.op_type not in ("If", "Loop") and known.issuperset(filter(None, node.input)):
                known.update(node.output)
        return known

    @functools.cached_property
    def _is_wrapped(self) -> bool:
        """Whether all of it lies in a module called `model`, as in our wrapper."""
        scopes = (_scope(node) for node in self.nodes if not self.constants.issuperset(node.output))
        return all(scope[:1] == ["model"] for scope in scopes if scope is not None)

    def module_of(self, node: Any) -> str:
        """Its PyTorch name, or else the node's own."""
        if (scope := _scope(node)) is None:
            return str(node.name or node.output[0])[:120]
        return ".".join(scope[self._is_wrapped :]) or OWN_FORWARD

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
        if any(kind.startswith("QLinear") for kind in kinds):
            return Precision.INT8
        if kinds & _DYNAMIC or DEQUANTIZE in kinds:
            return Precision.INT8_DYNAMIC
        # A model that only rounds a tensor to float16 and back is still a float32 one.
        halves = {name for name, tensor in self.stored.items() if tensor.data_type == TensorProto.FLOAT16}
        weights = any(math.prod(self.stored[name].dims) > 1 for name in halves)
        halves |= {node.output[0] for node in self._casts("Cast") if attribute(node, "to") == TensorProto.FLOAT16}
        halves |= {one.name for one in self.model.graph.input if one.type.tensor_type.elem_type == TensorProto.FLOAT16}
        computes = any(node.op_type != "Cast" and halves.intersection(node.input) for node in self.nodes)
        return Precision.FP16 if weights or computes else Precision.FP32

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
        kinds = (*WEIGHTED, "LSTM", "GRU", "RNN")
        counts = Counter(one.op_type for one in self.nodes if one.op_type in kinds and one.input[1] in floats - cast)
        return tuple(f"{name} x{count}" for name, count in counts.most_common())

    def grid_of(self, node: Any, position: int = 0) -> Grid | None:
        """Of a node's input whose one stored scale and zero point follow it, as those of a cast do."""
        scale, name = self.array(node.input[position + 1]), "".join(node.input[position + 2 : position + 3])
        zero = self.array(name) if name else np.zeros((), np.uint8)
        if (
            scale is None
            or zero is None
            or scale.size != 1
            or scale.dtype.kind != "f"
            or zero.size != 1
            or zero.dtype.kind not in "iu"
        ):
            return None
        limits, step = np.iinfo(zero.dtype), float(scale.item())
        return Grid(step, (limits.min - zero.item()) * step, (limits.max - zero.item()) * step)

    def ranges(self, side: str) -> dict[str, Grid]:
        """What each of the "inputs" or "outputs" can represent, by name."""
        if side == "inputs":
            casts = {node.input[0]: node for node in self._casts(QUANTIZE)}
        else:
            casts = {node.output[0]: node for node in self._casts(DEQUANTIZE)}
        names = (value.name for value in getattr(self.model.graph, side[:-1]))
        return {name: grid for name in names if name in casts and (grid := self.grid_of(casts[name]))}

    def inconsistencies(self) -> list[str]:
        """Tensors that are read with another scale or zero point than they were written with."""
        found = []
        for node in self._casts(DEQUANTIZE):
            maker = self.makers.get(node.input[0])
            if maker is None or maker.op_type != QUANTIZE or not (written := self.grid_of(maker)):
                continue
            if (read := self.grid_of(node)) and max(
                abs(read.low - written.low), abs(read.high - written.high)
            ) > read.step:
                found.append(
                    f"{maker.input[0]} is written for {written.low:.3g} to {written.high:.3g}, "
                    f"and read as {read.low:.3g} to {read.high:.3g}"
                )
        return found


def read_graph(path: Path, signature: str = "") -> Graph:
    return Graph(read_model(path), path.parent)


def check_precision(artifact: Artifact) -> None:
    graph = read_graph(artifact.path)
    if graph.precision is not artifact.precision:
        left = ", ".join(graph.float_ops()) or "it has no weights that could be quantized"
        raise CaseError(f"the file should be {artifact.precision}, but is {graph.label}: {left}")
    if problems := graph.inconsistencies():
        raise CaseError(f"the file's quantization parameters contradict one another: {some(problems, 2)}")
