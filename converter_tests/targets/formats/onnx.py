"""Whether an ``.onnx`` file is well formed, and its inputs and outputs."""

from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from ...core.artifact import Artifact, Precision, TensorInfo
from ...core.errors import CaseError
from ..interface import Options


def check(artifact: Artifact, options: Options) -> None:
    try:
        onnx.checker.check_model(str(artifact.path))  # by path, which also works past 2 GB
    except Exception:
        read_model(artifact.path)  # it says more plainly that a file cannot be read at all
        raise
    if artifact.precision is not Precision.FP32:
        from .onnx_graph import check_precision

        check_precision(artifact)


def read_model(path: Path) -> Any:
    """Without the weights that are stored beside it."""
    try:
        model = onnx.load(str(path), format="protobuf", load_external_data=False)
    except DecodeError:
        model = None
    if model is None or not model.graph.output:
        raise CaseError(f"{path.name} is not a readable ONNX model; is it truncated?")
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
