"""Google's litert-torch: from PyTorch to a ``.tflite`` file."""

import litert_torch
import torch

from ...core.artifact import NHWC, Artifact, held_as
from ..interface import Model, Options, Workspace
from ..wiring import shape_in


def convert(model: Model, options: Options, workspace: Workspace) -> Artifact:
    inputs = held_as(model.inputs, options["layout"], "args")
    outputs = held_as(model.outputs, options["layout"], "output")
    last_in, last_out = ([i for i, port in enumerate(side) if port.layout == NHWC] for side in (inputs, outputs))
    wrapped = litert_torch.to_channel_last_io(model.module, args=last_in, outputs=last_out).eval()
    example = tuple(x.permute(0, 2, 3, 1).contiguous() if i in last_in else x for i, x in enumerate(model.example))
    arguments = {"lightweight_conversion": options["lightweight_conversion"]}
    if model.dynamic_axes:
        dims = {name: torch.export.Dim.DYNAMIC for axes in model.dynamic_axes.values() for name in axes.values()}
        orders = [shape_in(port.layout, range(len(port.shape))) for port in inputs]
        shapes = [
            {order.index(axis): dims[name] for axis, name in model.dynamic_axes.get(index, {}).items()}
            for index, order in enumerate(orders)
        ]
        arguments["dynamic_shapes"] = (tuple(shapes),)
    with torch.no_grad():
        converted = litert_torch.convert(wrapped, example, **arguments)
    path = workspace.folder / "model.tflite"
    converted.export(str(path))
    return Artifact(path, inputs, outputs, in_order=False)
