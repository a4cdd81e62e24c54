"""What a TFLite file makes of each of a model's tensors."""

import pytest
from conftest import write

pytest_plugins = ["running"]
pytestmark = pytest.mark.usefixtures("in_process")

STEP = """
class Step(nn.Module):
    def example_inputs(self):
        return torch.randn(1, 3, 4, 5), torch.randn(1, 2, 6, 3), torch.tensor([2])

    def forward(self, image, past, count):
        return {"score": image.tanh() * count, "present": past.cos()}
"""


def test_a_layout_for_one_tensor_and_the_models_names_for_the_files(cli):
    write("step.py", STEP)
    target = "litert:layout=[past:nchw,present:nchw]"
    run = cli(
        "run", "step.py", "--target", target, "--keep", "--outputs", "score,present", "--feedback", "present=past"
    )
    assert (run.status, len(run.result["drift"])) == (0, 16)
    assert [one["shape"] for one in run.result["file_inputs"]] == [[1, 4, 5, 3], [1, 2, 6, 3], [1]]
    assert "args_2 int32 1; the model's `count`, which is int64 there" in run.text


def test_a_dynamic_height_and_width_are_tried_at_other_sizes(cli):
    write("conv.py", "def make(): return nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh())")
    result = cli("run", "conv.py:make", "--input-shape", "1x3x8x10", "--target", "litert:dynamic=[2,3]").result
    assert (result["status"], result["file_inputs"][0]["shape"]) == ("pass", [1, -1, -1, 3])
    assert "when axis 2 of `input` has size 9" in result["probes"]
