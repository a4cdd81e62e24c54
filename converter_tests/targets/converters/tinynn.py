"""TinyNeuralNetwork's TFLiteConverter: from PyTorch to a ``.tflite`` file."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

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


def convert(model: Model, options: Options, workspace: Workspace) -> Artifact:
    passed = {key: list(value) if isinstance(value, tuple) else value for key, value in options["arguments"].items()}
    known = inspect.signature(TFLiteConverter).parameters
    unknown = passed.keys() - known.keys()
    if unknown:
        raise UsageError(f"tinynn has no option {min(unknown)!r}.{suggest(min(unknown), [*known, *options])}")
    path = workspace.folder / "model.tflite"
    traced = workspace.folder / "reloaded.pt"
    if workspace.low_memory:
        passed = {"dump_jit_model_path": str(traced), "gc_when_reload": True, **passed}
    transposes = options["layout"] == NHWC
    if any(port.layout for port in (*model.inputs, *model.outputs)):
        for side, ports in (("input", model.inputs), ("output", model.outputs)):
            passed.setdefault(f"{side}_transpose", [port.layout == NHWC for port in held_as(ports, options["layout"])])
        transposes = True
    tool = TFLiteConverter(model.module, model.example, str(path), nchw_transpose=transposes, **passed)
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


def quantize(artifact: Artifact, model: Model, options: Options, workspace: Workspace) -> Artifact:
    """It cannot quantize a file, so it converts the model again."""
    arguments = {**_QUANTIZATION[options["precision"]], **options["arguments"]}
    quantized = convert(model, {**options, "arguments": arguments}, workspace)
    return replace(quantized, precision=Precision(options["precision"]), unquantized=artifact)


def _held(ports: Sequence[Port], transposed: Sequence[bool]) -> tuple[Port, ...]:
    pairs = zip(held_as([replace(port, layout="") for port in ports], NCHW), transposed, strict=False)
    return tuple(replace(port, layout=NHWC) if flag else port for port, flag in pairs)
