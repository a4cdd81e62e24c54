"""Runs a compiled module in TVM's virtual machine."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tvm
from tvm import relax

from ...core.artifact import Artifact
from ..formats.onnx import tensors_of
from ..interface import OpenFile, Options


@contextlib.contextmanager
def open_file(artifact: Artifact, options: Options, threads: int) -> Iterator[OpenFile]:
    inputs, outputs = tensors_of(artifact.path)
    main = relax.VirtualMachine(artifact.compiled.executable, tvm.cpu())["main"]

    def run(values: Mapping[str, Any]) -> dict[str, Any]:
        result = main(*(tvm.runtime.tensor(values[tensor.name]) for tensor in inputs), *artifact.compiled.parameters)
        results = [result] if len(outputs) == 1 else result
        return {tensor.name: _from_tvm(value) for tensor, value in zip(outputs, results, strict=True)}

    yield OpenFile(inputs, outputs, run)


def _from_tvm(value: Any) -> Any:
    if hasattr(value, "numpy"):
        return value.numpy()
    if isinstance(value, tvm.runtime.ShapeTuple | int | float):
        return np.array(value)
    return [_from_tvm(item) for item in value]
