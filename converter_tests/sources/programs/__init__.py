"""A ``.pt2`` or TorchScript file. It is read as data: a graph of PyTorch's operators, and tensors."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...core.case import ModelRef
from ...core.errors import UsageError, describe
from ...core.finding import Finding, FindingKind, Severity
from .. import TORCHSCRIPT
from ..built import Built, Hints
from .rules import Refused
from .torchscript import read_torchscript

EXPORTED_IN_TRAINING = FindingKind(
    "exported-in-training",
    Severity.NOTE,
    "it was exported in training mode, so batch norm uses each batch's statistics; export after eval()",
)


def load(model: ModelRef, seed: int, trained: bool) -> Built:
    if model.arguments:
        raise UsageError(f"{model.name} is a saved program, so it takes no constructor arguments")
    from .exported import read_exported  # it imports PyTorch's compiler, which takes as long as PyTorch

    path = Path(model.location)
    try:
        return as_built(read_torchscript(path) if model.source == TORCHSCRIPT else read_exported(path))
    except Refused as refusal:
        raise UsageError(
            f"{model.name} is refused, since it {refusal}. If you trust the file, load it in a function of your own, "
            "and give that as MODEL: file.py:function"
        ) from None
    except Exception as error:
        raise UsageError(f"torch {torch.__version__} cannot load {model.name}: {describe(error)}") from error


def as_built(program: Any) -> Built:
    """An exported program brings the inputs that it was exported with."""
    if not isinstance(program, torch.export.ExportedProgram):
        return Built(program)
    # Guards are Python text, with the program's own strings pasted in. Without them, a hook checks the inputs' sizes.
    module = program.module(check_guards=False)
    return Built(module, Hints(usual_calls=[program.example_inputs] if program.example_inputs else []))


def training_findings(model: nn.Module) -> tuple[Finding, ...]:
    """Return one, if the model holds a program that was exported in training mode, which `eval()` cannot change."""
    graphs = (module.graph for module in model.modules() if isinstance(module, torch.fx.GraphModule))
    for node in (node for graph in graphs for node in graph.nodes):
        names = [argument.name for argument in getattr(getattr(node.target, "_schema", None), "arguments", ())]
        given = dict(zip(names, node.args, strict=False)) | node.kwargs
        if given.get("training") and given.get("running_mean") is not None:
            return (EXPORTED_IN_TRAINING(),)
    return ()


def allow_eval(model: nn.Module) -> None:
    """An exported module raises in `eval()`, which converters call. Its mode is fixed, so the call does no harm."""
    for module in model.modules():
        if isinstance(module, torch.fx.GraphModule):
            vars(module).pop("train", None)
            vars(module).pop("eval", None)
