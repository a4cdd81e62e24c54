"""Runs a TensorRT engine, through Polygraphy."""

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from polygraphy.backend import trt

from ...core.artifact import Artifact
from ..formats.onnx import tensors_of
from ..interface import OpenFile, Options


def show_cuda_to_polygraphy() -> None:
    """It searches LD_LIBRARY_PATH for libcudart, but not the folder where the wheels of CUDA 13 put it."""
    found = [str(file.parent) for entry in sys.path for file in Path(entry).glob("nvidia/cu*/lib/libcudart.so*")]
    folders = dict.fromkeys([*os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep), *found])
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))


@contextlib.contextmanager
def open_file(artifact: Artifact, options: Options, threads: int) -> Iterator[OpenFile]:
    show_cuda_to_polygraphy()
    with trt.TrtRunner(trt.engine_from_bytes(artifact.compiled.read_bytes())) as runner:

        def run(values: Mapping[str, Any]) -> dict[str, Any]:
            # Copies, since the runner reuses its buffers.
            return {name: np.array(value) for name, value in runner.infer(dict(values)).items()}

        yield OpenFile(*tensors_of(artifact.path), run)
