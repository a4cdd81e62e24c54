"""Runs an ``.onnx`` file in ONNX Runtime."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it is read on import

import onnxruntime

from ...core.artifact import Artifact, Precision, TensorInfo
from ...core.errors import CaseError, UsageError
from ..interface import OpenFile, Options

_CPU = "CPUExecutionProvider"


@contextlib.contextmanager
def open_file(artifact: Artifact, options: Options, threads: int) -> Iterator[OpenFile]:
    providers, level = _providers(options["providers"]), options["optimization"]
    source: str | bytes = str(artifact.path)
    if artifact.precision is Precision.FP16 and providers == [_CPU] and not options.get("hide_float16"):
        from ..formats.onnx import read_model
        from ..formats.onnx_editing import round_every_result

        source, level = round_every_result(read_model(artifact.path)).SerializeToString(), "off"
    session = make_session(source, artifact.path, providers, level, threads, exact=artifact.unquantized is not None)
    outputs = tuple(map(_info, session.get_outputs()))

    def run(values: Mapping[str, Any]) -> dict[str, Any]:
        return dict(zip((tensor.name for tensor in outputs), session.run(None, dict(values)), strict=True))

    axis_names = {
        (value.name, axis): size
        for value in session.get_inputs()
        for axis, size in enumerate(value.shape or ())
        if isinstance(size, str)
    }
    yield OpenFile(tuple(map(_info, session.get_inputs())), outputs, run, axis_names=axis_names)


def make_session(
    source: str | bytes, path: Path, providers: Sequence[str], level: str, threads: int, exact: bool = False
) -> Any:
    """`source` is the file at `path`, or a changed copy of it whose large weights still lie beside that.

    Unless `exact`, int8 products saturate on x86 processors that lack VNNI. With it, some files of others do not load.
    """
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    level = "ORT_DISABLE_ALL" if level == "off" else f"ORT_ENABLE_{level.upper()}"
    settings.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    if isinstance(source, bytes):
        settings.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.parent))
    if exact:
        settings.add_session_config_entry("session.x64quantprecision", "1")
    if _CPU not in providers:
        settings.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    session = onnxruntime.InferenceSession(source, settings, providers=providers, enable_fallback=False)
    if dropped := [name for name in providers if name not in session.get_providers()]:
        raise CaseError(f"{dropped[0]} did not start, and ONNX Runtime fell back to {session.get_providers()[0]}")
    return session


def _providers(wanted: Sequence[str]) -> list[str]:
    available = onnxruntime.get_available_providers()
    by_word = {name.lower().removesuffix("executionprovider"): name for name in available}
    words = [str(name).lower().removesuffix("executionprovider") for name in wanted]
    if absent := [str(name) for name, word in zip(wanted, words, strict=True) if word not in by_word]:
        hint = ". For NVIDIA's, install onnxruntime-gpu in place of onnxruntime" if "cuda" not in by_word else ""
        raise UsageError(f"this ONNX Runtime has no provider {absent[0]}; it has {', '.join(available)}{hint}")
    return [by_word[word] for word in words]


def _info(value: Any) -> TensorInfo:
    element = re.fullmatch(r"tensor\((\w+)\)", value.type)
    dtype = {"float": "float32", "double": "float64"}.get(element[1], element[1]) if element else value.type
    return TensorInfo(value.name, tuple(size if isinstance(size, int) else -1 for size in value.shape or ()), dtype)
