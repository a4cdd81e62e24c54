"""torch.export, and where in the model each node of its graph comes from."""

import itertools
import re
import traceback
from collections.abc import Iterable, Sequence

import torch
from torch import fx, nn
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from ..core.recording import is_model_code, source_line
from ..targets.fast_path import without_fast_path
from .flat import Tensors
from .subject import Axes


def export(flat: nn.Module, example: Tensors, dynamic_axes: Axes | None = None) -> torch.export.ExportedProgram:
    """Nothing is decomposed, so the graph's operators are those that a converter would meet."""
    varying = [
        dict.fromkeys((dynamic_axes or {}).get(place, ()), torch.export.Dim.DYNAMIC) for place in range(len(example))
    ]
    with torch.no_grad(), without_fast_path():
        copies = tuple(map(_traceable, example, varying))
        return torch.export.export(flat, copies, dynamic_shapes=(tuple(varying),) if dynamic_axes else None)


def _traceable(tensor: torch.Tensor, varying: Iterable[int]) -> torch.Tensor:
    """Return a copy. Export would freeze an axis of size 1, such as the usual batch, so a dynamic one is doubled."""
    for axis in varying:
        tensor = torch.cat([tensor, tensor], axis) if tensor.shape[axis] == 1 else tensor
    return tensor.clone()


def stopping_line(error: Exception) -> str:
    """Return the model's line at which export raised, if it was in one."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_model_code(frame.filename)]
    return source_line(frames[-1].filename, frames[-1].lineno or 0) if frames else ""


def is_python_decision(error: Exception) -> bool:
    """Whether export stopped at a branch on a tensor's values."""
    return isinstance(error, GuardOnDataDependentSymNode)


def module_of(nodes: Sequence[fx.Node]) -> str:
    """Return the innermost submodule that holds all of the nodes."""
    stacks = ([*node.meta.get("nn_module_stack", {}).values()] or [("",)] for node in nodes)
    paths = [stack[-1][0].split("@")[0].split(".") for stack in stacks]
    common = [steps[0] for steps in itertools.takewhile(lambda s: len(set(s)) == 1, zip(*paths, strict=False))]
    return ".".join(common[1:])  # past the wrapper's own attribute


def source_of(nodes: Sequence[fx.Node]) -> str:
    """Return the model's line that calls the last of the nodes."""
    for node in reversed(nodes):
        frames = re.findall(r'File "(.+)", line (\d+)', node.meta.get("stack_trace") or "")
        for filename, line in reversed(frames):
            if is_model_code(filename, getattr(node.target, "namespace", "")):
                return source_line(filename, int(line))
    return ""
