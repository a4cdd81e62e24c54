"""The bytes that `--save-data` writes for a TFLite file work in a bare interpreter, as their description says."""

import json
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from conftest import FIXED, write
from PIL import Image

TWO_WAYS = """
class TwoWays(nn.Module):
    def example_inputs(self):
        return torch.randn(1, 3, 4, 5), torch.tensor([[2, 5]])

    def forward(self, image, counts):
        return image.tanh() * counts.sum(), counts + 1, image.mean(1)
"""


def described(result):
    folder = Path(result["artifact"]).with_name("test_data")
    return folder, json.loads((folder / "description.json").read_text())


def is_right(folder, description, sample, spoil=lambda raw: raw):
    """Do what an app's test does, with nothing but the folder."""
    interpreter = Interpreter(str(folder.parent / description["file"]))
    interpreter.allocate_tensors()
    for one in description["inputs"]:
        detail = interpreter.get_input_details()[one["index"]]
        raw = np.fromfile(folder / sample["folder"] / one["file"], detail["dtype"])
        interpreter.set_tensor(detail["index"], spoil(raw).reshape(detail["shape"]))
    interpreter.invoke()
    results = []
    for one in description["outputs"]:
        actual = interpreter.get_tensor(interpreter.get_output_details()[one["index"]]["index"])
        expected = np.fromfile(folder / sample["folder"] / one["file"], actual.dtype).astype(float)
        results.append(np.allclose(actual.ravel(), expected, one["rtol"], one["atol"]))
    return all(results)


def test_several_inputs_and_outputs_of_a_float_file(cli):
    write("two.py", TWO_WAYS)
    folder, description = described(cli("run", "two.py", "--target", "litert:runtime=litert", "--save-data").result)
    assert (folder.parts[-3], len(description["outputs"])) == ("kept", 3)
    assert {is_right(folder, description, sample) for sample in description["samples"]} == {True}
    assert not is_right(folder, description, description["samples"][0], spoil=lambda raw: raw[::-1])


@pytest.mark.parametrize("is_sound", [True, False])
def test_a_quantized_file_from_elsewhere_with_its_preprocessing(cli, converted, is_sound):
    Path("photos").mkdir()
    for number in range(6):
        colour = np.random.default_rng(number).integers(0, 200, 3)
        pixels = colour + np.random.default_rng(number).integers(0, 56, (12, 16, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(f"photos/{number}.png")
    flags = ("--input", "photos", "--mean", "0.5", "--std", "0.25", "--resize", "stretch", "--min-snr", "15")
    file = converted("net.py:fixed", "litert:precision=int8,io=uint8,runtime=litert", "--calibration", "photos", *flags)
    if not is_sound:
        write("net.py", FIXED.replace("manual_seed(5)", "manual_seed(6)"))
    run = cli("verify", "net.py:fixed", file, "--save-data", "--runtime-options", "runtime=litert", *flags)
    folder, description = described(run.result)
    assert "RGB; stretched to 8 wide and 6 high" in description["preprocessing"]
    assert description["preprocessing"].endswith("divided by 255; minus 0.5; divided by 0.25")
    (given,) = description["inputs"]
    pixels = np.array(Image.open("photos/0.png").resize((8, 6), Image.Resampling.BILINEAR))
    stored = np.fromfile(folder / "0" / given["file"], given["dtype"]).reshape(given["shape"])
    real = given["scale"] * (stored.astype(int) - given["zero_point"])
    assert np.abs(real[0] - (pixels / 255 - 0.5) / 0.25).max() <= given["scale"]
    if is_sound:
        assert all(is_right(folder, description, sample) for sample in description["samples"])
        assert not is_right(folder, description, description["samples"][0], spoil=lambda raw: raw[::-1])
    else:
        assert (description["outputs"][0]["atol"], "did not pass" in (folder / "README.md").read_text()) == (None, True)
