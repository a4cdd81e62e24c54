"""`verify` fits the model to a published file: it takes its size, and ends at its raw heads."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import FIXED, QUICK, finding, write
from PIL import Image

pytest_plugins = ["running"]
pytestmark = pytest.mark.usefixtures("in_process")

DETECTOR = """
class Detector(nn.Module):
    def __init__(self, end="rows", gain=1):
        super().__init__()
        torch.manual_seed(0)
        self.end, self.gain = end, gain
        self.body = nn.Conv2d(3, 8, 4, stride=4)
        self.scores, self.offsets = nn.Conv2d(8, 2, 1), nn.Conv2d(8, 4, 1)
        self.register_buffer("anchors", 24 * torch.rand(1, 4, 4, 6))

    def forward(self, x):
        x = self.body(x).relu()
        logits, offsets = self.scores(x), self.offsets(x * self.gain)
        scores = logits.sigmoid()
        boxes = offsets.exp() + self.anchors
        rows = torch.cat([boxes, scores], 1).flatten(2).transpose(1, 2)
        return {
            "features": x,
            "logits": (logits, offsets),
            "heads": (offsets, scores),
            "one_head": scores,
            "some_offsets": (offsets[:, :2], scores),
            "maps": (boxes, scores),
            "rows": rows,
            "both": (offsets, scores, rows),
            "with_input": rows + self.image_mean,
        }[self.end]

    def __call__(self, x):
        self.__dict__["image_mean"] = x.mean()
        return super().__call__(x)
"""


@pytest.fixture
def verify(cli):
    detector = runpy.run_path(str(write("net.py", DETECTOR)))["Detector"]

    def call(model, file, *flags, gain=1):
        torch.onnx.export(detector(file, gain), (torch.rand(1, 3, 16, 24),), "file.onnx", dynamo=False)
        return cli("verify", f"net.py:Detector({model!r})", "file.onnx", "--no-probes", *flags)

    return call


@pytest.mark.parametrize(("end", "operators"), [("heads", ["conv2d", "sigmoid"]), ("logits", ["conv2d"] * 2)])
def test_a_file_is_compared_where_it_ends(verify, end, operators):
    run = verify("rows", end)
    assert (run.result["status"], "decoding-left-out" in run.codes) == ("pass", True)
    assert not {"hidden-layers", "unmeasured-layers"} & {*run.codes}
    heads = finding(run.result, "raw-heads")["heads"]
    assert all(operator in head for operator, head in zip(operators, heads, strict=True))


def test_a_slight_fault_in_a_head_is_a_mismatch_there(verify):
    run = verify("rows", "heads", gain=1.01)
    assert (run.result["status"], "raw-heads" in run.codes) == ("mismatch", True)
    assert [bool(output["problem"]) for output in run.result["outputs"]] == [True, False]


@pytest.mark.parametrize("model", ["maps", "both"])
def test_heads_that_an_app_could_take_for_the_models_outputs_pass_only_on_request(verify, model):
    run = verify(model, "heads")
    assert (run.result["status"], "decoding-absent" in run.codes) == ("mismatch", True)
    assert verify(model, "heads", "--outputs", "raw-heads").result["status"] == "pass"


@pytest.mark.parametrize(
    ("model", "file"), [("rows", "features"), ("rows", "one_head"), ("rows", "some_offsets"), ("with_input", "heads")]
)
def test_a_file_that_lacks_more_than_the_decoding_never_passes(verify, model, file):
    run = verify(model, file)
    assert (run.result["status"], "raw-heads" in run.codes) == ("mismatch", False)
    assert verify(model, file, "--outputs", "raw-heads").status == 2


def test_a_missing_sigmoid_is_no_raw_head(cli):
    write("a.py", "def raw():\n    torch.manual_seed(0)\n    return nn.Conv2d(3, 2, 1)")
    write(
        "b.py", "from a import raw\ndef net(): return nn.Sequential(raw(), nn.Sigmoid(), nn.Upsample(scale_factor=2))"
    )
    torch.onnx.export(runpy.run_path("a.py")["raw"](), (torch.rand(1, 3, 5, 6),), "file.onnx", dynamo=False)
    run = cli("verify", "b.py:net", "file.onnx", "--no-probes")
    assert (run.result["status"], "raw-heads" in run.codes) == ("mismatch", False)


def test_the_task_is_measured_through_the_models_own_decoding(verify):
    model = runpy.run_path("net.py")["Detector"]()
    images = torch.rand(3, 1, 3, 16, 24)
    Path("inputs").mkdir()
    for number, image in enumerate(images):
        np.save(f"inputs/{number}.npy", image.numpy())
    np.save("labels.npy", np.stack([model(image)[0].detach().numpy() + 0.5 for image in images]))
    flags = ("--input", "inputs", "--labels", "labels.npy", "--task", "values")
    (raw,), (whole,) = (verify("rows", end, *flags).result["tasks"][:1] for end in ("heads", "rows"))
    assert raw["converted"] == pytest.approx(whole["converted"], rel=1e-4)
    assert verify("rows", "heads", *flags, gain=1.1).result["tasks"][0]["converted"] != pytest.approx(raw["converted"])


@pytest.mark.parametrize("declared", ["", "model.custom_input_shape = (1, 3, 8, 8)"])
def test_the_image_size_comes_from_the_file(cli, converted, declared):
    file = converted("net.py:fixed", QUICK, "--input-shape", "1x3x10x12")
    write(
        "bare.py",
        FIXED,
        f"del Net.custom_input_shape\ndef make():\n    model = fixed()\n    {declared}\n    return model",
    )
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (30, 20, 3), np.uint8)).save("a.png")
    for flags in ([], ["--input", "a.png"]):
        run = cli("verify", "bare.py:make", file, "--no-probes", *flags)
        size = finding(run.result, "size-from-file")
        assert (run.result["status"], size["height"], size["width"]) == ("pass", 10, 12)
    assert cli("verify", "bare.py:make", file, "--image-size", "8", "--input", "a.png").status == 2
