"""TinyNeuralNetwork's TFLiteConverter: from PyTorch to a ``.tflite`` file."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from tinynn.converter import TFLiteConverter

from ...core.artifact import NCHW, NHWC, Artifact, Port, Precision, held_as
from ...core.errors import CaseError, UsageError, suggest
from ..interface import Model, Options, Workspace

_QUANTIZATION: dict[str, dict[str, Any]] = {
    Precision.FP16: {"float16_quantization": True},
    Precision.INT8_DYNAMIC: {
        "hybrid_quantization_from_float": True,
        "hybrid_per_channel": True,
        "quantize_target_type": "int8",
    },
}


def arguments(model: Model, options: Options, quantized: bool = False) -> dict[str, Any]:
    """Return the converter's keyword arguments."""
    passed = {key: list(value) if isinstance(value, tuple) else value for key, value in options["arguments"].items()}
    known = inspect.signature(TFLiteConverter).parameters
    unknown = passed.keys() - known.keys()
    if unknown:
        raise UsageError(f"tinynn has no option {min(unknown)!r}.{suggest(min(unknown), [*known, *options])}")
    own: dict[str, Any] = {"nchw_transpose": options["layout"] == NHWC}
    if any(port.layout for port in (*model.inputs, *model.outputs)):
        for side, ports in (("input", model.inputs), ("output", model.outputs)):
            own[f"{side}_transpose"] = [port.layout == NHWC for port in held_as(ports, options["layout"])]
        own["nchw_transpose"] = True
    return {**own, **(_QUANTIZATION[options["precision"]] if quantized else {}), **passed}


def convert(model: Model, options: Options, workspace: Workspace, quantized: bool = False) -> Artifact:
    passed = arguments(model, options, quantized)
    path = workspace.folder / "model.tflite"
    traced = workspace.folder / "reloaded.pt"
    module = model.module
    if workspace.is_zoo and not options["arguments"]:
        module = _traced_ahead(model, traced)
    elif workspace.low_memory:
        passed = {"dump_jit_model_path": str(traced), "gc_when_reload": True, **passed}
    tool = TFLiteConverter(module, model.example, str(path), **passed)
    try:
        tool.convert()
    except Exception as error:
        # It only logs which operators it lacks.
        unsupported = () if tool.graph is None else tool.unsupported_operations()
        if unsupported:
            raise CaseError(f"unsupported operators: {', '.join(sorted(unsupported))}") from error
        raise
    finally:
        traced.unlink(missing_ok=True)
    return Artifact(path, _held(model.inputs, tool.input_transpose), _held(model.outputs, tool.output_transpose))


@torch.no_grad()
def _traced_ahead(model: Model, file: Path) -> torch.nn.Module:
    """The converter's own steps, without its second trace and the comparison of the two.

    The file is the same, apart from an order of operators that also varies between the converter's own runs.
    """
    torch.jit.save(torch.jit.trace(model.module, model.example, check_trace=False), file)
    reloaded: torch.nn.Module = torch.jit.load(file)
    return reloaded


def quantize(artifact: Artifact, model: Model, options: Options, workspace: Workspace) -> Artifact:
    """It cannot quantize a file, so it converts the model again."""
    quantized = convert(model, options, workspace, quantized=True)
    return replace(quantized, precision=Precision(options["precision"]), unquantized=artifact)


def _held(ports: Sequence[Port], transposed: Sequence[bool]) -> tuple[Port, ...]:
    pairs = zip(held_as([replace(port, layout="") for port in ports], NCHW), transposed, strict=False)
    return tuple(replace(port, layout=NHWC) if flag else port for port, flag in pairs)
