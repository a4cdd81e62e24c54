"""A user's own converter: the public base class, and the adapter that calls an instance of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ...core.artifact import NCHW, Artifact, held_as
from ...core.errors import CaseError
from ..interface import Model, Options, Workspace

if TYPE_CHECKING:
    import numpy as np
    import torch


class Target:
    """Subclass this to test a converter of your own, and name it as ``path/file.py:Class``.

    Only `convert` is required if it writes a ``.tflite`` or ``.onnx`` file. Options, as in
    ``file.py:Class:level=2``, are keyword arguments of the constructor.
    """

    #: The layout of 4-D inputs and outputs in the converted file: "nchw" or "nhwc".
    layout = NCHW

    def convert(self, model: torch.nn.Module, inputs: tuple[torch.Tensor, ...], folder: Path) -> Path:
        """Write the converted model into `folder`, and return its path. `model(*inputs)` is a tuple of tensors."""
        raise NotImplementedError(f"{type(self).__name__} must define convert(model, inputs, folder)")

    def load(self, path: Path) -> Callable[..., Sequence[np.ndarray]] | None:
        """Return a function that takes one array an input and returns the outputs, in the model's order.

        None, the default, leaves the file to the TFLite interpreter or ONNX Runtime.
        """
        return None


def convert(model: Model, options: Options, workspace: Workspace) -> Artifact:
    """``options["target"]`` is the instance. The runtime gets the same one, with whatever this call leaves on it."""
    target: Target = options["target"]
    inputs = held_as(model.inputs, target.layout, "args")
    outputs = held_as(model.outputs, target.layout, "output")
    path = target.convert(model.module, model.example, workspace.folder)
    if not isinstance(path, str | Path) or not Path(path).exists():
        raise CaseError(f"{type(target).__name__}.convert must return the path of the file it wrote, not {path!r}")
    return Artifact(Path(path).absolute(), inputs, outputs)
