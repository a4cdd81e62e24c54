"""Runs a TensorRT engine, through Polygraphy."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from polygraphy.backend import trt

from ...core.artifact import Artifact
from ..formats.onnx import tensors_of
from ..interface import OpenFile, Options


@contextlib.contextmanager
def open_file(artifact: Artifact, options: Options, threads: int) -> Iterator[OpenFile]:
    with trt.TrtRunner(trt.engine_from_bytes(artifact.compiled.read_bytes())) as runner:

        def run(values: Mapping[str, Any]) -> dict[str, Any]:
            # Copies, since the runner reuses its buffers.
            return {name: np.array(value) for name, value in runner.infer(dict(values)).items()}

        yield OpenFile(*tensors_of(artifact.path), run)
