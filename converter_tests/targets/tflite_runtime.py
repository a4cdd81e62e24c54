"""Runs a ``.tflite`` file, applying its scales and zero points so that callers see real numbers."""

from __future__ import annotations

import importlib
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..core.errors import CannotHold, CaseError, UsageError, some
from ..core.files import refuse_lfs_pointer, shown
from ..core.result import TensorInfo
from ..worker import process
from .wiring import Session

_RESOLVERS = {"xnnpack": "AUTO", "builtin": "BUILTIN_WITHOUT_DEFAULT_DELEGATES", "reference": "BUILTIN_REF"}


def _runtime(name: str) -> tuple[Any, Any]:
    """The interpreter class and its enum of kernel sets."""
    if name == "tensorflow":
        try:
            lite = importlib.import_module("tensorflow").lite
            return lite.Interpreter, lite.experimental.OpResolverType
        except (ImportError, AttributeError):
            print("TensorFlow has no tf.lite.Interpreter; ai_edge_litert runs the file")
    module = importlib.import_module("ai_edge_litert.interpreter")
    return module.Interpreter, module.OpResolverType


def make_interpreter(source: Path | bytes, runtime: str, kernels: str, keep_tensors: bool = False) -> Any:
    interpreter, resolvers = _runtime(runtime)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that tf.lite.Interpreter is deprecated
        made = interpreter(
            **({"model_content": source} if isinstance(source, bytes) else {"model_path": str(source)}),
            num_threads=process.threads(),
            experimental_op_resolver_type=getattr(resolvers, _RESOLVERS[kernels]),
            experimental_preserve_all_tensors=keep_tensors,
        )
    made.allocate_tensors()
    return made


def require_tflite(path: Path) -> None:
    refuse_lfs_pointer(path)
    with path.open("rb") as file:
        if file.read(8)[4:] != b"TFL3":
            raise CaseError(f"{shown(path)} is not a TFLite file")


def _info(name: str, detail: Mapping[str, Any]) -> TensorInfo:
    scale, zero_point = detail["quantization"]
    dtype = np.dtype(detail["dtype"])
    quantized = scale != 0 and dtype.kind in "iu"
    shape = tuple(map(int, detail["shape_signature"]))
    return TensorInfo(
        name, shape, dtype.name, "", float(scale) if quantized else None, int(zero_point) if quantized else None
    )


def _has_state(path: Path) -> bool:
    """Whether any subgraph has a variable."""
    from ai_edge_litert import schema_py_generated as schema

    model = schema.Model.GetRootAs(np.memmap(path, np.uint8, "r").data)
    graphs = map(model.Subgraphs, range(model.SubgraphsLength()))
    tensors = (graph.Tensors(index) for graph in graphs for index in range(graph.TensorsLength()))
    return any(tensor.IsVariable() or tensor.Type() == schema.TensorType.RESOURCE for tensor in tensors)


class TFLiteFile:
    def __init__(self, path: Path, runtime: str, kernels: str, signature: str = "", keep_tensors: bool = False) -> None:
        require_tflite(path)
        self._make = lambda: make_interpreter(path, runtime, kernels, keep_tensors)
        try:
            self.interpreter = self._make()
        except ValueError as error:
            raise CaseError(f"{shown(path)} is truncated or damaged, or too new for this runtime: {error}") from error
        signatures = list(self.interpreter.get_signature_list())
        if (signature and signature not in signatures) or (not signature and len(signatures) > 1):
            raise UsageError(
                f"choose one of the file's signatures with --signature: {some(signatures) or 'it has none'}"
            )
        self._signature = signature or "".join(signatures)
        if self._signature:
            entry = self.interpreter.get_signature_runner(self._signature)
            sides = [list(entry.get_input_details().items()), list(entry.get_output_details().items())]
        else:
            details = (self.interpreter.get_input_details(), self.interpreter.get_output_details())
            sides = [[(detail["name"], detail) for detail in side] for side in details]
        self._inputs, self._outputs = ([_info(name, detail) for name, detail in side] for side in sides)
        self._indices = [[detail["index"] for _, detail in side] for side in sides]
        self._has_state = _has_state(path)
        self._used = False

    def session(self) -> Session:
        return Session(tuple(self._inputs), tuple(self._outputs), self.run, order_is_declared=False, reset=self.reset)

    def reset(self) -> None:
        # reset_all_variables() reaches neither resource variables nor any subgraph but the first.
        if self._used and self._has_state:
            self.interpreter, self._used = self._make(), False

    def run(self, arrays: Mapping[int, np.ndarray]) -> list[np.ndarray]:
        self._used = True
        interpreter = self.interpreter
        feed = [self._encode(arrays[position], tensor) for position, tensor in enumerate(self._inputs)]
        if self._signature:
            named = {tensor.name: array for tensor, array in zip(self._inputs, feed, strict=True)}
            answer = interpreter.get_signature_runner(self._signature)(**named)
            results = [answer[tensor.name] for tensor in self._outputs]
        else:
            for index, tensor, array in zip(self._indices[0], self._inputs, feed, strict=True):
                if -1 in tensor.shape:
                    interpreter.resize_tensor_input(index, array.shape)
            interpreter.allocate_tensors()
            for index, array in zip(self._indices[0], feed, strict=True):
                interpreter.set_tensor(index, array)
            interpreter.invoke()
            results = [interpreter.get_tensor(index) for index in self._indices[1]]
        return [self._decode(np.asarray(array), tensor) for array, tensor in zip(results, self._outputs, strict=True)]

    def _encode(self, array: np.ndarray, tensor: TensorInfo) -> np.ndarray:
        # A signature resizes its inputs to whatever it is given, which would hide a file of the wrong shape.
        sizes = zip(array.shape, tensor.shape, strict=False)
        if array.ndim != len(tensor.shape) or any(theirs not in (ours, -1) for ours, theirs in sizes):
            raise CaseError(f"the file's input {tensor.name} takes shape {tensor.shape}, not {array.shape}")
        if tensor.scale is None or array.dtype.kind != "f":
            return cast_input(array, tensor)
        limits = np.iinfo(tensor.dtype)
        steps = np.rint(array / tensor.scale) + (tensor.zero_point or 0)
        return np.asarray(steps.clip(limits.min, limits.max).astype(tensor.dtype))

    @staticmethod
    def _decode(array: np.ndarray, tensor: TensorInfo) -> np.ndarray:
        if tensor.scale is None:
            return array
        return np.asarray((array.astype(np.float32) - (tensor.zero_point or 0)) * np.float32(tensor.scale))


def cast_input(array: np.ndarray, tensor: TensorInfo) -> np.ndarray:
    """Converters narrow 64-bit inputs. That is fine as long as the values survive."""
    cast = array.astype(tensor.dtype, copy=False)
    if cast.dtype.kind not in "fc" and not np.array_equal(cast, array):
        raise CannotHold(
            f"the file's input {tensor.name} is {tensor.dtype}, which cannot hold these {array.dtype} values"
        )
    return cast
