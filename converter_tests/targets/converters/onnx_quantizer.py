"""ONNX Runtime's own tools: from a float ``.onnx`` file to one of reduced precision."""

import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it is read on import

import onnx
from onnxruntime import quantization

from ...core.artifact import Artifact, Precision
from ..formats.onnx import read_model, required_inputs
from ..interface import Model, Options, Workspace


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, feeds: Iterable[dict[str, Any]]) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> dict[str, Any] | None:
        return next(self._feeds, None)


def quantize(artifact: Artifact, model: Model, options: Options, workspace: Workspace) -> Artifact:
    precision = Precision(options["precision"])
    graph = read_model(artifact.path).graph
    large = any(map(onnx.external_data_helper.uses_external_data, graph.initializer))
    # Weights that lie beside the float file still have the name that it was exported under.
    path = workspace.folder / ("quantized.onnx" if large else "model.onnx")
    if precision is Precision.FP16:
        from onnxruntime.transformers.onnx_model import OnnxModel

        tool = OnnxModel(onnx.load(str(artifact.path)))
        tool.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True)
        tool.save_model_to_file(str(path), use_external_data_format=large)
    elif precision is Precision.INT8_DYNAMIC:
        # Unsigned weights, since products with signed ones saturate on some x86 processors.
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_dynamic(
            artifact.path, path, per_channel=True, weight_type=unsigned, use_external_data_format=large
        )
    else:
        names = {value.name for value in required_inputs(graph)}
        feeds = (
            {port.name: x.numpy() for port, x in zip(artifact.inputs, sample, strict=True) if port.name in names}
            for sample in model.calibration
        )
        quantization.quantize_static(
            artifact.path, path, _Reader(feeds), per_channel=True, use_external_data_format=large
        )
    return replace(artifact, path=path, precision=precision, unquantized=artifact)
