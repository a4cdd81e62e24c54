"""ONNX, then a TensorRT engine, built and run through Polygraphy."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..core.environment import missing_extra
from ..core.errors import CaseError
from ..core.files import MIB
from .backend import TargetOption, switch
from .onnx import EXPORT_OPTIONS, EXPORT_PACKAGES, OnnxBackend
from .wiring import Session


def _why_no_gpu() -> str:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "it needs an NVIDIA GPU, and there is no NVIDIA driver (libcuda.so.1) here"
    count = ctypes.c_int(0)
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return "" if count.value else f"it needs an NVIDIA GPU, and the driver sees none (CUDA status {status})"


class TensorRT(OnnxBackend):
    name = "tensorrt"
    summary = "ONNX, then TensorRT, run on an NVIDIA GPU"
    OPTIONS = {
        **EXPORT_OPTIONS,
        "tf32": switch(False, "allow TF32, whose 10-bit mantissa needs a wider tolerance"),
        "workspace": TargetOption(1024, "the builder's workspace limit, in MiB", kind=int),
    }
    gpus = 1

    @classmethod
    def missing(cls) -> str:
        problems = (_why_no_gpu(), missing_extra("tensorrt", *EXPORT_PACKAGES, "polygraphy", "tensorrt"))
        return "; ".join(filter(None, problems))

    def compile(self, path: Path) -> None:
        import onnx
        import tensorrt
        from polygraphy.backend import trt

        from .formats.onnx import interface

        self._inputs, self._outputs = interface(onnx.load(str(path), load_external_data=False).graph)
        builder, network = trt.create_network()
        # Polygraphy's own loader logs the parser's errors, and raises without them.
        parser = tensorrt.OnnxParser(network, trt.get_trt_logger())
        if not parser.parse_from_file(str(path)) or parser.num_errors:
            errors = "; ".join(str(parser.get_error(index)) for index in range(parser.num_errors))
            raise CaseError(f"TensorRT cannot parse the ONNX file: {errors or 'it gives no reason'}")
        limits = {tensorrt.MemoryPoolType.WORKSPACE: self.options["workspace"] * MIB}
        config = trt.CreateConfig(tf32=self.options["tf32"], memory_pool_limits=limits)
        self._engine = self.case.folder / "model.engine"
        self._engine.write_bytes(bytes(trt.engine_bytes_from_network((builder, network, parser), config)))

    def open(self, path: Path) -> Session:
        import numpy as np
        from polygraphy.backend import trt

        engine = trt.engine_from_bytes(self._engine.read_bytes())

        def run(values: Mapping[int, Any]) -> list[Any]:
            with trt.TrtRunner(engine) as runner:
                outputs = runner.infer({self._inputs[position].name: value for position, value in values.items()})
                return [np.array(outputs[tensor.name]) for tensor in self._outputs]  # the runner reuses its buffers

        return Session(self._inputs, self._outputs, run)
