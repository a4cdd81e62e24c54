"""Runs an ``.onnx`` file in ONNX Runtime."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..core.errors import CaseError, UsageError
from ..core.files import refuse_lfs_pointer
from ..core.result import TensorInfo
from ..worker import process
from .tflite_runtime import cast_input
from .wiring import Session

CPU = "CPUExecutionProvider"
LEVELS = {
    "off": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}


def _providers(wanted: Sequence[str]) -> list[str]:
    import onnxruntime

    available = onnxruntime.get_available_providers()
    by_word = {name.lower().removesuffix("executionprovider"): name for name in available}
    words = [str(name).lower().removesuffix("executionprovider") for name in wanted]
    if absent := [str(name) for name, word in zip(wanted, words, strict=True) if word not in by_word]:
        raise UsageError(f"this ONNX Runtime has no provider {absent[0]}; it has {', '.join(available)}")
    return [by_word[word] for word in words]


def _info(value: Any) -> TensorInfo:
    element = re.fullmatch(r"tensor\((\w+)\)", value.type)
    dtype = {"float": "float32", "double": "float64"}.get(element[1], element[1]) if element else value.type
    return TensorInfo(value.name, tuple(size if isinstance(size, int) else -1 for size in value.shape or ()), dtype)


def open_onnx(path: Path, providers: Sequence[str] = (CPU,), level: str = "all", cast: bool = False) -> Session:
    import onnxruntime

    refuse_lfs_pointer(path)
    chosen = _providers(providers)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = process.threads()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, LEVELS[level])
    if CPU not in chosen:
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    session = onnxruntime.InferenceSession(str(path), options, providers=chosen, enable_fallback=False)
    if dropped := [name for name in chosen if name not in session.get_providers()]:
        raise CaseError(f"{dropped[0]} did not start, and ONNX Runtime fell back to {session.get_providers()[0]}")
    inputs = tuple(map(_info, session.get_inputs()))

    def run(values: Mapping[Any, Any]) -> list[Any]:
        """A name in place of a position overrides an initializer."""
        feed = {key if isinstance(key, str) else inputs[key].name: value for key, value in values.items()}
        if cast:
            feed = {tensor.name: cast_input(np.asarray(feed[tensor.name]), tensor) for tensor in inputs}
        return list(session.run(None, feed))

    symbols = {
        (position, axis): size
        for position, value in enumerate(session.get_inputs())
        for axis, size in enumerate(value.shape or ())
        if isinstance(size, str)
    }
    return Session(inputs, tuple(map(_info, session.get_outputs())), run, symbols=symbols)
