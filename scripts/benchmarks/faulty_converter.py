"""A converter with a fault in one operator, for the benchmark and the tests of `explain`.

It knows its victim by the operator and by the values that reach it, as a real fault is tied to what a converter
sees. It knows nothing of module names, so it misconverts that operator in any part that holds it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from converter_tests import Target

OPERATORS = ("conv2d", "linear", "batch_norm", "relu", "hardswish", "max_pool2d", "add", "mul", "cat")
ALTERATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "scaled": lambda result: result * 0.95,
    "offset": lambda result: result + 0.05,
    "clipped": lambda result: result.clamp(max=0.5),
}


class Intercept(TorchFunctionMode):
    """Calls `after(operator, its arguments' summed mean squares, result)` in place of returning each result."""

    def __init__(self, after: Callable[[str, float, torch.Tensor], torch.Tensor], measure: bool) -> None:
        super().__init__()
        self._after, self._measure = after, measure

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").partition(".")[0].strip("_").replace("iadd", "add")
        if name not in OPERATORS:
            return func(*args, **(kwargs or {}))
        given = (*args, *(kwargs or {}).values())  # exported code passes by position what modules pass by keyword
        tensors = [t for arg in given for t in (arg if isinstance(arg, list | tuple) else [arg]) if torch.is_tensor(t)]
        power = sum(float(t.double().square().mean()) for t in tensors) if self._measure else 0.0
        return self._after(name, power, func(*args, **(kwargs or {})))


class _Altered(nn.Module):
    def __init__(self, model: nn.Module, victim: int, alteration: str) -> None:
        super().__init__()
        self.model, self._victim, self._alteration = model, victim, alteration

    def forward(self, *inputs: torch.Tensor) -> Any:
        calls = iter(range(10**9))

        def after(name: str, power: float, result: torch.Tensor) -> torch.Tensor:
            return ALTERATIONS[self._alteration](result) if next(calls) == self._victim else result

        with Intercept(after, measure=False):
            return self.model(*inputs)


def calls_of(
    model: nn.Module, inputs: tuple[torch.Tensor, ...], note: Callable[[], Any] = lambda: None
) -> list[tuple[str, float, Any]]:
    calls = []

    def after(name: str, power: float, result: torch.Tensor) -> torch.Tensor:
        calls.append((name, power, note()))
        return result

    with torch.no_grad(), Intercept(after, measure=True):
        model(*(tensor.clone() for tensor in inputs))
    return calls


class Faulty(Target):
    def __init__(
        self, operator: str = "", power: float = 0.0, alteration: str = "scaled", through: str = "litert"
    ) -> None:
        self._operator, self._power, self._alteration, self._through = operator, power, alteration, through

    def convert(self, model: nn.Module, inputs: tuple[torch.Tensor, ...], folder: Path) -> Path:
        for index, (name, power, _) in enumerate(calls_of(model, inputs)):
            if name == self._operator and math.isclose(power, self._power, rel_tol=2e-6):
                model = _Altered(model, index, self._alteration).eval()
                break
        if self._through == "onnx":
            torch.onnx.export(model, inputs, folder / "model.onnx", dynamo=False)
            return folder / "model.onnx"
        import litert_torch

        litert_torch.convert(model, inputs).export(str(folder / "model.tflite"))
        return folder / "model.tflite"
