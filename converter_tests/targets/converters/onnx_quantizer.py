"""ONNX Runtime's own tools: from a float ``.onnx`` file to one of reduced precision."""

import json
import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any
from uuid import uuid4

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it is read on import

import onnx
from onnxruntime import quantization

from ...core.artifact import Artifact, Precision
from ..formats.onnx import read_model, required_inputs
from ..formats.onnx_graph import read_graph
from ..interface import Model, Options, Workspace
from ..layer_names import kept_in_float, layers_of

_UNSIGNED = quantization.QuantType.QUInt8  # products with signed weights saturate on some x86 processors


class _CalibrationFeeds(quantization.CalibrationDataReader):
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
    kept = _nodes_to_keep(artifact, model, options) if options["keep_float"] else []
    settings: dict[str, Any] = {"per_channel": True, "nodes_to_exclude": kept, "use_external_data_format": large}
    if precision is Precision.FP16:
        from onnxruntime.transformers.onnx_model import OnnxModel

        function = "OnnxModel.convert_float_to_float16"
        settings = {"use_symbolic_shape_infer": False, "keep_io_types": True, "node_block_list": kept}
        tool = OnnxModel(onnx.load(str(artifact.path)))
        tool.convert_float_to_float16(**settings)
        tool.save_model_to_file(str(path), use_external_data_format=large)
    elif precision is Precision.INT8_DYNAMIC:
        function = "quantize_dynamic"
        settings["weight_type"] = _UNSIGNED
        quantization.quantize_dynamic(artifact.path, path, **settings)
    else:
        function = "quantize_static"
        settings["weight_type"] = settings["activation_type"] = _UNSIGNED
        settings["extra_options"] = {"WeightSymmetric": True, "CalibMovingAverage": options["calibrator"] == "average"}
        names = {value.name for value in required_inputs(graph)}
        feeds = (
            {port.name: x.numpy() for port, x in zip(artifact.inputs, sample, strict=True) if port.name in names}
            for sample in model.calibration
        )
        cache = None
        if workspace.calibrations is not None:
            cache = workspace.calibrations.setdefault(options["calibrator"], artifact.path.with_name(f"{uuid4()}.json"))
        quantization.quantize_static(
            artifact.path, path, _CalibrationFeeds(feeds), calibration_cache_path=cache, **settings
        )
    if workspace.writes_recipe:
        recipe = json.dumps({"function": function, "arguments": settings}, indent=1, default=str)
        (workspace.folder / "recipe.json").write_text(recipe)
    return replace(artifact, path=path, precision=precision, unquantized=artifact)


def _nodes_to_keep(artifact: Artifact, model: Model, options: Options) -> list[str]:
    graph = read_graph(artifact.path)
    pairs = zip(graph.native.model.graph.node, graph.operators, strict=True)
    computed = [(node.name, operator) for node, operator in pairs if not graph.constants.issuperset(operator.outputs)]
    layers = layers_of(model.module, model.example, [operator for _, operator in computed])
    kept = kept_in_float(options["keep_float"], layers)
    return [name for (name, _), is_kept in zip(computed, kept, strict=True) if is_kept]
