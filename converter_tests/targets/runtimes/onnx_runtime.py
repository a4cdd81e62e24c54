"""Runs an ``.onnx`` file in ONNX Runtime."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it is read on import

import onnxruntime

from ...core.artifact import Artifact, Precision, TensorInfo
from ...core.errors import CaseError, UsageError
from ...core.trace import with_scales
from ..interface import OpenFile, Options

_CPU = "CPUExecutionProvider"
_QUANTIZED_TYPES = ("int8", "uint8", "int16", "uint16")


@contextlib.contextmanager
def open_file(artifact: Artifact, options: Options, threads: int) -> Iterator[OpenFile]:
    providers = full_names(options["providers"])
    level = options["optimization"]
    source: str | bytes = str(artifact.path)
    saturating = None
    narrow = artifact.precision is Precision.FP16 and not options.get("hide_float16")
    is_quantized = _mentions_quantization(artifact.path)
    if providers == [_CPU] and (narrow or is_quantized):
        from . import onnx_cpu  # it needs the package onnx, which running a float file does not

        load = functools.partial(make_session, path=artifact.path, providers=providers, level=level, threads=threads)
        source, level, saturating = onnx_cpu.prepare(artifact.path, narrow, level, load)
    session = make_session(source, artifact.path, providers, level, threads)
    inputs = tuple(map(_info, session.get_inputs()))
    outputs = tuple(map(_info, session.get_outputs()))
    if is_quantized and any(tensor.dtype in _QUANTIZED_TYPES for tensor in (*inputs, *outputs)):
        from ..formats.onnx_graph import read_graph

        graph = read_graph(artifact.path)
        inputs = with_scales(inputs, graph.ranges("inputs"))
        outputs = with_scales(outputs, graph.ranges("outputs"))

    def run(values: Mapping[str, Any]) -> dict[str, Any]:
        return dict(zip((tensor.name for tensor in outputs), session.run(None, dict(values)), strict=True))

    axis_names = {
        (value.name, axis): size
        for value in session.get_inputs()
        for axis, size in enumerate(value.shape or ())
        if isinstance(size, str)
    }
    yield OpenFile(inputs, outputs, run, axis_names=axis_names, saturating=saturating)


def _mentions_quantization(path: Path) -> bool:
    """Search the file's bytes, which spares a float file the time of being parsed."""
    data = path.read_bytes()
    return any(word in data for word in (b"Quantize", b"QLinear", b"Integer", b"QGemm", b"QAttention"))


def make_session(source: str | bytes, path: Path, providers: Sequence[str], level: str, threads: int) -> Any:
    """`source` is the file at `path`, or a changed copy of it whose large weights still lie beside that."""
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    settings.add_session_config_entry("session.force_spinning_stop", "1")  # PyTorch needs the cores between calls
    level = "ORT_DISABLE_ALL" if level == "off" else f"ORT_ENABLE_{level.upper()}"
    settings.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    if isinstance(source, bytes):
        settings.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.parent))
    if _CPU not in providers:
        settings.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    session = onnxruntime.InferenceSession(source, settings, providers=providers, enable_fallback=False)
    dropped = [name for name in providers if name not in session.get_providers()]
    if dropped:
        raise CaseError(f"{dropped[0]} did not start, and ONNX Runtime fell back to {session.get_providers()[0]}")
    return session


def full_names(wanted: Sequence[str]) -> list[str]:
    available = onnxruntime.get_available_providers()
    by_word = {name.lower().removesuffix("executionprovider"): name for name in available}
    words = [str(name).lower().removesuffix("executionprovider") for name in wanted]
    absent = [str(name) for name, word in zip(wanted, words, strict=True) if word not in by_word]
    if absent:
        hint = ". For NVIDIA's, install onnxruntime-gpu in place of onnxruntime" if "cuda" not in by_word else ""
        raise UsageError(f"this ONNX Runtime has no provider {absent[0]}; it has {', '.join(available)}{hint}")
    return [by_word[word] for word in words]


def _info(value: Any) -> TensorInfo:
    element = re.fullmatch(r"tensor\((\w+)\)", value.type)
    dtype = {"float": "float32", "double": "float64"}.get(element[1], element[1]) if element else value.type
    return TensorInfo(value.name, tuple(size if isinstance(size, int) else -1 for size in value.shape or ()), dtype)
