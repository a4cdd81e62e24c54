"""`verify`: a file that somebody has already converted stands in for the converter."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from ..core.case import Case, Existing
from ..core.environment import missing_extra
from . import onnx, tflite
from .backend import Backend, Runner
from .layout import shape_in
from .wiring import Session, Wire, connect, infer

if TYPE_CHECKING:
    from ..worker.flat import Flat, Tensors


class _Existing(Backend):
    def __init__(self, case: Case) -> None:
        super().__init__(case)
        assert case.existing is not None
        self.existing: Existing = case.existing

    def session(self, path: Path) -> Session:
        raise NotImplementedError

    def dynamic_axes(self, model: Flat, example: Tensors) -> dict[int, dict[int, str]]:
        """Those that the file declares."""
        self._inputs = [(name, tuple(t.shape)) for name, t in zip(model.input_names, example, strict=True)]
        try:
            session = self.session(self.existing.path)
            wires = self._input_wires(session)
        except Exception:
            return {}  # the check or load stage meets the same error, and reports it as its own
        axes: dict[int, dict[int, str]] = {}
        for index, (wire, (_, shape)) in enumerate(zip(wires, self._inputs, strict=True)):
            if wire.position is not None:
                for held, axis in enumerate(shape_in(wire.layout, range(len(shape)))):
                    if session.inputs[wire.position].shape[held] == -1:
                        symbol = session.symbols.get((wire.position, held), f"axis{axis}")
                        axes.setdefault(index, {})[axis] = f"{symbol}_of_{shape[axis]}"
        return axes

    def convert(self, model: Flat, example: Tensors, folder: Path) -> Path:
        self._inputs = [(name, tuple(t.shape)) for name, t in zip(model.input_names, example, strict=True)]
        self._outputs = [(name, a.shape) for name, a in zip(model.output_names, model.evaluate(example), strict=True)]
        return self.existing.path

    def _input_wires(self, session: Session) -> list[Wire]:
        told, layout = self.existing, (self.existing.layout or ("",))[0]
        return infer("input", self._inputs, session.inputs, told.input_order, layout, session.order_is_declared)

    def wires(self, session: Session) -> tuple[list[Wire], list[Wire]]:
        told, layout = self.existing, (self.existing.layout or ("",))[-1]
        return (
            self._input_wires(session),
            infer("output", self._outputs, session.outputs, told.output_order, layout, session.order_is_declared),
        )


class ExistingTFLite(_Existing, tflite.TFLiteBackend):
    name = "tflite-file"
    OPTIONS = tflite.RUNTIME_OPTIONS

    def __init__(self, case: Case) -> None:
        from .formats.tflite import precision_of

        super().__init__(case)
        self.signature = self.existing.signature
        self.precision = precision_of(self.existing.path)

    def session(self, path: Path) -> Session:
        from .tflite_runtime import TFLiteFile

        return TFLiteFile(path, self.options["runtime"], self.options["kernels"], self.signature).session()


class ExistingOnnx(_Existing):
    name = "onnx-file"
    OPTIONS = onnx.RUNTIME_OPTIONS
    preload = ("onnx", "onnxruntime")

    @classmethod
    def missing(cls) -> str:
        return missing_extra("onnx", "onnx", "onnxruntime")

    def check(self, path: Path) -> None:
        import onnx

        from .formats.onnx import load_model

        load_model(path)
        onnx.checker.check_model(str(path))

    def session(self, path: Path) -> Session:
        from .onnx_runtime import open_onnx

        return open_onnx(path, self.options["providers"], self.options["optimization"], cast=True)

    def load(self, path: Path) -> Runner:
        session = self.session(path)
        return connect(session, *self.wires(session))
