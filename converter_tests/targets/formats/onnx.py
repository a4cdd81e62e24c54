"""An ONNX model's inputs and outputs."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ...core.errors import CaseError
from ...core.files import refuse_lfs_pointer, shown
from ...core.result import TensorInfo


def load_model(path: Path) -> Any:
    """Without the weights that are stored beside it."""
    import onnx
    from google.protobuf.message import DecodeError

    refuse_lfs_pointer(path)
    try:
        model = onnx.load(str(path), format="protobuf", load_external_data=False)
    except DecodeError:
        model = None
    if model is None or not model.graph.output:
        raise CaseError(f"{shown(path)} is not a readable ONNX model; is it truncated?")
    return model


def required_inputs(graph: Any) -> list[Any]:
    """Older models list their weights among their inputs."""
    weights = {one.name for one in graph.initializer} | {one.values.name for one in graph.sparse_initializer}
    return [value for value in graph.input if value.name not in weights]


def _info(value: Any) -> TensorInfo:
    import onnx

    tensor = value.type.tensor_type
    shape = tuple(size.dim_value if size.HasField("dim_value") else -1 for size in tensor.shape.dim)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name if tensor.elem_type else ""
    return TensorInfo(value.name, shape, dtype)


def interface(graph: Any) -> tuple[tuple[TensorInfo, ...], tuple[TensorInfo, ...]]:
    return tuple(map(_info, required_inputs(graph))), tuple(map(_info, graph.output))
