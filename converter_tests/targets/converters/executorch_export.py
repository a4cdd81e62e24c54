"""ExecuTorch's own export and lowering: from PyTorch to a ``.pte`` file."""

from collections.abc import Mapping

import numpy as np
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower

from ...core.artifact import NCHW, Artifact, held_as
from ..interface import Model, OpenFile, Options, Workspace


def _exported(model: Model) -> torch.export.ExportedProgram:
    # The file would keep the example's memory format, and then misread an app's contiguous inputs.
    example = tuple(tensor.contiguous() for tensor in model.example)
    with torch.no_grad():
        return torch.export.export(model.module, example)


def convert(model: Model, options: Options, workspace: Workspace) -> Artifact:
    exported = _exported(model)
    partitioners = [XnnpackPartitioner()] if options["kernels"] == "xnnpack" else None
    path = workspace.folder / "model.pte"
    with path.open("wb") as file:
        to_edge_transform_and_lower(exported, partitioner=partitioners).to_executorch().write_to_file(file)
    return Artifact(path, held_as(model.inputs, NCHW), held_as(model.outputs, NCHW))


def simulate(model: Model) -> OpenFile:
    module = to_edge_transform_and_lower(_exported(model)).exported_program().module()

    def run(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        with torch.no_grad():
            outputs = module(*map(torch.tensor, arrays.values()))
        return {port.name: output.numpy() for port, output in zip(model.outputs, outputs, strict=True)}

    return OpenFile((), (), run)
