"""LiteRT's CompiledModel, which computes as a phone does: in float16, or on a GPU."""

import contextlib
import functools
import math
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import ai_edge_litert
import numpy as np
from ai_edge_litert import compiled_model as litert

from ...core.errors import CaseError, UsageError
from ..formats.tflite_editing import adder
from ..kernels import GPU, GPU_FP32, NO_VULKAN, XNNPACK_FP16

_FORCE_FP16 = 4  # TFLITE_XNNPACK_DELEGATE_FLAG_FORCE_FP16
_TYPES = ("float32", "float16", "int32", "int8", "uint8", "bool")  # all that its Python buffers take


@contextlib.contextmanager
def _overheard() -> Iterator[list[str]]:
    """What native code writes to the standard error, which is the only place where LiteRT says what it did.

    It still goes there too, and through another process, so that a crash does not lose it.
    """
    lines: list[str] = []
    sys.stderr.flush()
    with tempfile.NamedTemporaryFile("r", errors="replace") as copy:
        original = os.dup(2)
        with subprocess.Popen(["tee", copy.name], stdin=subprocess.PIPE, stdout=original) as tee:
            assert tee.stdin
            os.dup2(tee.stdin.fileno(), 2)
            try:
                yield lines
            finally:
                os.dup2(original, 2)
                os.close(original)
        lines += copy.read().splitlines()


class Compiled:
    """One signature of a compiled file. `log` holds what LiteRT said as it compiled."""

    def __init__(self, model: Any, signature: str, log: Sequence[str]) -> None:
        self._model = model
        self.log = "\n".join(log)
        self._index = model.get_signature_index(signature) if signature else 0
        self._has_names = bool(signature)

    def run(self, feed: Mapping[str, np.ndarray], outputs: Sequence[str] = ()) -> list[np.ndarray]:
        """Without a signature, inputs and outputs are in the file's order. With one, `outputs` may give an order."""
        model = self._model
        entry = self._model.get_signature_by_index(self._index)
        arrays = [feed[name] for name in entry["inputs"]] if self._has_names else list(feed.values())
        given = model.create_input_buffers(self._index)
        for position, (buffer, array) in enumerate(zip(given, arrays, strict=True)):
            if math.prod(buffer.get_tensor_details()["shape"]) != array.size:
                model.resize_input_tensor(position, array.shape, self._index)
                given[position] = model.create_input_buffers(self._index)[position]
        made = model.create_output_buffers(self._index)
        details = [buffer.get_tensor_details() for buffer in (*given, *made)]
        odd = {one["dtype"] for one in details}.difference(_TYPES)
        if odd:
            raise CaseError(f"LiteRT's CompiledModel cannot take or return {min(odd)} tensors in Python")
        for buffer, array in zip(given, arrays, strict=True):
            buffer.write(np.asarray(array))
        model.run_by_index(self._index, given, made)
        pairs = zip(made, details[len(given) :], strict=True)
        results = [buffer.read(math.prod(one["shape"]), one["dtype"]).reshape(one["shape"]) for buffer, one in pairs]
        return [results[entry["outputs"].index(name)] for name in outputs] if self._has_names and outputs else results


class Compiler:
    """It refuses to exist where the machine cannot compute as `kernels` says."""

    def __init__(self, kernels: str, threads: int) -> None:
        self._kernels = kernels
        self._threads = threads
        home = litert.EnvironmentOptions(runtime_path=str(Path(ai_edge_litert.__file__).parent))
        self._environment = litert.Environment.create(options=home)
        lacking = "this processor cannot compute in float16, as XNNPACK needs ARMv8.2, or AVX2 with F16C"
        try:
            test = self.compile(adder())
        except CaseError as error:
            raise UsageError(f"kernels={kernels}: {lacking if kernels == XNNPACK_FP16 else NO_VULKAN}") from error
        self.adapter = ""
        self.software = False
        if kernels != XNNPACK_FP16:
            found = re.search(r"Selected adapter: (.*?), arch=.*adapterType=(.*)", test.log)
            if not found:
                raise CaseError("LiteRT did not say which adapter it chose, so it is unknown what ran where")
            self.adapter = found[1]
            self.software = "CPU" in found[2]
            lacking = f"the adapter {self.adapter} computes in float32. Use gpu-fp32, or another Vulkan driver"
        # 2049 is the first whole number that float16 does not have.
        (total,) = test.run({"a": np.full((1, 4), 2048, np.float32), "b": np.ones((1, 4), np.float32)})
        if kernels != GPU_FP32 and (total == 2049).any():
            raise UsageError(f"kernels={kernels}: {lacking}")

    def compile(self, source: Path | bytes, signature: str = "") -> Compiled:
        flags = _FORCE_FP16 if self._kernels == XNNPACK_FP16 else None
        options = litert.Options(litert.HardwareAccelerator.CPU, litert.CpuOptions(self._threads, xnnpack_flags=flags))
        if self._kernels in (GPU, GPU_FP32):
            options.hardware_accelerators |= litert.HardwareAccelerator.GPU
            options.gpu_options.enforce_f32 = self._kernels == GPU_FP32
        make = litert.CompiledModel.from_buffer if isinstance(source, bytes) else litert.CompiledModel.from_file
        failure = None
        with _overheard() as log:
            try:
                model = make(source if isinstance(source, bytes) else str(source), None, self._environment, options)
            except RuntimeError as error:
                failure = error
        if failure:
            # The exception holds little but places in LiteRT's source.
            said = [
                re.sub(r"^(ERROR: |E\d{4} .*?\] )(\[.*?\] )?", "", one) for one in log if re.match(r"E(RROR|\d)", one)
            ]
            causes = [one for one in said if one and not one.startswith("Following operations")] or [str(failure)]
            raise CaseError(f"LiteRT cannot compile the file for {self._kernels}: {' '.join(causes[:2])}") from failure
        return Compiled(model, signature, log)


@functools.cache
def compiler_for(kernels: str, threads: int) -> Compiler:
    """A process keeps its adapter."""
    return Compiler(kernels, threads)
