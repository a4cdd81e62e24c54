"""What the labels mean is told from all the inputs, and not from the first ones."""

from pathlib import Path

import pytest
from conftest import QUICK, write
from PIL import Image

pytest_plugins = ["running"]
pytestmark = pytest.mark.usefixtures("in_process")

DETECTOR = """
class Net(nn.Module):
    custom_input_shape = (1, 3, 16, 16)
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(1, 2)
        self.head.weight.data.fill_(0.9), self.head.bias.data.fill_(0.001)
    def forward(self, x):
        scores = self.head(x.mean().view(1, 1))[0] * torch.tensor([0.1, 1])
        return nn.functional.pad(torch.cat([torch.tensor([8.0, 8, 4, 4]), scores])[None], (0, 0, 0, 15))[None]
"""


def test_a_detectors_form_is_told_though_its_first_inputs_show_nothing(cli):
    write("net.py", DETECTOR)
    Path("val").mkdir()
    for number in range(36):
        Image.new("L", (16, 16), number + 200 * (number > 31)).save(f"val/{number}.png")
        Path(f"val/{number}.txt").write_text("1 .5 .5 .25 .25" * (number > 31))
    target = f"{QUICK},precision=int8-dynamic"
    result = cli("run", "net.py", "--input", "val", "--labels", "val", "--no-probes", "--target", target).result
    assert result["tasks"][0]["pytorch"] == 1
