"""ONNX files of one model, from sound to ruined, and what they return in the bare runtime. None of it uses our code."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnxruntime import quantization

Feed = dict[str, np.ndarray]  # by the names that the file has

_BITS = (8, 7, 6, 5, 4)
_DIM = 0.5  # the contrast of calibration data that is unlike the real inputs
_LEFT_IN_FLOAT = ("ConvTranspose", "LayerNormalization")  # with a scale for each channel, the quantizer breaks some
_CHANNEL_AXES = {"Conv": 0, "ConvTranspose": 1, "Gemm": 0, "MatMul": 1}


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, feeds: Sequence[Feed]) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> Feed | None:
        return next(self._feeds, None)


def _round_weights(source: Path, bits: int, path: Path) -> None:
    """Store each layer's weights as int8 that uses only so many bits, with a scale for each channel."""
    model = onnx.load(source)
    graph = model.graph
    axes = {node.input[1]: _CHANNEL_AXES[node.op_type] for node in graph.node if node.op_type in _CHANNEL_AXES}
    for tensor in [one for one in graph.initializer if one.name in axes]:
        name, axis = tensor.name, axes[tensor.name]
        weights = numpy_helper.to_array(tensor)
        others = tuple(one for one in range(weights.ndim) if one != axis)
        scale = np.abs(weights).max(axis=others, keepdims=True).clip(1e-12) / (2 ** (bits - 1) - 1)
        tensor.CopyFrom(numpy_helper.from_array((weights / scale).round().astype(np.int8), f"{name}_integers"))
        graph.initializer.append(numpy_helper.from_array(scale.ravel(), f"{name}_scale"))
        graph.node.insert(0, helper.make_node("DequantizeLinear", [tensor.name, f"{name}_scale"], [name], axis=axis))
    onnx.save(model, path)


def files(source: Path, calibration: Sequence[Feed]) -> Iterator[Path]:
    """Yield each file, beside its float `source`. One that is there already is kept."""
    unsigned = quantization.QuantType.QUInt8  # products with signed weights saturate on some processors

    def static(feeds: Sequence[Feed]) -> Callable[[Path], None]:
        left = [node.name for node in onnx.load(source).graph.node if node.op_type in _LEFT_IN_FLOAT]
        options = {"weight_type": unsigned, "activation_type": unsigned, "nodes_to_exclude": left}
        return lambda path: quantization.quantize_static(source, path, _Reader(feeds), per_channel=True, **options)

    makers: dict[str, Callable[[Path], None]] = {
        f"weights-{one}": partial(_round_weights, source, one) for one in _BITS
    }
    if all(array.dtype == np.float32 for array in calibration[0].values()):
        makers["int8"] = static(calibration)
        makers["int8-dim"] = static([{name: _DIM * array for name, array in feed.items()} for feed in calibration])
    else:
        makers["int8-dynamic"] = lambda path: quantization.quantize_dynamic(source, path, weight_type=unsigned)
    for name, make in makers.items():
        path = source.with_name(f"{name}.onnx")
        if not path.exists():
            make(path)
        yield path


def runner(path: Path) -> Callable[[Feed], list[np.ndarray]]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    if path.name.startswith("weights"):  # so that they are expanded once, and not in each call
        options.add_session_config_entry("session.disable_quant_qdq", "1")
    session = onnxruntime.InferenceSession(path, options)
    return lambda feed: session.run(None, feed)
