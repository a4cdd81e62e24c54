"""Files of reduced precision, good and bad, and what they return in the bare runtimes. None of it uses our code."""

import copy
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

Feed = dict[str, np.ndarray]  # by the names that the file has
Run = Callable[[Feed], np.ndarray]


def _calibrations(feeds: Sequence[Feed]) -> Iterator[tuple[str, Sequence[Feed]]]:
    yield "int8", feeds
    if all(array.dtype == np.float32 for array in feeds[0].values()):
        for name, factor in (("dim", 0.5), ("loud", 6.0)):
            yield f"int8-{name}", [{key: array * np.float32(factor) for key, array in feed.items()} for feed in feeds]


def _per_tensor(rules: list[dict[str, Any]]) -> list[dict[str, Any]]:
    rules = copy.deepcopy(rules)
    rules[0]["op_config"]["weight_tensor_config"]["granularity"] = "TENSORWISE"
    return rules


def tflite_files(source: Path, feeds: Sequence[Feed]) -> Iterator[Path]:
    from ai_edge_quantizer import qtyping, quantizer, recipe

    float16 = {
        "regex": ".*",
        "operation": qtyping.TFLOperationName.ALL_SUPPORTED,
        "algorithm_key": "float_casting",
        "op_config": {
            "weight_tensor_config": {"num_bits": 16, "dtype": "FLOAT", "granularity": "TENSORWISE"},
            "compute_precision": "FLOAT",
            "explicit_dequantize": True,
        },
    }
    recipes: list[tuple[str, Any, Sequence[Feed]]] = [
        ("fp16", [float16], ()),
        ("dynamic", recipe.dynamic_wi8_afp32(), ()),
        ("int4", recipe.weight_only_wi4_afp32(), ()),
    ]
    if feeds:
        recipes += [(name, recipe.static_wi8_ai8(), data) for name, data in _calibrations(feeds)]
        recipes.append(("int8-per-tensor", _per_tensor(recipe.static_wi8_ai8()), feeds))
    for name, rules, data in recipes:
        tool = quantizer.Quantizer(str(source), rules)
        for end in (qtyping.TFLOperationName.INPUT, qtyping.TFLOperationName.OUTPUT):
            tool.update_quantization_recipe(".*", end, algorithm_key="no_quantize")
        ranges = tool.calibrate({"serving_default": list(data)}) if data else None
        path = source.with_name(f"{name}.tflite")
        tool.quantize(ranges).export_model(str(path), overwrite=True)
        yield path


def onnx_files(source: Path, feeds: Sequence[Feed]) -> Iterator[Path]:
    import onnx
    from onnxruntime import quantization
    from onnxruntime.transformers.onnx_model import OnnxModel

    class Reader(quantization.CalibrationDataReader):
        def __init__(self, data: Sequence[Feed]) -> None:
            self._data = iter(data)

        def get_next(self) -> Feed | None:
            return next(self._data, None)

    tool = OnnxModel(onnx.load(str(source)))
    tool.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True)
    tool.save_model_to_file(str(source.with_name("fp16.onnx")))
    yield source.with_name("fp16.onnx")
    for name, per_channel in (("dynamic", True), ("dynamic-per-tensor", False))[: 1 if feeds else 2]:
        path = source.with_name(f"{name}.onnx")
        quantization.quantize_dynamic(source, path, per_channel=per_channel, weight_type=quantization.QuantType.QUInt8)
        yield path
    if not feeds:
        return
    static: list[tuple[str, Sequence[Feed], dict[str, Any]]] = [(*one, {}) for one in _calibrations(feeds)]
    static.append(("int8-per-tensor", feeds, {"per_channel": False}))
    static.append(("int4", feeds, {"weight_type": quantization.QuantType.QInt4, "op_types_to_quantize": ["Conv"]}))
    unsigned = quantization.QuantType.QUInt8  # products with signed weights saturate on some processors
    usual = {"per_channel": True, "weight_type": unsigned, "activation_type": unsigned}
    for name, data, options in static:
        path = source.with_name(f"{name}.onnx")
        quantization.quantize_static(source, path, Reader(data), **{**usual, **options})
        yield path


def runner(path: Path, output: str) -> Run:
    if path.suffix == ".tflite":
        from ai_edge_litert.interpreter import Interpreter

        signature = Interpreter(str(path)).get_signature_runner()
        return lambda feed: np.asarray(signature(**feed)[output])
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    return lambda feed: np.asarray(session.run([output], feed)[0])
