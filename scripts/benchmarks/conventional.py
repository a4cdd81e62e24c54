"""The conventional check: one torchvision model after another, as initialised, on ones of 224x224.

    .venv/bin/python scripts/benchmarks/conventional.py litert|tinynn|onnx MODEL...

It uses none of this project's code, and imports only the converter that it is given.
"""

import sys
from collections.abc import Sequence

import numpy as np
import torch
import torchvision
from torch import nn


class FirstOutput(nn.Module):
    """A segmentation model returns a dict, which not every converter takes."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x)["out"]


def run_tflite(x: torch.Tensor) -> np.ndarray:
    import tensorflow as tf

    interpreter = tf.lite.Interpreter(model_path="model.tflite")
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x.permute(0, 2, 3, 1).numpy())
    interpreter.invoke()
    return interpreter.get_tensor(interpreter.get_output_details()[0]["index"])


def litert(model: nn.Module, x: torch.Tensor) -> bool:
    import litert_torch

    wrapped = litert_torch.to_channel_last_io(model, args=[0])
    litert_torch.convert(wrapped.eval(), (x.permute(0, 2, 3, 1).contiguous(),)).export("model.tflite")
    return np.allclose(run_tflite(x), model(x), rtol=1e-2, atol=1e-5)


def tinynn(model: nn.Module, x: torch.Tensor) -> bool:
    from tinynn.converter import TFLiteConverter

    converter = TFLiteConverter(model, x, "model.tflite")
    converter.convert()
    actual = run_tflite(x)
    actual = actual.transpose(0, 3, 1, 2) if converter.output_transpose[0] else actual
    return np.allclose(actual, converter.get_outputs()[0], rtol=1e-2, atol=1e-5)


def onnx(model: nn.Module, x: torch.Tensor) -> bool:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    torch.onnx.export(model, (x,), "model.onnx", input_names=["x"])
    (actual,) = onnxruntime.InferenceSession("model.onnx").run(None, {"x": x.numpy()})
    return np.allclose(actual, model(x), rtol=1e-2, atol=1e-5)


CHECKS = {"litert": litert, "tinynn": tinynn, "onnx": onnx}


def build(name: str) -> nn.Module:
    if name in torchvision.models.list_models(torchvision.models.segmentation):
        return FirstOutput(torchvision.models.get_model(name, weights_backbone=None)).eval()
    return torchvision.models.get_model(name).eval()


@torch.no_grad()
def main(converter: str, names: Sequence[str]) -> None:
    for name in names:
        print(name, CHECKS[converter](build(name), torch.ones(1, 3, 224, 224)))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:]) if sys.argv[2:] and sys.argv[1] in CHECKS else sys.exit(__doc__)
