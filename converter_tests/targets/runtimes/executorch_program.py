"""Runs a ``.pte`` file in ExecuTorch's runtime."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from executorch.exir import schema
from executorch.exir.tensor import get_scalar_type
from executorch.extension.pybindings import portable_lib
from executorch.kernels import quantized  # noqa: F401  # It registers kernels with portable_lib, so it comes after.
from executorch.runtime import Runtime

from ...core.artifact import Artifact
from ...core.errors import Reworded, UsageError
from ...core.trace import with_scales
from ..formats.executorch import PteMethod, read_method
from ..interface import OpenFile, Options
from .executorch_weights import external_weights


@contextlib.contextmanager
def open_file(artifact: Artifact, options: Options, threads: int) -> Iterator[OpenFile]:
    portable_lib._unsafe_reset_threadpool(threads)
    pte = read_method(artifact.path, options.get("signature", ""))
    with tempfile.TemporaryDirectory() as scratch:
        yield _open_method(artifact.path, pte, external_weights(artifact.path, pte.file, pte.plan, Path(scratch)))


def _open_method(path: Path, pte: PteMethod, weights: Path | None) -> OpenFile:
    plan = pte.plan
    taken = [pte.values[index] for index in plan.inputs]
    if not all(isinstance(value, schema.Tensor) for value in taken):
        raise UsageError(f"{path.name} has an input that is not a tensor; export it with tensors only")
    inputs = pte.tensors("inputs")
    outputs = pte.tensors("outputs")
    if any("int" in tensor.dtype for tensor in (*inputs, *outputs)):
        from ..formats.executorch_graph import graph_of  # reading the delegates takes a program for each

        graph = graph_of(pte)
        inputs = with_scales(inputs, graph.ranges("inputs"))
        outputs = with_scales(outputs, graph.ranges("outputs"))
    places = [plan.outputs.index(index) for index in pte.ports("outputs").values()]
    method: Any = None

    def load() -> None:
        nonlocal method
        with _with_reason():
            method = Runtime.get().load_program(path, data_path=weights).load_method(plan.name)

    def run(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        tensors = [_laid_out(arrays[info.name], held) for info, held in zip(inputs, taken, strict=True)]
        with _with_reason():
            results = method.execute(tensors)
        return {info.name: _to_numpy(results[place]) for info, place in zip(outputs, places, strict=True)}

    load()
    return OpenFile(inputs, outputs, run, reset=load, axis_names={one: f"axis{one[1]}" for one in pte.varying_axes()})


@contextlib.contextmanager
def _with_reason() -> Iterator[None]:
    """The runtime raises a bare number, and prints the reason. Where that goes to a log, it joins the message."""
    start = os.fstat(2).st_size
    log = Path("/dev/fd/2")
    try:
        yield
    except RuntimeError as error:
        printed = log.read_bytes()[start:].decode(errors="replace") if log.is_file() else ""
        reasons = re.findall(r"(?:Check failed|Missing operator|KernelCall failed).*[^:\s]", printed)
        raise Reworded("\n".join([str(error), *reasons[:1], *reasons[1:][-1:]])) from error


def _to_numpy(tensor: torch.Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).contiguous().numpy()


def _laid_out(array: np.ndarray, held: Any) -> torch.Tensor:
    """A copy in the order in which the file reads its memory. The runtime does not check that."""
    order = list(held.dim_order)
    tensor = torch.from_numpy(array.transpose(order).copy()).to(get_scalar_type(held.scalar_type))
    return tensor.permute(np.argsort(order).tolist())
