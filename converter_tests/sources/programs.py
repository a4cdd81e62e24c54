"""A ``.pt2`` or TorchScript file. Loading one can run code, as importing a Python file does."""

from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import nn

from ..core.case import ModelRef
from ..core.errors import UsageError, describe
from . import TORCHSCRIPT
from .built import Built, Hints


def load(model: ModelRef, seed: int, trained: bool) -> Built:
    if model.arguments:
        raise UsageError(f"{model.name} is a saved program, so it takes no constructor arguments")
    try:
        with Path(model.location).open("rb") as file:
            return read_program(file, model.source == TORCHSCRIPT)
    except Exception as error:
        raise UsageError(f"torch {torch.__version__} cannot load {model.name}: {describe(error)}") from error


def read_program(file: BinaryIO, scripted: bool) -> Built:
    return as_built(torch.jit.load(file, map_location="cpu") if scripted else torch.export.load(file))


def as_built(program: Any) -> Built:
    """An exported program brings the inputs that it was exported with."""
    if not isinstance(program, torch.export.ExportedProgram):
        return Built(program)
    return Built(program.module(), Hints(usual_calls=[program.example_inputs] if program.example_inputs else []))


def training_note(model: nn.Module) -> tuple[str, ...]:
    """A note, if the model holds a program that was exported in training mode, which `eval()` cannot change."""
    graphs = (module.graph for module in model.modules() if isinstance(module, torch.fx.GraphModule))
    for node in (node for graph in graphs for node in graph.nodes):
        names = [argument.name for argument in getattr(getattr(node.target, "_schema", None), "arguments", ())]
        given = dict(zip(names, node.args, strict=False)) | node.kwargs
        if given.get("training") and given.get("running_mean") is not None:
            return (
                "it was exported in training mode, so batch norm uses each batch's statistics; export after eval()",
            )
    return ()


def allow_eval(model: nn.Module) -> None:
    """An exported module raises in `eval()`, which converters call. Its mode is fixed, so the call does no harm."""
    for module in model.modules():
        if isinstance(module, torch.fx.GraphModule):
            vars(module).pop("train", None)
            vars(module).pop("eval", None)
