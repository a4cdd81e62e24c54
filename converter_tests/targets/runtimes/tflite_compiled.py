"""Runs a ``.tflite`` file in a phone's arithmetic, and says how much of it a GPU takes."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ...core.arithmetic import GpuUse, Refusal
from ...core.errors import CaseError
from ..formats.tflite import Graph, read_graph
from ..formats.tflite_editing import alone, only_signature
from ..interface import OpenFile, Options
from .litert_compiler import Compiler, compiler_for
from .tflite import TFLiteFile

_PARTITION = "Initializing WebGPU-based API from graph"  # LiteRT says so once for each partition that it takes


class CompiledFile(TFLiteFile):
    """The interpreter only lists the tensors."""

    def __init__(self, path: Path, options: Options, threads: int) -> None:
        super().__init__(path, {**options, "runtime": "litert", "kernels": "builtin"}, threads)
        self.interpreter = None
        self._compiler = compiler_for(options["kernels"], threads)
        self._compiled = self._compiler.compile(path, self._signature)

    def opened(self) -> OpenFile:
        if not self._compiler.adapter:
            return super().opened()
        graph = read_graph(self._path, self._signature)
        log = self._compiled.log
        if len(graph.model.signatureDefs or ()) > 1:
            log = self._compiler.compile(only_signature(graph), self._signature).log  # the log names no signature
        return replace(super().opened(), gpu=_gpu_use(self._compiler, graph, log))

    def close(self) -> None:
        del self._compiled

    def _reset(self) -> None:
        if self._used and self._has_state:
            self._compiled = self._compiler.compile(self._path, self._signature)
            self._used = False

    def _invoke(self, feed: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        names = [tensor.name for tensor in self._outputs]
        return dict(zip(names, self._compiled.run(feed, names), strict=True))


def _reasons(log: str) -> list[tuple[str, str]]:
    """The kinds of operator that the GPU refused, each with its reason."""
    blocks = re.findall(r"not supported by GPU delegate:\n(.*?)operations will run", log, flags=re.DOTALL)
    return [found for block in blocks for found in re.findall(r"^([A-Z][A-Z0-9_]+)[^:\n]*: (.*)", block, re.MULTILINE)]


def _gpu_use(compiler: Compiler, graph: Graph, log: str) -> GpuUse:
    ops = graph.main.operators or []
    taken = log.count(_PARTITION)
    refused = _refused(compiler, graph, _reasons(log))
    counted = re.search(r"(\d+|No) operations will run on the GPU", log)
    on_gpu = 0 if not taken else int(counted[1].replace("No", "0")) if counted else len(ops)
    places = Counter((graph.describe(ops[i]).module, graph.op_name(ops[i]), why) for i, why in refused.items())
    refusals = tuple(Refusal(*place, count) for place, count in places.items())
    partitions = max(_partitions(graph, set(refused)), taken)
    return GpuUse(compiler.adapter, compiler.software, len(ops), on_gpu, partitions, taken, refusals)


def _refused(compiler: Compiler, graph: Graph, reasons: list[tuple[str, str]]) -> dict[int, str]:
    """The reason for each refused operator, by its position.

    The log names only kinds, so each operator of such a kind is offered to the GPU by itself.
    """
    kinds = dict(reasons)
    constants = graph.constants()
    answers = {}
    found = {}
    for position, op in enumerate(graph.main.operators or ()):
        kind = graph.op_name(op)
        if kind not in kinds:
            continue
        form = _form(graph, op, constants)
        if form not in answers:
            try:
                answers[form] = dict(_reasons(compiler.compile(alone(graph, op)).log)).get(kind)
            except CaseError:  # it needs the rest of the file, as a loop does
                answers[form] = kinds[kind]
        reason = answers[form]
        if reason:
            # A tensor's name is long, and the module already says where it is.
            found[position] = re.sub(r' "[^"]*"| \S*[;/]\S*', "", reason).rstrip(".")
    return found


def _form(graph: Graph, op: Any, constants: set[int]) -> str:
    """Equal for operators that differ only in their weights."""
    tensors = [(graph.main.tensors[index], index in constants) for index in (*op.inputs, *op.outputs) if index >= 0]
    small = [bytes(graph.data(one)) for one, _ in tensors if graph.data(one) is not None and len(graph.data(one)) < 64]
    shapes = [(one.type, np.asarray(one.shape).tolist(), constant) for one, constant in tensors]
    return repr((op.opcodeIndex, op.builtinOptions and vars(op.builtinOptions), shapes, small))


def _partitions(graph: Graph, refused: set[int]) -> int:
    """Into how many stretches the refused operators cut the others, at the least."""
    constants = graph.constants()
    depths = dict[int, int]()
    used = set()
    for position, op in enumerate(graph.main.operators or ()):
        # Even depths are the GPU's and odd ones the CPU's.
        depth = max((depths.get(index, 0) for index in op.inputs), default=0)
        depth += (depth % 2 == 1) != (position in refused)
        depths.update(dict.fromkeys(op.outputs, depth))
        if position not in refused and not constants.issuperset(op.outputs):
            used.add(depth)
    return len(used)
