"""Runs the file of a user's own converter: with its `load`, or else in the usual runtime of its format."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ...core.artifact import Artifact
from ...core.errors import UsageError
from ..interface import OpenFile, Options


@contextlib.contextmanager
def open_file(artifact: Artifact, options: Options, threads: int) -> Iterator[OpenFile]:
    target = options["target"]
    function = target.load(artifact.path)

    def run(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        results: Any = function(*arrays.values())
        results = results if isinstance(results, tuple | list) else [results]
        return {f"output_{index}": np.array(np.asarray(result)) for index, result in enumerate(results)}

    if function is not None:
        yield OpenFile((), (), run)
    elif artifact.suffix == ".tflite":
        from . import tflite

        with tflite.open_file(artifact, {"runtime": "litert", "kernels": "xnnpack"}, threads) as file:
            yield file
    elif artifact.suffix == ".onnx":
        from . import onnx_runtime

        with onnx_runtime.open_file(artifact, {"providers": ["cpu"], "optimization": "all"}, threads) as file:
            yield file
    else:
        name = type(target).__name__
        raise UsageError(f"{name} must define load(path), since {artifact.path.name} is not .tflite or .onnx")
