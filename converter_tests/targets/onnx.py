"""torch.onnx.export and ONNX Runtime. TVM and TensorRT start from the same export."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from ..core.case import Case
from ..core.environment import missing_extra
from ..core.errors import CaseError, UsageError, suggest
from ..worker.sharing import write_once
from .backend import Backend, Runner, Script, TargetOption
from .layout import NCHW, layouts_for
from .wiring import Session, by_name, connect, in_order

if TYPE_CHECKING:
    from ..worker.flat import Flat, Tensors

EXPORT_OPTIONS = {
    "exporter": TargetOption("dynamo", "which of torch.onnx.export's two exporters", ("dynamo", "torchscript")),
    "opset": TargetOption(None, "the opset version; by default the exporter's own", kind=int),
}
EXPORT_PACKAGES = ("onnx", "onnxruntime", "onnxscript")


class OnnxBackend(Backend):
    """A target that starts from an ONNX file: exported here, or found in a folder of test data."""

    preload: ClassVar[tuple[str, ...]] = ("onnx", "onnxruntime", "onnxscript", "onnxscript.function_libs.torch_lib.ops")
    editable: ClassVar[tuple[str, ...]] = ("onnxscript",)

    def __init__(self, case: Case) -> None:
        super().__init__(case)
        self._input_names: tuple[str, ...] = ()
        self._layouts: tuple[list[str], list[str]] = ([], [])

    @classmethod
    def export_options(cls, options: Mapping[str, Any]) -> tuple[Any, ...]:
        return tuple(options.get(key) for key in (*EXPORT_OPTIONS, "dynamic"))

    def convert(self, model: Flat, example: Tensors, folder: Path) -> Path:
        path = folder / "model.onnx"
        self._input_names = model.input_names
        self._layouts = layouts_for([t.ndim for t in example], NCHW), layouts_for(model.output_ranks, NCHW)
        write_once(folder, self.case.shared_export, lambda: self._export(model, example, path))
        self.compile(path)
        return path

    def _export(self, model: Flat, example: Tensors, path: Path) -> None:
        import torch

        from ..worker.flat import without_fast_path

        dynamo = self.options["exporter"] == "dynamo"
        arguments: dict[str, Any] = {}
        if (axes := self.dynamic_axes(model, example)) and dynamo:
            arguments["dynamic_shapes"] = (tuple(axes.get(index, {}) for index in range(len(example))),)
        elif axes:
            arguments["dynamic_axes"] = {model.input_names[index]: names for index, names in axes.items()}
        with torch.no_grad(), without_fast_path():
            torch.onnx.export(
                model,
                example,
                str(path),
                input_names=model.input_names,
                output_names=model.output_names,
                opset_version=self.options["opset"],
                dynamo=dynamo,
                external_data=not dynamo or sum(t.nbytes for t in (*model.parameters(), *model.buffers())) > 1.5e9,
                **arguments,
            )

    def compile(self, path: Path) -> None:
        """What the convert stage does after the export."""

    def check(self, path: Path) -> None:
        import onnx

        onnx.checker.check_model(str(path))  # by path, which also works past 2 GB
        if wanted := self.options.get("opset"):
            imports = onnx.load(str(path), load_external_data=False).opset_import
            found = [entry.version for entry in imports if entry.domain in ("", "ai.onnx")]
            if found != [wanted]:
                raise CaseError(f"opset {wanted} was asked for, but the file has opset {found[0] if found else 'none'}")

    def open(self, path: Path) -> Session:
        raise NotImplementedError

    def _connect(self, session: Session) -> Runner:
        return connect(
            session, by_name(self._input_names, session.inputs, self._layouts[0]), in_order(self._layouts[1])
        )

    def load(self, path: Path) -> Runner:
        return self._connect(self.open(path))

    def load_plainly(self, path: Path) -> tuple[str, Runner] | None:
        from .onnx_runtime import open_onnx

        return "in ONNX Runtime without optimisations", self._connect(open_onnx(path, level="off"))

    def script(self) -> Script:
        return Script(self.name, self.options)


RUNTIME_OPTIONS = {
    "providers": TargetOption(("cpu",), "execution providers; only those listed may run operators", kind=tuple),
    "optimization": TargetOption("all", "ONNX Runtime's graph optimisation", ("all", "extended", "basic", "off")),
}


class Onnx(OnnxBackend):
    name = "onnx"
    summary = "torch.onnx.export, run in ONNX Runtime"
    OPTIONS = {
        **EXPORT_OPTIONS,
        **RUNTIME_OPTIONS,
        "dynamic": TargetOption((), "axes of varying size: [0] in every input, or [ids:1,mask:1]", kind=tuple),
    }

    @classmethod
    def missing(cls) -> str:
        return missing_extra("onnx", *EXPORT_PACKAGES)

    @classmethod
    def validate(cls, options: Mapping[str, Any]) -> None:
        if not options["providers"]:
            raise UsageError("onnx: providers cannot be empty")
        for item in options["dynamic"]:
            if not str(item).rpartition(":")[2].isdecimal():
                raise UsageError(f"onnx: dynamic takes AXIS or INPUT:AXIS, counted from 0, not {item}")

    def dynamic_axes(self, model: Flat, example: Tensors) -> dict[int, dict[int, str]]:
        axes: dict[int, dict[int, str]] = {}
        for item in self.options["dynamic"]:
            name, _, number = str(item).rpartition(":")
            axis = int(number)
            chosen = [i for i, own in enumerate(model.input_names) if name in ("", own) and axis < example[i].ndim]
            if not chosen:
                raise UsageError(f"onnx: dynamic={item} fits no input.{suggest(name, model.input_names)}")
            for index in chosen:
                # Axes of one number and size are taken to vary together, as a text's ids and mask do.
                axes.setdefault(index, {})[axis] = f"axis{axis}_of_{example[index].shape[axis]}"
        return axes

    def open(self, path: Path) -> Session:
        from .onnx_runtime import open_onnx

        return open_onnx(path, self.options["providers"], self.options["optimization"])
