"""Google's litert-torch, and its ai-edge-quantizer."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..core.case import Precision
from ..core.environment import missing_extra
from ..core.errors import UsageError
from .backend import Script, TargetOption, switch
from .layout import NHWC, layouts_for, to_file
from .tflite import TFLiteBackend
from .wiring import Session, Wire, by_name

if TYPE_CHECKING:
    from ..worker.flat import Flat, Tensors
    from ..worker.subject import Subject


class Litert(TFLiteBackend):
    name = "litert"
    summary = "litert-torch, run in the TFLite interpreter"
    OPTIONS = {
        **TFLiteBackend.OPTIONS,
        "recipe": TargetOption(None, "an ai-edge-quantizer recipe (JSON) in place of the precision's own", kind=Path),
        "lightweight_conversion": switch(False, "needs less memory, but writes a different graph"),
    }
    preload = ("litert_torch", "networkx", "scipy.cluster.hierarchy", "torch.export._trace")
    editable = ("litert_torch", "ai_edge_quantizer")

    @classmethod
    def missing(cls) -> str:
        return missing_extra("", "litert_torch")

    @classmethod
    def validate(cls, options: Mapping[str, Any]) -> None:
        super().validate(options)
        if options["recipe"] and options["precision"] == Precision.FP32:
            raise UsageError("litert: with a recipe, also give the precision that it produces: that sets the budget")
        if options["recipe"] and options["io"] == "int":
            raise UsageError("litert: a recipe decides the type of inputs and outputs itself; leave out io=int")

    @property
    def needs_calibration(self) -> bool:
        return self.precision is Precision.INT8

    @property
    def _full_ranges(self) -> bool:
        """Users' data is calibrated as they would ship it. Generated inputs differ so much that an average clips."""
        return not self.case.recipe.calibration

    def convert(self, model: Flat, example: Tensors, folder: Path) -> Path:
        import litert_torch
        import torch

        self.input_layouts = layouts_for([tensor.ndim for tensor in example], self.options["layout"])
        self.output_layouts = layouts_for(model.output_ranks, self.options["layout"])
        args, outputs = (
            [i for i, one in enumerate(side) if one == NHWC] for side in (self.input_layouts, self.output_layouts)
        )
        wrapped = litert_torch.to_channel_last_io(model, args=args, outputs=outputs).eval()
        example = tuple(t.permute(0, 2, 3, 1).contiguous() if i in args else t for i, t in enumerate(example))
        path = folder / ("model.tflite" if self.precision is Precision.FP32 else "float.tflite")
        with torch.no_grad():
            converted = litert_torch.convert(
                wrapped, example, lightweight_conversion=self.options["lightweight_conversion"]
            )
        converted.export(str(path))
        return path

    def quantize(self, subject: Subject, float_file: Path) -> Path:
        from ..worker.flat import to_numpy
        from .converters.ai_edge_quantizer import quantize_file

        data = [
            {f"args_{i}": to_file(to_numpy(tensor), self.input_layouts[i]) for i, tensor in enumerate(sample)}
            for sample in subject.calibration
        ]
        path = float_file.with_name("model.tflite")
        recipe = next(iter(self.option_files(dict(self.case.target.options))), None)
        quantize_file(float_file, path, self.precision, self.options["io"] == "int", recipe, data, self._full_ranges)
        return path

    def wires(self, session: Session) -> tuple[list[Wire], list[Wire]]:
        inputs, outputs = self.input_layouts, self.output_layouts
        return (
            by_name([f"args_{i}" for i in range(len(inputs))], session.inputs, inputs),
            by_name([f"output_{i}" for i in range(len(outputs))], session.outputs, outputs),
        )

    def script(self) -> Script:
        return Script("litert", {**self.options, "full_ranges": self._full_ranges})
