"""Whole cases of a model that enlarges pictures."""

from pathlib import Path

import numpy as np
import pytest
import running
import torch
from conftest import QUICK, codes, finding, write
from PIL import Image
from scipy import ndimage

MODEL = """
class Enlarger(nn.Module):
    custom_input_shape = (1, 3, 16, 16)

    def __init__(self, white=1, gain=1):
        super().__init__()
        self.mix = nn.Conv2d(3, 3, 1, bias=False)
        self.mix.weight.data = white * gain * torch.eye(3)[..., None, None]

    def forward(self, image):
        return F.interpolate(self.mix(image), scale_factor=2, mode="bilinear")
"""


@pytest.fixture(autouse=True)
def photographs(workplace):
    """They are wider than the model's input, and the small ones are named as in DIV2K."""
    write("m.py", MODEL)
    rng = np.random.default_rng(0)
    for folder in ("small", "large"):
        Path(folder).mkdir()
    for number in range(6):
        pixels = 128 + 400 * ndimage.gaussian_filter(rng.normal(size=(32, 48, 3)), (2, 2, 0))
        image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
        image.save(f"large/{number}.bmp")
        image.reduce(2).save(f"small/{number}x2.png")


@pytest.mark.parametrize(
    ("model", "settings"),
    [("Enlarger", {}), ("Enlarger(white=255)", {"channels": "bgr"}), ("Enlarger", {"mean": "0.5", "std": "0.5"})],
)
def test_labels_that_are_larger_than_the_inputs_give_psnr(model, settings):
    target = f"{QUICK},precision=fp16"
    result = running.run(f"m.py:{model}", target, input=["small"], labels="large", probes="false", **settings)
    (task,) = result["tasks"]
    assert (result["status"], task["task"], task["metric"]) == ("pass", "picture", "PSNR")
    assert task["pytorch"] == pytest.approx(29.3, abs=0.1)  # whatever the units


def test_a_label_of_other_proportions_is_refused():
    Image.new("RGB", (32, 32)).save("large/3.bmp")
    assert "3.bmp is 32x32" in running.run("m.py:Enlarger", input=["small"], labels="large")["message"]


@pytest.mark.parametrize(("gain", "is_near"), [(1.0005, True), (1.1, False)])
def test_a_float_file_that_narrowly_fails_says_what_that_costs(gain, is_near):
    names = {"torch": torch, "nn": torch.nn, "F": torch.nn.functional}
    exec(MODEL, names)
    torch.onnx.export(names["Enlarger"](gain=gain), (torch.zeros(1, 3, 16, 16),), "file.onnx", dynamo=False)
    result = running.verify("m.py:Enlarger", "file.onnx", input=["small"])
    assert (result["status"], "near-miss-costs" in codes(result)) == ("mismatch", is_near)
    if is_near:
        cost = finding(result, "near-miss-costs")
        assert (cost["task"], 0 < cost["loss"] < 1e-3) == ("picture", True)
