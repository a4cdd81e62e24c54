"""LiteRT's CompiledModel, which computes as a phone does: in float16, or on a GPU."""

import contextlib
import functools
import math
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import ai_edge_litert
import numpy as np
from ai_edge_litert import compiled_model as litert

from ...core.artifact import GpuUse, Refusal
from ...core.errors import CaseError, UsageError
from ..formats.tflite import adder, only_operator, only_signature
from ..formats.tflite_graph import read_graph
from ..graph import Graph
from ..rules import GPU, GPU_FP32, NO_VULKAN, XNNPACK_FP16

_FORCE_FP16 = 4  # TFLITE_XNNPACK_DELEGATE_FLAG_FORCE_FP16
_TYPES = ("float32", "float16", "int32", "int8", "uint8", "bool")  # all that its Python buffers take
_PARTITION = "Initializing WebGPU-based API from graph"  # LiteRT says so once for each partition that it takes


@contextlib.contextmanager
def _captured_stderr() -> Iterator[list[str]]:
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


class CompiledSignature:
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


class LiteRtCompiler:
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

    def compile(self, source: Path | bytes, signature: str = "") -> CompiledSignature:
        flags = _FORCE_FP16 if self._kernels == XNNPACK_FP16 else None
        options = litert.Options(litert.HardwareAccelerator.CPU, litert.CpuOptions(self._threads, xnnpack_flags=flags))
        if self._kernels in (GPU, GPU_FP32):
            options.hardware_accelerators |= litert.HardwareAccelerator.GPU
            options.gpu_options.enforce_f32 = self._kernels == GPU_FP32
        make = litert.CompiledModel.from_buffer if isinstance(source, bytes) else litert.CompiledModel.from_file
        failure = None
        with _captured_stderr() as log:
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
        return CompiledSignature(model, signature, log)

    def gpu_use(self, path: Path, signature: str, log: str) -> GpuUse:
        """Return how much of a file the GPU takes. `log` is what LiteRT said as it compiled the file."""
        graph = read_graph(path, signature)
        if len(graph.native.model.signatureDefs or ()) > 1:
            log = self.compile(only_signature(graph.native), signature).log  # the log names no signature
        operators = graph.operators
        taken = log.count(_PARTITION)
        refused = self._refused(graph, _reasons(log))
        counted = re.search(r"(\d+|No) operations will run on the GPU", log)
        on_gpu = 0 if not taken else int(counted[1].replace("No", "0")) if counted else len(operators)
        places = Counter((operators[i].module, operators[i].op, why) for i, why in refused.items())
        refusals = tuple(Refusal(*place, count) for place, count in places.items())
        partitions = max(_partitions(graph, set(refused)), taken)
        return GpuUse(self.adapter, self.software, len(operators), on_gpu, partitions, taken, refusals)

    def _refused(self, graph: Graph, kinds: Mapping[str, str]) -> dict[int, str]:
        """Return the reason for each refused operator, by its position.

        The log names only kinds, so each operator of such a kind is offered to the GPU by itself.
        """
        answers = {}
        found = {}
        for position, op in enumerate(graph.native.main.operators or ()):
            kind = graph.operators[position].op
            if kind not in kinds:
                continue
            form = _form(graph, op)
            if form not in answers:
                try:
                    log = self.compile(only_operator(graph.native, op, graph.constants)).log
                    answers[form] = _reasons(log).get(kind)
                except CaseError:  # it needs the rest of the file, as a loop does
                    answers[form] = kinds[kind]
            reason = answers[form]
            if reason:
                # A tensor's name is long, and the module already says where it is.
                found[position] = re.sub(r' "[^"]*"| \S*[;/]\S*', "", reason).rstrip(".")
        return found


@functools.cache
def compiler_for(kernels: str, threads: int) -> LiteRtCompiler:
    """A process keeps its adapter."""
    return LiteRtCompiler(kernels, threads)


def _reasons(log: str) -> dict[str, str]:
    """Return the kinds of operator that the GPU refused, each with its reason."""
    blocks = re.findall(r"not supported by GPU delegate:\n(.*?)operations will run", log, flags=re.DOTALL)
    return dict(re.findall(r"^([A-Z][A-Z0-9_]+)[^:\n]*: (.*)", "\n".join(blocks), re.MULTILINE))


def _form(graph: Graph, op: Any) -> str:
    """Equal for operators that differ only in their weights."""
    keys = [index for index in (*op.inputs, *op.outputs) if index >= 0]
    stored = (graph.native.data(graph.native.main.tensors[key]) for key in keys)
    small = [bytes(data) for data in stored if data is not None and len(data) < 64]
    shapes = [(graph.tensors[key].dtype, graph.tensors[key].shape, key in graph.constants) for key in keys]
    return repr((op.opcodeIndex, op.builtinOptions and vars(op.builtinOptions), shapes, small))


def _partitions(graph: Graph, refused: set[int]) -> int:
    """Into how many stretches the refused operators cut the others, at the least."""
    depths = dict[Hashable, int]()
    used = set()
    for position, operator in enumerate(graph.operators):
        # Even depths are the GPU's and odd ones the CPU's.
        depth = max((depths.get(key, 0) for key in operator.inputs), default=0)
        depth += (depth % 2 == 1) != (position in refused)
        depths.update(dict.fromkeys(operator.outputs, depth))
        if position not in refused and not graph.constants.issuperset(operator.outputs):
            used.add(depth)
    return len(used)
