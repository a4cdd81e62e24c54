"""ONNX through TVM's Relax importer, compiled for the CPU."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..core.environment import missing_extra
from ..core.errors import CaseError
from .backend import TargetOption, switch
from .layout import NCHW, NHWC
from .onnx import EXPORT_OPTIONS, EXPORT_PACKAGES, OnnxBackend
from .wiring import Session


class Tvm(OnnxBackend):
    name = "tvm"
    summary = "ONNX, then TVM's Relax importer, run in its virtual machine"
    OPTIONS = {
        **EXPORT_OPTIONS,
        "layout": TargetOption(NCHW, "of convolutions inside the compiled model", (NCHW, NHWC)),
        "freeze_params": switch(True, "weights become constants rather than arguments"),
    }
    preload = (*OnnxBackend.preload, "tvm", "tvm.relax.frontend.onnx")
    editable = (*OnnxBackend.editable, "tvm")

    @classmethod
    def missing(cls) -> str:
        return missing_extra("tvm", *EXPORT_PACKAGES, "tvm")

    def compile(self, path: Path) -> None:
        import onnx
        import tvm
        from tvm import relax
        from tvm.relax.frontend.onnx import from_onnx

        from .formats.onnx import interface

        model = onnx.load(str(path))
        self._inputs, self._outputs = interface(model.graph)
        self._initializers = len(model.graph.initializer)
        module = from_onnx(model, keep_params_in_input=not self.options["freeze_params"])
        module, parameters = relax.frontend.detach_params(relax.transform.DecomposeOpsForInference()(module))
        self._parameters = parameters.get("main", [])
        self._imported = _calls(module)
        self._module = self._apply_layout(module)
        self._executable = tvm.compile(self._module, target="llvm")

    def _apply_layout(self, module: Any) -> Any:
        from tvm import relax

        if self.options["layout"] == NCHW:
            return module
        return relax.transform.ConvertLayout({"relax.nn.conv2d": ["NHWC", "OHWI"]})(module)

    def check(self, path: Path) -> None:
        super().check(path)
        calls = _calls(self._module)
        added = len(calls.get("relax.permute_dims", [])) - len(self._imported.get("relax.permute_dims", []))
        layout = self.options["layout"]
        convolutions = [str(call.attrs.data_layout).lower() for call in calls.get("relax.nn.conv2d", [])]
        if stray := len(convolutions) - convolutions.count(layout):
            raise CaseError(f"layout={layout} did not take effect on {stray} of {len(convolutions)} convolutions")
        if (added > 0) != (layout == NHWC and bool(convolutions)):
            raise CaseError(f"layout={layout} added {added} layout transforms for {len(convolutions)} convolutions")
        names = [parameter.name for parameter in self._module["main"].params][len(self._inputs) :]
        if self.options["freeze_params"] and names:
            raise CaseError(f"freeze_params=true left {len(names)} parameters, such as {names[0]}")
        if not self.options["freeze_params"] and self._initializers and not (names and all(names)):
            raise CaseError(f"freeze_params=false left none of {self._initializers} weights as a named parameter")

    def open(self, path: Path) -> Session:
        import tvm
        from tvm import relax

        main = relax.VirtualMachine(self._executable, tvm.cpu())["main"]

        def run(values: Mapping[int, Any]) -> list[Any]:
            result = main(*(tvm.runtime.tensor(values[i]) for i in range(len(self._inputs))), *self._parameters)
            return [_from_tvm(result)] if len(self._outputs) == 1 else [_from_tvm(item) for item in result]

        return Session(self._inputs, self._outputs, run)


def _from_tvm(value: Any) -> Any:
    import numpy as np
    import tvm

    if hasattr(value, "numpy"):
        return value.numpy()
    if isinstance(value, tvm.runtime.ShapeTuple | int | float):
        return np.array(value)
    return [_from_tvm(item) for item in value]


def _calls(module: Any) -> dict[str, list[Any]]:
    """The main function's operator calls, by name."""
    from tvm import relax

    found: dict[str, list[Any]] = {}

    def visit(node: Any) -> None:
        if isinstance(node, relax.Call):
            found.setdefault(getattr(node.op, "name", ""), []).append(node)

    relax.analysis.post_order_visit(module["main"], visit)
    return found
