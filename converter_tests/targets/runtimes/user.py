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
    else:
        with _usual(artifact, target, threads) as file:
            yield file


def _usual(artifact: Artifact, target: object, threads: int) -> contextlib.AbstractContextManager[OpenFile]:
    if artifact.suffix == ".tflite":
        from . import tflite

        return tflite.open_file(artifact, {"runtime": "litert", "kernels": "xnnpack"}, threads)
    if artifact.suffix == ".onnx":
        from . import onnx_runtime

        return onnx_runtime.open_file(artifact, {"providers": ["cpu"], "optimization": "all"}, threads)
    raise UsageError(
        f"{type(target).__name__} must define load(path), since {artifact.path.name} is not .tflite or .onnx"
    )
