"""What the two TFLite converters share: options, the runtime, and the check of a quantized file."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..core.case import Case, Precision
from ..core.errors import CaseError, UsageError, some
from .backend import Backend, Runner, TargetOption
from .layout import NCHW, NHWC
from .wiring import Session, Wire, connect

if TYPE_CHECKING:
    from .tflite_runtime import TFLiteFile

RUNTIME_OPTIONS = {
    "runtime": TargetOption("tensorflow", "tf.lite.Interpreter or ai_edge_litert", ("tensorflow", "litert")),
    "kernels": TargetOption("xnnpack", "the kernels that run the file", ("xnnpack", "builtin", "reference")),
}


class TFLiteBackend(Backend):
    OPTIONS = {
        **RUNTIME_OPTIONS,
        "layout": TargetOption(NHWC, "of 4-D inputs and outputs in the file", (NHWC, NCHW)),
        "precision": TargetOption("fp32", "what to quantize the file to", tuple(p.value for p in Precision)),
        "io": TargetOption("float", "the type of an int8 file's inputs and outputs", ("float", "int")),
    }
    preload_runtime = ("tensorflow",)
    signature = ""

    def __init__(self, case: Case) -> None:
        super().__init__(case)
        self.precision = Precision(self.options.get("precision", Precision.FP32))
        self.input_layouts: list[str] = []
        self.output_layouts: list[str] = []

    @classmethod
    def validate(cls, options: Mapping[str, Any]) -> None:
        if options.get("io") == "int" and options["precision"] != Precision.INT8:
            raise UsageError(f"{cls.name}: io=int needs precision=int8, not precision={options['precision']}")

    def wires(self, session: Session) -> tuple[list[Wire], list[Wire]]:
        """Where the model's inputs and outputs are in the file."""
        raise NotImplementedError

    def check(self, path: Path) -> None:
        from .formats.tflite import read_graph
        from .tflite_runtime import require_tflite

        require_tflite(path)
        if self.precision is Precision.FP32:
            return
        graph = read_graph(path)
        if graph.precision is not self.precision or not (graph.quantized_ops or self.case.existing):
            raise CaseError(f"the file should be {self.precision}, but is {graph.precision}: {graph.summary()}")
        if problems := graph.inconsistencies():
            raise CaseError(f"the file's quantization parameters contradict one another: {some(problems, 2)}")
        if self.options.get("io") == "int" and not self.options.get("recipe") and not graph.has_quantized_io:
            raise CaseError("io=int was asked for, but none of the file's inputs and outputs is quantized")

    def open(self, path: Path, kernels: str = "", keep_tensors: bool = False) -> tuple[TFLiteFile, Runner]:
        from .tflite_runtime import TFLiteFile

        file = TFLiteFile(
            path, self.options["runtime"], kernels or self.options["kernels"], self.signature, keep_tensors
        )
        session = file.session()
        return file, connect(session, *self.wires(session))

    def load(self, path: Path) -> Runner:
        return self.open(path)[1]

    def load_plainly(self, path: Path) -> tuple[str, Runner] | None:
        return "on reference kernels", self.open(path, "reference")[1]
