"""ONNX Runtime's own tools: from a float ``.onnx`` file to one of reduced precision."""

import os
import tempfile
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it is read on import

import numpy as np
import onnx
from onnx import numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization import calibrate

from ...core.artifact import Artifact, Precision
from ..formats.onnx import attribute, read_model, required_inputs
from ..formats.onnx_graph import read_graph
from ..interface import Model, NewWeights, Options, Tuning, Workspace
from ..layer_names import kept_in_float, layers_of

HAS_INT16 = False  # the CPU provider would compute in float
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
    tuning = workspace.tuning
    if tuning:
        kept = [node.name for node in graph.node if node.output and node.output[0] in tuning.in_float]
    else:
        kept = _nodes_to_keep(artifact, model, options) if options["keep_float"] else []
    settings: dict[str, Any] = {"per_channel": True, "nodes_to_exclude": kept, "use_external_data_format": large}
    if precision is Precision.FP16:
        from onnxruntime.transformers.onnx_model import OnnxModel

        settings = {"use_symbolic_shape_infer": False, "keep_io_types": True, "node_block_list": kept}
        tool = OnnxModel(onnx.load(str(artifact.path)))
        tool.convert_float_to_float16(**settings)
        tool.save_model_to_file(str(path), use_external_data_format=large)
    elif precision is Precision.INT8_DYNAMIC:
        settings["weight_type"] = _UNSIGNED
        quantization.quantize_dynamic(artifact.path, path, **settings)
    else:
        settings["weight_type"] = settings["activation_type"] = _UNSIGNED
        settings["extra_options"] = {"WeightSymmetric": True, "CalibMovingAverage": options["calibrator"] == "average"}
        names = {value.name for value in required_inputs(graph)}
        feeds = (
            {port.name: x.numpy() for port, x in zip(artifact.inputs, sample, strict=True) if port.name in names}
            for sample in model.calibration
        )
        if tuning:
            _quantize_tuned(artifact.path, path, tuning, next(feeds), settings)
        else:
            quantization.quantize_static(artifact.path, path, _CalibrationFeeds(feeds), **settings)
    return replace(artifact, path=path, precision=precision, unquantized=artifact)


def write_tuned(artifact: Artifact, weights: Mapping[str, NewWeights], path: Path) -> None:
    model = onnx.load(str(artifact.path))
    _put_weights(model.graph, weights)
    onnx.save(model, str(path), save_as_external_data=True, location=f"{path.name}.data")


def _quantize_tuned(source: Path, path: Path, tuning: Tuning, feed: dict[str, Any], settings: dict[str, Any]) -> None:
    """The quantizer itself widens the scale of weights whose bias would overflow."""
    model = onnx.load(str(source))
    settings["extra_options"]["TensorQuantOverrides"] = _put_weights(model.graph, tuning.weights)
    ranges = {name: tuple(np.array([end], np.float32) for end in ends) for name, ends in tuning.ranges.items()}
    with tempfile.TemporaryDirectory() as folder:
        cache = Path(folder, "ranges.json")
        if any(name not in ranges for node in model.graph.node for name in node.output):  # it needs those of constants
            observer = calibrate.create_calibrator(
                source,
                augmented_model_path=str(Path(folder, "observed.onnx")),
                use_external_data_format=settings["use_external_data_format"],
            )
            observer.collect_data(_CalibrationFeeds([feed]))
            ranges = dict(observer.compute_data().items()) | ranges
        calibrate.save_tensors_data(calibrate.TensorsData(quantization.CalibrationMethod.MinMax, ranges), cache)
        quantization.quantize_static(model, path, None, calibration_cache_path=cache, **settings)


def _put_weights(graph: Any, weights: Mapping[str, NewWeights]) -> dict[str, list[dict[str, Any]]]:
    """Return their ranges. Unsigned weights would get 127.5 steps on each side of zero, and so be rounded again."""
    stored = {tensor.name: tensor for tensor in graph.initializer}
    readers = Counter(name for node in graph.node for name in node.input)
    ranges = {}
    for node in graph.node:
        new = weights.get(node.output[0]) if node.op_type in ("Conv", "Gemm", "MatMul") else None
        if new is None or not all(name in stored for name in node.input[1:]) or readers[node.input[1]] > 1:
            continue
        name = node.input[1]
        stored[name].CopyFrom(numpy_helper.from_array(new.values.astype(np.float32), name))
        axis = 0 if node.op_type == "Conv" or attribute(node, "transB", 0) else 1
        bounds = np.abs(np.moveaxis(new.values, axis, 0)).reshape(len(new.correction), -1).max(axis=1) * (127.5 / 127)
        ranges[name] = [{"axis": axis, "symmetric": True, "rmin": -bound, "rmax": bound} for bound in bounds]
        if node.op_type != "MatMul":  # which has no bias
            old = numpy_helper.to_array(stored[node.input[2]]) if node.input[2:] else 0
            bias = numpy_helper.from_array((old + new.correction).astype(np.float32), f"{name}_bias")
            graph.initializer.append(bias)
            node.input[2:] = [bias.name]
    return ranges


def _nodes_to_keep(artifact: Artifact, model: Model, options: Options) -> list[str]:
    graph = read_graph(artifact.path)
    pairs = zip(graph.native.model.graph.node, graph.operators, strict=True)
    computed = [(node.name, operator) for node, operator in pairs if not graph.constants.issuperset(operator.outputs)]
    layers = layers_of(model.module, model.example, [operator for _, operator in computed])
    kept = kept_in_float(options["keep_float"], layers)
    return [name for (name, _), is_kept in zip(computed, kept, strict=True) if is_kept]
