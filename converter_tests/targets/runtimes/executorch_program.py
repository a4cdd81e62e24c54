"""Runs a ``.pte`` file in ExecuTorch's runtime."""

import contextlib
import itertools
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from executorch.exir import schema
from executorch.exir._serialize._program import deserialize_pte_binary
from executorch.exir.tensor import get_scalar_type
from executorch.extension.pybindings import portable_lib
from executorch.kernels import quantized  # noqa: F401  # It registers kernels with portable_lib, so it comes after.
from executorch.runtime import Runtime

from ...core.artifact import Artifact, TensorInfo
from ...core.errors import CaseError, Reworded, UsageError, some
from ...core.trees import read_tree
from ..interface import OpenFile, Options
from .executorch_weights import external_weights


@contextlib.contextmanager
def open_file(artifact: Artifact, options: Options, threads: int) -> Iterator[OpenFile]:
    portable_lib._unsafe_reset_threadpool(threads)
    file = _read(artifact.path)
    plan = _plan(file, options.get("signature", ""))
    with tempfile.TemporaryDirectory() as scratch:
        yield _open_method(artifact.path, plan, external_weights(artifact.path, file, plan, Path(scratch)))


def _open_method(path: Path, plan: Any, weights: Path | None) -> OpenFile:
    taken, returned = ([plan.values[index].val for index in side] for side in (plan.inputs, plan.outputs))
    if not all(isinstance(value, schema.Tensor) for value in taken):
        raise UsageError(f"{path.name} has an input that is not a tensor; export it with tensors only")
    input_names = _names(plan.container_meta_type.encoded_inp_str, "input", skip=1)
    output_names = _names(plan.container_meta_type.encoded_out_str, "output", skip=0)
    # An input that the model writes to comes back too, before the model's own outputs.
    first = len(returned) - len(output_names)
    places = [place for place in range(first, len(returned)) if isinstance(returned[place], schema.Tensor)]
    inputs = tuple(map(_info, input_names, taken))
    outputs = tuple(_info(output_names[place - first], returned[place]) for place in places)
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
    # The file gives only the upper bound of a dynamic shape, and not which of its axes may vary.
    bounded = [info.name for info, held in zip(inputs, taken, strict=True) if held.shape_dynamism]
    return OpenFile(inputs, outputs, run, reset=load, bounded=tuple(bounded))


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


def _read(path: Path) -> Any:
    try:
        Runtime.get().load_program(path)  # it verifies the file, which the reader below does not
    except RuntimeError as error:
        raise CaseError(f"{path.name} is truncated or damaged, or not an ExecuTorch file: {error}") from error
    return deserialize_pte_binary(path.read_bytes())


def _plan(file: Any, chosen: str) -> Any:
    """Return the file's description of the chosen method."""
    plans = {plan.name: plan for plan in file.program.execution_plan}
    name = chosen or (next(iter(plans)) if len(plans) == 1 else "forward")
    if name not in plans:
        raise UsageError(f"choose one of the file's methods with --signature: {some(plans)}")
    return plans[name]


def _names(encoded: str, word: str, skip: int) -> list[str]:
    """The file names no tensor, but it has the keys of keyword arguments and of dicts. The rest are numbered."""
    numbers = itertools.count()
    keys = [path[skip:] for path in read_tree(encoded).paths()]
    return [".".join(map(str, key)) if key and None not in key else f"{word}_{next(numbers)}" for key in keys]


def _to_numpy(tensor: torch.Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).contiguous().numpy()


def _info(name: str, tensor: Any) -> TensorInfo:
    return TensorInfo(name, tuple(tensor.sizes), str(get_scalar_type(tensor.scalar_type)).removeprefix("torch."))


def _laid_out(array: np.ndarray, held: Any) -> torch.Tensor:
    """A copy in the order in which the file reads its memory. The runtime does not check that."""
    order = list(held.dim_order)
    tensor = torch.from_numpy(array.transpose(order).copy()).to(get_scalar_type(held.scalar_type))
    return tensor.permute(np.argsort(order).tolist())
