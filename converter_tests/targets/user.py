"""A user's own converter: the public base class, and the adapter that puts it in the pipeline."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..core.case import Case
from ..core.errors import CaseError, UsageError, suggest
from .backend import Backend, Runner, Script
from .layout import NCHW, NHWC, layouts_for, shape_in
from .wiring import Session, Wire, by_name, connect, in_order, kept_inputs

if TYPE_CHECKING:
    import numpy as np
    import torch

    from ..worker.flat import Flat, Tensors


class Target:
    """Subclass this to test a converter of your own, and name it as ``path/file.py:Class``.

    Only `convert` is required if it writes a ``.tflite`` or ``.onnx`` file. Options, as in
    ``file.py:Class:level=2``, are keyword arguments of the constructor.
    """

    #: The layout of 4-D inputs and outputs in the converted file: "nchw" or "nhwc".
    layout = NCHW

    def convert(self, model: torch.nn.Module, inputs: tuple[torch.Tensor, ...], folder: Path) -> Path:
        """Write the converted model into `folder`, and return its path. `model(*inputs)` is a tuple of tensors."""
        raise NotImplementedError(f"{type(self).__name__} must define convert(model, inputs, folder)")

    def load(self, path: Path) -> Callable[..., Sequence[np.ndarray]] | None:
        """Return a function that takes one array an input and returns the outputs, in the model's order.

        None, the default, leaves the file to the TFLite interpreter or ONNX Runtime.
        """
        return None


class UsersBackend(Backend):
    name = "user"
    passes_options_on = True

    def __init__(self, case: Case) -> None:
        from ..sources import user_code

        super().__init__(case)
        spec = case.target
        module = user_code.import_file(Path(spec.file))
        self._class_name = spec.name.rpartition(":")[2]
        kind: Any = getattr(module, self._class_name, None)
        if not (isinstance(kind, type) and issubclass(kind, Target)):
            hint = suggest(self._class_name, vars(module)) if kind is None else ""
            raise UsageError(f"{spec.name} is not a subclass of converter_tests.Target.{hint}")
        try:
            inspect.signature(kind).bind(**self.options)
        except TypeError as error:
            raise UsageError(f"{spec.name}: {error}") from None
        self._target = kind(**self.options)
        if self._target.layout not in (NCHW, NHWC):
            raise UsageError(f"{spec.name}: layout must be 'nchw' or 'nhwc', not {self._target.layout!r}")

    def convert(self, model: Flat, example: Tensors, folder: Path) -> Path:
        self._inputs = layouts_for([tensor.ndim for tensor in example], self._target.layout)
        self._outputs = layouts_for(model.output_ranks, self._target.layout)
        self._shapes = [
            (name, shape_in(self._target.layout, tensor.shape))
            for name, tensor in zip(model.input_names, example, strict=True)
        ]
        path = self._target.convert(model, example, folder)
        if not isinstance(path, str | Path) or not Path(path).exists():
            raise CaseError(f"{self._class_name}.convert must return the path of the file it wrote, not {path!r}")
        return Path(path).absolute()

    def load(self, path: Path) -> Runner:
        import numpy as np

        from .layout import from_file, to_file

        function = self._target.load(path)
        if function is None:
            return self._standard(path, plain=False)

        def run(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
            results: Any = function(*(to_file(array, self._target.layout) for array in arrays))
            results = results if isinstance(results, tuple | list) else [results]
            return [from_file(np.array(np.asarray(result)), self._target.layout) for result in results]

        return Runner(run)

    def load_plainly(self, path: Path) -> tuple[str, Runner] | None:
        if path.suffix.lower() not in (".tflite", ".onnx"):
            return None
        return "without the runtime's optimisations", self._standard(path, plain=True)

    def _standard(self, path: Path, plain: bool) -> Runner:
        from .onnx_runtime import open_onnx
        from .tflite_runtime import TFLiteFile

        session: Session
        if path.suffix.lower() == ".tflite":
            session = TFLiteFile(path, "litert", "reference" if plain else "xnnpack").session()
        elif path.suffix.lower() == ".onnx":
            session = open_onnx(path, level="off" if plain else "all", cast=True)
        else:
            raise UsageError(f"{self._class_name} must define load(path), since {path.name} is not .tflite or .onnx")
        inputs = _wires("args", session.inputs, self._inputs)
        if len(session.inputs) < len(inputs) and (kept := kept_inputs(self._shapes, session.inputs)):
            inputs = [Wire(kept.index(i) if i in kept else None, layout) for i, layout in enumerate(self._inputs)]
        return connect(session, inputs, _wires("output", session.outputs, self._outputs))

    def script(self) -> Script:
        return Script("user", {"options": self.options, "class_name": self._class_name})


def _wires(prefix: str, tensors: Any, layouts: list[str]) -> list[Wire]:
    """By number where a signature numbers them (it lists output_10 before output_2), and otherwise as declared."""
    names = [f"{prefix}_{index}" for index in range(len(layouts))]
    numbered = set(names) == {tensor.name for tensor in tensors}
    return by_name(names, tensors, layouts) if numbered else in_order(layouts)
