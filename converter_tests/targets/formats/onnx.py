"""Whether an ``.onnx`` file is well formed, and its inputs and outputs."""

import contextlib
import copy
import graphlib
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from ...core.artifact import Artifact, Precision, TensorInfo
from ...core.errors import CaseError
from ..interface import Options
from .onnx_editing import graphs_in

_RUNTIMES_DOMAIN = "com.microsoft"


def check(artifact: Artifact, options: Options) -> None:
    try:
        onnx.checker.check_model(str(artifact.path))  # by path, which also works past 2 GB
    except Exception:
        model = read_model(artifact.path)  # it says more plainly that a file cannot be read at all
        _set_aside_runtimes_operators(model)
        _set_aside_external_weights(model, artifact.path.parent)
        onnx.checker.check_model(model)
    if artifact.precision is not Precision.FP32:
        from .onnx_graph import check_precision

        check_precision(artifact)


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


def _set_aside_external_weights(model: Any, folder: Path) -> None:
    """The checker would look for these in the working folder. ONNX Runtime checks them as it loads them."""
    for graph in graphs_in(model.graph):
        for tensor in filter(onnx.external_data_helper.uses_external_data, graph.initializer):
            if (folder / onnx.external_data_helper.ExternalDataInfo(tensor).location).is_file():
                tensor.CopyFrom(onnx.helper.make_tensor(tensor.name, tensor.data_type, [0], []))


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


def read_inlined(path: Path) -> Any:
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


def read_model(path: Path) -> Any:
    """Without the weights that are stored beside it."""
    try:
        model = onnx.load(str(path), format="protobuf", load_external_data=False)
    except DecodeError:
        model = None
    if model is None or not model.graph.output:
        raise CaseError(f"{path.name} is not a readable ONNX model; is it truncated?")
    _sort_nodes(model.graph)
    return model


def required_inputs(graph: Any) -> list[Any]:
    """Older models list their weights among their inputs."""
    weights = {one.name for one in graph.initializer} | {one.values.name for one in graph.sparse_initializer}
    return [value for value in graph.input if value.name not in weights]


def _info(value: Any) -> TensorInfo:
    tensor = value.type.tensor_type
    shape = tuple(size.dim_value if size.HasField("dim_value") else -1 for size in tensor.shape.dim)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name if tensor.elem_type else ""
    return TensorInfo(value.name, shape, dtype)


def tensors_of(path: Path) -> tuple[tuple[TensorInfo, ...], tuple[TensorInfo, ...]]:
    """The inputs, and the outputs."""
    graph = read_model(path).graph
    return tuple(map(_info, required_inputs(graph))), tuple(map(_info, graph.output))
