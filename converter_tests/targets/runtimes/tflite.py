"""Runs a ``.tflite`` file in the TFLite interpreter, or as a phone does."""

import contextlib
import importlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from ...core.artifact import Artifact, TensorInfo
from ...core.errors import CaseError, Reworded, UsageError, some
from ..interface import OpenFile, Options
from ..wiring import takes_shape

RESOLVERS = {"xnnpack": "AUTO", "builtin": "BUILTIN_WITHOUT_DEFAULT_DELEGATES", "reference": "BUILTIN_REF"}
_EMPTY_OUTPUT = "Invalid tensor size."  # what a signature raises once it has run, as it reads its outputs


@contextlib.contextmanager
def open_file(artifact: Artifact, options: Options, threads: int) -> Iterator[OpenFile]:
    kind = TFLiteFile if options["kernels"] in RESOLVERS else CompiledFile
    with contextlib.closing(kind(artifact.path, options, threads)) as file:
        yield file.opened()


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


def make_interpreter(source: Path | bytes, options: Options, threads: int, keep_tensors: bool = False) -> Any:
    interpreter, resolvers = _runtime(options["runtime"])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that tf.lite.Interpreter is deprecated
        made = interpreter(
            **({"model_content": source} if isinstance(source, bytes) else {"model_path": str(source)}),
            num_threads=threads,
            experimental_op_resolver_type=getattr(resolvers, RESOLVERS[options["kernels"]]),
            experimental_preserve_all_tensors=keep_tensors,
        )
    # A dynamic axis has size 1 until the first call, and that may be too small for the file, as for a convolution.
    if not any(-1 in detail["shape_signature"] for detail in made.get_input_details()):
        made.allocate_tensors()
    return made


class TFLiteFile:
    def __init__(self, path: Path, options: Options, threads: int, keep_tensors: bool = False) -> None:
        self._make = lambda: make_interpreter(path, options, threads, keep_tensors)
        self._path = path
        try:
            with _naming_flex(path):
                self.interpreter = self._make()
        except ValueError as error:
            raise CaseError(f"{path.name} is truncated or damaged, or too new for this runtime: {error}") from error
        chosen = options.get("signature", "")
        signatures = list(self.interpreter.get_signature_list())
        if (chosen and chosen not in signatures) or (not chosen and len(signatures) > 1):
            names = some(signatures) or "it has none"
            raise UsageError(f"choose one of the file's signatures with --signature: {names}")
        self._signature = chosen or "".join(signatures)
        if self._signature:
            entry = self.interpreter.get_signature_runner(self._signature)
            sides = [entry.get_input_details(), entry.get_output_details()]
        else:
            sides = [_by_name(self.interpreter.get_input_details()), _by_name(self.interpreter.get_output_details())]
        self._inputs, self._outputs = ({_info(*item): item[1]["index"] for item in side.items()} for side in sides)
        self._has_state = _has_state(path)
        self._used = False

    def opened(self) -> OpenFile:
        return OpenFile(tuple(self._inputs), tuple(self._outputs), self._run, self._reset, in_order=False)

    def close(self) -> None:
        del self.interpreter

    def _reset(self) -> None:
        # reset_all_variables() reaches neither resource variables nor any subgraph but the first.
        if self._used and self._has_state:
            self.interpreter = self._make()
            self._used = False

    def _run(self, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        self._used = True
        for tensor in self._inputs:
            # A signature resizes its inputs to whatever it is given, which would hide a file of the wrong shape.
            given = arrays[tensor.name].shape
            if not takes_shape(tensor, given):
                raise CaseError(f"the file's input {tensor.name} takes shape {tensor.shape}, not {given}")
        with _naming_flex(self._path):
            results = self._invoke(arrays)
        return {tensor.name: np.asarray(results[tensor.name]) for tensor in self._outputs}

    def _invoke(self, feed: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        interpreter = self.interpreter
        if self._signature:
            return self._invoke_signature(feed)
        for tensor, index in self._inputs.items():
            if -1 in tensor.shape:
                interpreter.resize_tensor_input(index, feed[tensor.name].shape)
        interpreter.allocate_tensors()
        for tensor, index in self._inputs.items():
            interpreter.set_tensor(index, feed[tensor.name])
        interpreter.invoke()
        return self._read(_by_name(interpreter.get_output_details()), subgraph=0)

    def _invoke_signature(self, feed: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        entry = self.interpreter.get_signature_runner(self._signature)
        try:
            return dict(entry(**feed))
        except ValueError as error:
            if str(error) != _EMPTY_OUTPUT:
                raise
        model = _model(self._path)
        signatures = map(model.SignatureDefs, range(model.SignatureDefsLength()))
        subgraph = next(one.SubgraphIndex() for one in signatures if one.SignatureKey().decode() == self._signature)
        return self._read(entry.get_output_details(), subgraph)

    def _read(self, outputs: Mapping[str, Any], subgraph: int) -> dict[str, np.ndarray]:
        """The interpreter computes an empty tensor, but refuses to hand it over."""
        arrays = {}
        for name, detail in outputs.items():
            if 0 in detail["shape"]:
                arrays[name] = np.empty(detail["shape"], detail["dtype"])
            else:
                arrays[name] = self.interpreter.get_tensor(detail["index"], subgraph)
        return arrays


class CompiledFile(TFLiteFile):
    """A file in a phone's arithmetic. The interpreter only lists the tensors."""

    def __init__(self, path: Path, options: Options, threads: int) -> None:
        from .litert_compiler import compiler_for  # it loads a runtime of its own

        super().__init__(path, {**options, "runtime": "litert", "kernels": "builtin"}, threads)
        self.interpreter = None
        self._compiler = compiler_for(options["kernels"], threads)
        self._compiled = self._compiler.compile(path, self._signature)

    def opened(self) -> OpenFile:
        if not self._compiler.adapter:
            return super().opened()
        return replace(super().opened(), gpu=self._compiler.gpu_use(self._path, self._signature, self._compiled.log))

    def close(self) -> None:
        del self._compiled

    def _reset(self) -> None:
        if self._used and self._has_state:
            self._compiled = self._compiler.compile(self._path, self._signature)
            self._used = False

    def _invoke(self, feed: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        names = [tensor.name for tensor in self._outputs]
        return dict(zip(names, self._compiled.run(feed, names), strict=True))


def _model(path: Path) -> Any:
    return schema.Model.GetRootAs(np.memmap(path, np.uint8, "r").data)


def _by_name(details: Sequence[Any]) -> dict[str, Any]:
    """Without a signature, names may be missing or repeated. Those get their position too."""
    names = [detail["name"] for detail in details]
    return {name if name and names.count(name) == 1 else f"{name}#{i}": details[i] for i, name in enumerate(names)}


def _info(name: str, detail: Mapping[str, Any]) -> TensorInfo:
    (scale, zero_point) = detail["quantization"]
    dtype = np.dtype(detail["dtype"])
    shape = tuple(map(int, detail["shape_signature"]))
    if scale and dtype.kind in "iu":
        return TensorInfo(name, shape, dtype.name, scale=float(scale), zero_point=int(zero_point))
    return TensorInfo(name, shape, dtype.name)


@contextlib.contextmanager
def _naming_flex(path: Path) -> Iterator[None]:
    """The interpreter's own advice for these is to link a delegate, which Python cannot."""
    try:
        yield
    except RuntimeError as error:
        model = _model(path)
        codes = (model.OperatorCodes(index).CustomCode() or b"" for index in range(model.OperatorCodesLength()))
        flex = [code.decode(errors="replace") for code in codes if code.startswith(b"Flex")]
        if flex:
            raise Reworded(
                f"the file has Flex operators ({some(flex)}), which neither tf.lite.Interpreter nor ai_edge_litert "
                "can run in Python. Convert it with built-in operators only"
            ) from error
        raise


def _has_state(path: Path) -> bool:
    """Whether any subgraph has a variable."""
    model = _model(path)
    graphs = map(model.Subgraphs, range(model.SubgraphsLength()))
    tensors = (graph.Tensors(index) for graph in graphs for index in range(graph.TensorsLength()))
    return any(tensor.IsVariable() or tensor.Type() == schema.TensorType.RESOURCE for tensor in tensors)
