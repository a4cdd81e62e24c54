"""An ``.onnx`` file in its own terms: its model, whether that is well formed, and an index of its nodes."""

import contextlib
import copy
import graphlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper, numpy_helper
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from ...core.artifact import TensorInfo
from ...core.errors import CaseError
from ...core.trace import Grid, Operator, OperatorRole
from ..graph import find_constants


@dataclass(frozen=True)
class Slot:
    """The positions, among a node's inputs, of one tensor and of its quantization parameters."""

    values: int
    scale: int | None = None
    zero: int | None = None


# These multiply integers. The scale of the first two is applied by later nodes.
PRODUCTS = {
    "ConvInteger": (Slot(1, zero=3),),
    "MatMulInteger": (Slot(1, zero=3),),
    "QLinearConv": (Slot(3, 4, 5),),
    "QLinearConvTranspose": (Slot(3, 4, 5),),
    "QLinearMatMul": (Slot(3, 4, 5),),
    "QGemm": (Slot(3, 4, 5),),
    "MatMulIntegerToFloat": (Slot(1, 3, 5),),
    "DynamicQuantizeMatMul": (Slot(1, 2, 3),),
    "QAttention": (Slot(1, 4, 7),),
    "DynamicQuantizeLSTM": (Slot(1, 8, 9), Slot(2, 10, 11)),
}
# These take real numbers as their second input, which a DequantizeLinear may make.
WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")
FUSED = ("FusedConv", "NhwcFusedConv", "FusedGemm", "FusedMatMul")
QUANTIZE = "QuantizeLinear"
DEQUANTIZE = "DequantizeLinear"
# These only move values, so their first output has the type of their first input, and none of its values is new.
MOVING = {"Identity", "Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Gather", "Expand", "Tile"}
MOVING |= {"Concat", "Split", "Pad", "MaxPool", "DepthToSpace", "SpaceToDepth"}
_ROLES = {
    **dict.fromkeys((*MOVING, "Shape"), OperatorRole.MOVE),
    "MaxPool": OperatorRole.SELECT,
    "Cast": OperatorRole.CAST,
}
_ROLES |= {
    QUANTIZE: OperatorRole.QUANTIZE,
    DEQUANTIZE: OperatorRole.QUANTIZE,
    "If": OperatorRole.CALL,
    "Loop": OperatorRole.CALL,
}
_LIMITS: dict[int, tuple[int, int]] = {
    TensorProto.INT4: (-8, 7),
    TensorProto.UINT4: (0, 15),
    TensorProto.INT8: (-128, 127),
    TensorProto.UINT8: (0, 255),
    TensorProto.INT16: (-32768, 32767),
    TensorProto.UINT16: (0, 65535),
}
_RUNTIMES_DOMAIN = "com.microsoft"


def read_model(path: Path) -> Any:
    """Without the weights that are stored beside it."""
    try:
        model = onnx.load(str(path), format="protobuf", load_external_data=False)
    except DecodeError:
        model = None
    if model is None or not model.graph.output:
        raise CaseError(f"{path.name} is not a readable ONNX model; is it truncated?")
    for file, end in external_files(model, path.parent).items():
        if not file.is_file() or file.stat().st_size < end:
            problem = f"is cut short, at {file.stat().st_size} of {end} bytes" if file.is_file() else "is missing"
            raise CaseError(f"{path.name} keeps its weights in {file}, which {problem}")
    _sort_nodes(model.graph)
    return model


def external_files(model: Any, folder: Path) -> dict[Path, int]:
    """Return the files that hold a model's weights, and how many bytes each must have."""
    ends: dict[Path, int] = {}
    for graph in graphs_in(model.graph):
        literals = (one.t for node in graph.node for one in node.attribute)
        for tensor in filter(uses_external_data, (*graph.initializer, *literals)):
            place = ExternalDataInfo(tensor)
            if Path(place.location).is_absolute() or ".." in Path(place.location).parts:
                raise CaseError(f"it keeps its weights in {place.location}, which lies outside its folder")
            file = folder / place.location
            ends[file] = max(ends.get(file, 0), (place.offset or 0) + (place.length or 0))
    return ends


def _sort_nodes(graph: Any) -> None:
    """ONNX Runtime takes nodes in any order, and its float16 converter puts the casts of the inputs last."""
    makers = {name: place for place, node in enumerate(graph.node) for name in node.output if name}
    needs = {place: {makers[one] for one in _reads(node) if one in makers} for place, node in enumerate(graph.node)}
    if any(place < needed for place, each in needs.items() for needed in each):
        with contextlib.suppress(graphlib.CycleError):  # the checker names that
            nodes = [copy.deepcopy(graph.node[place]) for place in graphlib.TopologicalSorter(needs).static_order()]
            del graph.node[:]
            graph.node.extend(nodes)


def _reads(node: Any) -> list[str]:
    bodies = (graph for one in node.attribute if one.HasField("g") for graph in graphs_in(one.g))
    return [*node.input, *(name for body in bodies for inner in body.node for name in inner.input)]


def graphs_in(graph: Any) -> Iterator[Any]:
    """The bodies of its loops and branches, and then the graph itself."""
    for node in graph.node:
        for attribute in node.attribute:
            for body in (*attribute.graphs, *([attribute.g] if attribute.HasField("g") else [])):
                yield from graphs_in(body)
    yield graph


def required_inputs(graph: Any) -> list[Any]:
    """Older models list their weights among their inputs."""
    weights = {one.name for one in graph.initializer} | {one.values.name for one in graph.sparse_initializer}
    return [value for value in graph.input if value.name not in weights]


def _info(value: Any) -> TensorInfo:
    tensor = value.type.tensor_type
    shape = tuple(size.dim_value if size.HasField("dim_value") else -1 for size in tensor.shape.dim)
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type).name if tensor.elem_type else ""
    return TensorInfo(value.name, shape, dtype)


def tensors_of(path: Path) -> tuple[tuple[TensorInfo, ...], tuple[TensorInfo, ...]]:
    """The inputs, and the outputs."""
    graph = read_model(path).graph
    return tuple(map(_info, required_inputs(graph))), tuple(map(_info, graph.output))


def attribute(node: Any, name: str, default: Any = None) -> Any:
    return next((helper.get_attribute_value(one) for one in node.attribute if one.name == name), default)


def input_at(node: Any, position: int | None) -> str:
    """Return the name of an optional input, which is empty if the node does not have it."""
    if position is None or position >= len(node.input):
        return ""
    return str(node.input[position])


def check_structure(path: Path) -> None:
    """Raise if the file is malformed."""
    try:
        onnx.checker.check_model(str(path))  # by path, which also works past 2 GB
    except Exception:
        model = read_model(path)  # it says more plainly that a file cannot be read at all
        _set_aside_runtimes_operators(model)
        _set_aside_external_weights(model)
        onnx.checker.check_model(model)


def _set_aside_runtimes_operators(model: Any) -> None:
    """Prepare a model that was written for ONNX Runtime for the checker.

    Its optimiser puts operators of its own, such as SimplifiedLayerNormalization, in ONNX's domain. They are moved to
    its own domain, which the checker leaves alone. One that ONNX Runtime does not know either then fails to load.
    """
    versions = {entry.domain: entry.version for entry in model.opset_import}
    for graph in graphs_in(model.graph) if _RUNTIMES_DOMAIN in versions else ():
        for node in graph.node:
            if not node.domain and not onnx.defs.has(node.op_type, versions.get("", 1)):
                node.domain = _RUNTIMES_DOMAIN


def _set_aside_external_weights(model: Any) -> None:
    """The checker would look for these in the working folder. ONNX Runtime checks them as it loads them."""
    for graph in graphs_in(model.graph):
        for tensor in filter(uses_external_data, graph.initializer):
            tensor.CopyFrom(helper.make_tensor(tensor.name, tensor.data_type, [0], []))


def _read_inlined(path: Path) -> Any:
    """Return the model with each call of a local function replaced by its body, as ONNX Runtime runs it."""
    model = read_model(path)
    if not model.functions:
        return model
    # The inliner skips a function of another opset. ONNX allows that only where the operators mean the same in both.
    versions = {entry.domain: entry.version for entry in model.opset_import}
    for entry in (entry for function in model.functions for entry in function.opset_import):
        if entry.domain not in versions:
            versions[entry.domain] = entry.version
            model.opset_import.append(entry)
        entry.version = versions[entry.domain]
    return onnx.inliner.inline_local_functions(model)


class IndexedModel:
    """A file's model, with who makes and reads each tensor. Weights beside the file are read on demand."""

    def __init__(self, path: Path) -> None:
        self.model = _read_inlined(path)
        self._folder = path.parent
        # A body may read what the graph around it has computed, so that comes first.
        self.graphs = list(graphs_in(self.model.graph))[::-1]
        self.nodes = [node for graph in self.graphs for node in graph.node]
        self.makers = {name: node for node in self.nodes for name in node.output if name}
        self.stored = {tensor.name: tensor for graph in self.graphs for tensor in graph.initializer}
        self._readers = defaultdict(list)
        for node in self.nodes:
            for name in node.input:
                self._readers[name].append(node)
        literals = {node.output[0]: attribute(node, "value") for node in self.nodes if node.op_type == "Constant"}
        self.stored |= {name: tensor for name, tensor in literals.items() if tensor is not None}
        self.literals = literals.keys()  # some hold a plain number or list, rather than a tensor
        self.constants = find_constants(map(as_operator, self.nodes), (*self.stored, *literals))
        values = (one for graph in self.graphs for one in (*graph.input, *graph.value_info, *graph.output))
        self._declared_types = {one.name: one.type.tensor_type.elem_type for one in values}

    def readers(self, name: str, kind: str = "") -> list[Any]:
        """Return the nodes that read a tensor, or only those of one kind."""
        return [node for node in self._readers.get(name, ()) if kind in ("", node.op_type)]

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
        keeps_type = maker.op_type in (*MOVING, "Relu", "Clip", "Resize", "NhwcMaxPool", "QGemm")
        return (
            self.type_of(maker.input[0]) if keeps_type or maker.op_type.startswith("QLinear") else TensorProto.UNDEFINED
        )

    def limits_of(self, name: str) -> tuple[int, int] | None:
        """Return the lowest and the highest value of a quantized tensor's type."""
        return _LIMITS.get(self.type_of(name))

    def array(self, name: str) -> np.ndarray | None:
        """A stored tensor's values."""
        if name in self.makers and self.makers[name].op_type == "Identity":
            return self.array(self.makers[name].input[0])
        if name not in self.stored:
            return None
        tensor = TensorProto()  # reading external data would change the stored one
        tensor.CopyFrom(self.stored[name])
        return np.asarray(numpy_helper.to_array(tensor, str(self._folder)))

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


def as_operator(node: Any, module: str = "", in_float: bool = False) -> Operator:
    inputs, outputs = (tuple(filter(None, side)) for side in (node.input, node.output))
    return Operator(module, node.op_type, inputs, outputs, _ROLES.get(node.op_type, OperatorRole.COMPUTE), in_float)
