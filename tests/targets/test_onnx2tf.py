"""onnx2tf as a target, and the drafting of blacklist entries that any new target needs."""

from pathlib import Path

import pytest
from conftest import MISBEHAVING, NET, write

from converter_tests import targets
from converter_tests.targets import onnx2tf_program

TARGET = "onnx2tf:exporter=torchscript,runtime=litert"
MISSING = targets.BUILTIN["onnx2tf"].missing()
needs_it = pytest.mark.skipif(bool(MISSING), reason=MISSING)

SEVERAL = """
class Several(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3)

    def example_inputs(self):
        return torch.randn(1, 3, 6, 7), torch.randn(1, 2), torch.randn(1, 4, 1, 1)

    def forward(self, image, unused, gain):
        features = self.conv(image) * gain
        return features.mean((2, 3)), features
"""


@needs_it
@pytest.mark.parametrize(("layout", "shape"), [("nhwc", [1, 6, 7, 3]), ("nchw", [1, 3, 6, 7])])
def test_its_tensors_are_paired_in_either_layout(cli, layout, shape):
    write("several.py", SEVERAL)
    run = cli("run", "several.py", "--target", f"{TARGET},layout={layout}", "--keep")
    assert (run.status, run.result["file_inputs"][0]["shape"], "input-unread" in run.codes) == (0, shape, True)
    assert '"onnx2tf": "2.' in Path("out/results.json").read_text()


def test_a_missing_program_is_said_plainly(cli, monkeypatch):
    monkeypatch.setattr(onnx2tf_program, "program", lambda: None)
    run = cli("run", "custom/Gelu", "--target", "onnx2tf")
    assert (run.status, "scripts/setup --onnx2tf" in run.text) == (2, True)


def test_drafted_entries_skip_the_failures_and_nothing_else(cli):
    hows = {"A": "exit", "B": "exit", "C": "unpicklable"}
    kinds = "".join(f"\nclass {name}(Net):\n    how = {how!r}\n" for name, how in hows.items())
    write("a+b [1].py", NET, kinds)
    write("bad.py", MISBEHAVING)
    selection = ("a+b [1].py", "--target", "bad.py:Bad")
    assert cli("run", *selection, "--out", "elsewhere").status == 1
    draft = cli("draft-blacklist", "--out", "elsewhere").text.rpartition("3 of 3 failures")[0]
    Path("blacklist.yaml").write_text(draft)
    assert draft.count("- pattern") == 2
    statuses = {result["model"].rpartition(":")[2]: result["status"] for result in cli("run", *selection).results}
    assert statuses == {"Net": "pass", "A": "skipped", "B": "skipped", "C": "skipped"}
