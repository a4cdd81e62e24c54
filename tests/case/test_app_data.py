"""The bytes that `--save-data` writes for a TFLite file work in a bare interpreter, as their description says."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from ai_edge_litert.interpreter import Interpreter
from conftest import FIXED, QUICK, write
from PIL import Image

from converter_tests.case.saved_data import met_by_float_file, met_by_reduced_file
from converter_tests.compare.tolerance import Rule

pytest_plugins = ["running"]
pytestmark = pytest.mark.usefixtures("in_process")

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
    run = cli("run", "two.py", "--target", "litert:runtime=litert", "--save-data")
    folder, description = described(run.result)
    assert "data-saved" in run.codes
    assert (folder.parts[-3], len(description["outputs"])) == ("kept", 3)
    assert {is_right(folder, description, sample) for sample in description["samples"]} == {True}
    assert not is_right(folder, description, description["samples"][0], spoil=lambda raw: raw[::-1])


def test_a_quantized_file_from_elsewhere_with_its_preprocessing(cli, converted):
    Path("photos").mkdir()
    for number in range(6):
        colour = np.random.default_rng(number).integers(0, 200, 3)
        pixels = colour + np.random.default_rng(number).integers(0, 56, (12, 16, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(f"photos/{number}.png")
    flags = ("--input", "photos", "--mean", "0.5", "--std", "0.25", "--resize", "stretch", "--min-snr", "15")
    file = converted("net.py:fixed", "litert:precision=int8,io=uint8,runtime=litert", "--calibration", "photos", *flags)
    command = ("verify", "net.py:fixed", file, "--save-data", "--runtime-options", "runtime=litert", *flags)
    folder, description = described(cli(*command).result)
    assert "RGB; stretched to 8 wide and 6 high" in description["preprocessing"]
    assert description["preprocessing"].endswith("divided by 255; minus 0.5; divided by 0.25")
    (given,) = description["inputs"]
    pixels = np.array(Image.open("photos/0.png").resize((8, 6), Image.Resampling.BILINEAR))
    stored = np.fromfile(folder / "0" / given["file"], given["dtype"]).reshape(given["shape"])
    real = given["scale"] * (stored.astype(int) - given["zero_point"])
    assert np.abs(real[0] - (pixels / 255 - 0.5) / 0.25).max() <= given["scale"]
    assert all(is_right(folder, description, sample) for sample in description["samples"])
    assert not is_right(folder, description, description["samples"][0], spoil=lambda raw: raw[::-1])

    write("net.py", FIXED.replace("manual_seed(5)", "manual_seed(6)"))
    folder, description = described(cli(*command).result)
    assert (description["outputs"][0]["atol"], "did not pass" in (folder / "README.md").read_text()) == (None, True)


def test_a_quantized_file_with_labels_meets_its_own_data(cli):
    write(
        "a.py",
        """
        class Net(nn.Module):
            custom_input_shape = (1, 3, 32, 32)
            def __init__(self):
                super().__init__()
                self.a = nn.Conv2d(3, 5, 3, padding=1)
            def forward(self, x):
                return self.a(x).argmax(1)
        """,
    )
    run = cli("run", "a.py", "--no-probes", "--save-data", "--target", "litert:precision=int8,runtime=litert")
    folder, description = described(run.result)
    assert 0 < description["outputs"][0]["from_file"] < description["outputs"][0]["max_mismatched"] < 100
    assert all(is_right(folder, description, sample) for sample in description["samples"])
    assert not is_right(folder, description, description["samples"][0], spoil=lambda raw: raw[::-1])


def meets(expectation, outputs):
    pairs = zip(outputs, expectation.values, strict=True)
    return all(
        actual.shape == expected.shape and np.allclose(actual, expected, expectation.rtol, expectation.atol, True)
        for actual, expected in pairs
    )


ACCEPTED = {
    "nothing": lambda array: array,
    "a jump": lambda array: np.concatenate([array[:1] + 50, array[1:]]),
    "a nan": lambda array: np.concatenate([array[:1] * np.nan, array[1:]]),
    "a row less": lambda array: array[1:],
}


@pytest.mark.parametrize("accepted", ACCEPTED)
@pytest.mark.parametrize("noise", [0, 3e-4, 0.05])
def test_what_the_checks_accepted_is_met_and_lets_no_wrong_file_pass(accepted, noise):
    rng = np.random.default_rng(0)
    expected = list(rng.normal(size=(4, 100)).astype(np.float32))
    actual = [ACCEPTED[accepted](one + rng.normal(0, noise, 100).astype(np.float32)) for one in expected]
    met = met_by_reduced_file(expected, actual, 0) if noise > 0.01 else met_by_float_file(expected, actual, Rule())
    assert meets(met, actual)
    assert not meets(met, [actual[0]] * 4)
    assert not meets(met, [one + 10 * noise + 0.001 for one in actual])
    assert (met.from_file == 0) == (accepted == "nothing") == all(map(np.array_equal, met.values, expected))


def test_a_file_that_breaks_ties_otherwise_passes_its_onnx_data_and_a_wrong_one_fails(cli):
    write(
        "a.py",
        """
        class Net(nn.Module):
            custom_input_shape = (4, 64)
            def forward(self, x):
                return (x > 0).float().topk(8).indices, x * 1e4, x.tanh() / 100
        """,
    )
    run = cli("run", "a.py", "--target", QUICK, "--save-data", "--no-probes")
    saved = Path(run.result["artifact"]).parent
    assert (run.status, cli("onnx-data", saved).status) == (0, 0)
    assert len(json.loads((saved / "data.json").read_text())["from_file"]) == 1
    file = saved / "test_data_set_0/output_2.pb"
    tensor = onnx.load_tensor(file)
    onnx.save_tensor(onnx.numpy_helper.from_array(-onnx.numpy_helper.to_array(tensor), tensor.name), file)
    assert cli("onnx-data", saved).status == 1
