"""torch.onnx.export: from PyTorch to an ``.onnx`` file."""

import functools
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any
from unittest import mock

import onnx
import torch
from torch.onnx._internal.exporter._registration import ONNXRegistry

from ...core.artifact import NCHW, Artifact, held_as
from ...core.errors import CaseError
from ..fast_path import without_fast_path
from ..interface import Model, Options, Workspace

_LARGE = 1.5e9  # bytes of weights, past which they go beside the file. A protobuf holds at most 2 GB
_read_translations = ONNXRegistry.from_torchlib


@functools.lru_cache(maxsize=1)
def _translations(operator_count: int, *args: Any, **kwargs: Any) -> ONNXRegistry:
    return _read_translations(*args, **kwargs)


def _reusing_translations() -> AbstractContextManager[object]:
    """Each export would parse the source of every translation again. That is needed only for new operators."""
    operator_count = len(torch._C._dispatch_get_all_op_names())
    reuse = staticmethod(functools.partial(_translations, operator_count))
    return mock.patch.object(ONNXRegistry, "from_torchlib", reuse)


def convert(model: Model, options: Options, workspace: Workspace) -> Artifact:
    path = workspace.folder / "model.onnx"
    dynamo = options["exporter"] == "dynamo"
    axes = model.dynamic_axes
    arguments: dict[str, Any] = {}
    if axes and dynamo:
        arguments["dynamic_shapes"] = (tuple(axes.get(index, {}) for index in range(len(model.inputs))),)
    elif axes:
        arguments["dynamic_axes"] = {model.inputs[index].name: names for index, names in axes.items()}
    size = sum(tensor.nbytes for tensor in (*model.module.parameters(), *model.module.buffers()))
    with torch.no_grad(), without_fast_path(), _reusing_translations():
        torch.onnx.export(
            model.module,
            model.example,
            str(path),
            input_names=[port.name for port in model.inputs],
            output_names=[port.name for port in model.outputs],
            opset_version=options["opset"],
            dynamo=dynamo,
            external_data=not dynamo or size > _LARGE or workspace.is_scratch,
            **arguments,
        )
    inputs = tuple(replace(port, name_in_file=port.name) for port in held_as(model.inputs, NCHW))
    return Artifact(path, inputs, held_as(model.outputs, NCHW))


def check(artifact: Artifact, options: Options) -> None:
    wanted = options["opset"]
    if wanted:
        imports = onnx.load(str(artifact.path), load_external_data=False).opset_import
        found = [entry.version for entry in imports if entry.domain in ("", "ai.onnx")]
        if found != [wanted]:
            raise CaseError(f"opset {wanted} was asked for, but the file has opset {found[0] if found else 'none'}")
