"""Files as users make them with the converters' own calls, for tests of `verify`. No model is converted twice.

A model is the source of a Python file with a call in it, such as ``Net(width=2)``. It must seed its own weights. The
source is written to ``a.py``, so a command names the model as ``a.py:Net(width=2)``.
"""

import functools
import runpy
from pathlib import Path

import numpy as np
import torch
from conftest import write


def build(source, call):
    """Return the model, and an example of its inputs."""
    model = eval(call, runpy.run_path(str(write("a.py", source)))).eval()
    if hasattr(model, "example_inputs"):
        return model, model.example_inputs()
    return model, (torch.randn(model.custom_input_shape),)


def calibration(shape, name):
    return [{name: one} for one in np.random.default_rng(0).normal(0, 1.5, (16, *shape)).astype(np.float32)]


def onnx_file(source, call, opset=17):
    torch.onnx.export(*build(source, call), "float.onnx", dynamo=False, input_names=["x"], opset_version=opset)
    return Path("float.onnx")


def pte_file(source, call):
    """Return a file that uses only the portable kernels."""
    import executorch.extension.pybindings.portable_lib
    import executorch.kernels.quantized  # noqa: F401
    from executorch.exir import to_edge

    Path("file.pte").write_bytes(to_edge(torch.export.export(*build(source, call))).to_executorch().buffer)
    return Path("file.pte")


@functools.cache
def _flatbuffer(source, call):
    import litert_torch

    litert_torch.convert(*build(source, call)).export("float.tflite")
    return Path("float.tflite").read_bytes()


def tflite_file(source, call, recipe=None):
    """Return the float file, or with a recipe of ai-edge-quantizer's the quantized one beside it."""
    from ai_edge_quantizer import quantizer

    _, example = build(source, call)
    Path("float.tflite").write_bytes(_flatbuffer(source, call))
    if recipe is None:
        return Path("float.tflite")
    tool = quantizer.Quantizer("float.tflite", recipe)
    ranges = None
    if tool.need_calibration:
        ranges = tool.calibrate({"serving_default": calibration(example[0].shape, "args_0")})
    tool.quantize(ranges).export_model("file.tflite", overwrite=True)
    return Path("file.tflite")
