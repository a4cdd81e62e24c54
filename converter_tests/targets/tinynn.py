"""TinyNeuralNetwork's TFLiteConverter. It installs as ``tinynn``, as does an unrelated project on PyPI."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..core.case import Precision
from ..core.environment import package_folder
from ..core.errors import CaseError, UsageError, suggest
from .backend import Script
from .layout import NCHW, NHWC
from .tflite import TFLiteBackend
from .wiring import Session, Wire, in_order

if TYPE_CHECKING:
    from ..worker.flat import Flat, Tensors
    from ..worker.subject import Subject

HOME = "https://github.com/alibaba/TinyNeuralNetwork"
_OURS = ("model", "dummy_input", "tflite_path", "nchw_transpose")
_QUANTIZATION: dict[Precision, dict[str, Any]] = {
    Precision.FP16: {"float16_quantization": True},
    Precision.INT8_DYNAMIC: {
        "hybrid_quantization_from_float": True,
        "hybrid_per_channel": True,
        "quantize_target_type": "int8",
    },
}


class TinyNN(TFLiteBackend):
    name = "tinynn"
    summary = "TinyNeuralNetwork's TFLiteConverter, which gets any other option"
    passes_options_on = True
    editable = ("tinynn",)

    @classmethod
    def missing(cls) -> str:
        folder = package_folder("tinynn")
        if folder is None:
            return f"TinyNeuralNetwork is not installed. It is not on PyPI; see {HOME}"
        if not (folder / "converter").is_dir():
            return (
                f"the tinynn in {folder.parent} has no tinynn.converter: it is the unrelated project of that name on "
                f"PyPI. Run `pip uninstall tinynn`, then install TinyNeuralNetwork from {HOME}"
            )
        return ""

    @classmethod
    def validate(cls, options: Mapping[str, Any]) -> None:
        super().validate(options)
        if options["precision"] == Precision.INT8 or "recipe" in options:
            raise UsageError(
                "tinynn cannot do precision=int8 or a recipe: its converter needs a model that is already quantized. "
                "Use litert:precision=int8, or `verify` a file that you quantized."
            )
        if taken := options.keys() & _OURS:
            raise UsageError(f"tinynn: {min(taken)} is set by the suite; layout=nchw turns the transposes off")

    def _arguments(self) -> dict[str, Any]:
        passed = {k: list(v) if isinstance(v, tuple) else v for k, v in self.options.items() if k not in self.OPTIONS}
        return {"nchw_transpose": self.options["layout"] == NHWC, **passed}

    def _write(self, model: Flat, example: Tensors, path: Path, extra: Mapping[str, Any]) -> Path:
        from tinynn.converter import TFLiteConverter

        arguments = {**extra, **self._arguments()}
        known = inspect.signature(TFLiteConverter).parameters
        if unknown := arguments.keys() - known.keys():
            raise UsageError(f"tinynn has no option {min(unknown)!r}.{suggest(min(unknown), [*known, *self.OPTIONS])}")
        traced = path.with_name("traced.pt")
        if self.case.low_memory:
            arguments = {"dump_jit_model_path": str(traced), "gc_when_reload": True, **arguments}
        converter = TFLiteConverter(model, example, str(path), **arguments)
        try:
            converter.convert()
        except Exception as error:
            # It logs the cause, and raises "Cannot continue due to fatal error".
            if "fatal error" in str(error) and (unsupported := converter.unsupported_operations()):
                raise CaseError(f"unsupported operators: {', '.join(sorted(unsupported))}") from error
            raise
        finally:
            traced.unlink(missing_ok=True)
        self.input_layouts = _layouts(converter.input_transpose, [tensor.ndim for tensor in example])
        self.output_layouts = _layouts(converter.output_transpose, list(model.output_ranks))
        return path

    def convert(self, model: Flat, example: Tensors, folder: Path) -> Path:
        name = "model.tflite" if self.precision is Precision.FP32 else "float.tflite"
        return self._write(model, example, folder / name, {})

    def quantize(self, subject: Subject, float_file: Path) -> Path:
        path = float_file.with_name("model.tflite")
        return self._write(subject.model, subject.example(), path, _QUANTIZATION[self.precision])

    def wires(self, session: Session) -> tuple[list[Wire], list[Wire]]:
        return in_order(self.input_layouts), in_order(self.output_layouts)

    def script(self) -> Script:
        quantized = {**_QUANTIZATION.get(self.precision, {}), **self._arguments()}
        return Script("tinynn", {**self.options, "arguments": self._arguments(), "quantized_arguments": quantized})


def _layouts(transposed: list[bool], ranks: list[int]) -> list[str]:
    return [NHWC if flag else NCHW if rank == 4 else "" for flag, rank in zip(transposed, ranks, strict=False)]
