"""ExecuTorch's own export and lowering: from PyTorch to a ``.pte`` file."""

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower

from ...core.artifact import NCHW, Artifact, held_as
from ..interface import Model, Options, Workspace


def convert(model: Model, options: Options, workspace: Workspace) -> Artifact:
    # The file would keep the example's memory format, and then misread an app's contiguous inputs.
    example = tuple(tensor.contiguous() for tensor in model.example)
    with torch.no_grad():
        exported = torch.export.export(model.module, example)
    partitioners = [XnnpackPartitioner()] if options["kernels"] == "xnnpack" else None
    path = workspace.folder / "model.pte"
    with path.open("wb") as file:
        to_edge_transform_and_lower(exported, partitioner=partitioners).to_executorch().write_to_file(file)
    return Artifact(path, held_as(model.inputs, NCHW), held_as(model.outputs, NCHW))
