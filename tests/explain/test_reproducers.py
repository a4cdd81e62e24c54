"""A reproducer stands alone, uses the pipeline's own modules, and counts only if it fails as the part did."""

import os
import shutil
from pathlib import Path

import pytest
from conftest import QUICK, ROOT, python, write

from converter_tests import targets

NO_TINYNN = targets.BUILTIN["tinynn"].missing()

# It is wrong in the suite in one way, and in the reproducer's script in another.
TWO_FACED = """
import os, sys
from converter_tests import Target

class TwoFaced(Target):
    def __init__(self, suite, script):
        self.how = script if sys.argv[0].endswith("reproduce.py") else suite

    def convert(self, model, inputs, folder):
        self.model = model
        if self.how == "raises":
            raise ValueError("no translation of aten::sin")
        if self.how == "raises_another":
            raise ValueError("no translation of aten::cos")
        if self.how in ("aborts", "exits"):
            os.abort() if self.how == "aborts" else os._exit(3)
        (folder / "model.bin").touch()
        return folder / "model.bin"

    def load(self, path):
        if self.how == "aborts_loading":
            os.abort()
        change = {"doubles": lambda y: 2 * y, "nudges": lambda y: 1.002 * y, "flattens": lambda y: y.ravel()}[self.how]
        return lambda x: change(self.model(torch.from_numpy(x))[0].numpy())
"""


def stands_alone(culprit, stage):
    """Run a copy of the folder where this package cannot be imported."""
    assert culprit["reproducer"], culprit["notes"]
    folder = Path(shutil.copytree(culprit["reproducer"], "attached"))
    code = list(folder.rglob("*.py"))
    assert sum(len(file.read_text().splitlines()) for file in code) < 900
    for copy in folder.glob("adapters/*/**/*.py"):
        assert copy.read_text() == (ROOT / "converter_tests" / copy.relative_to(folder / "adapters")).read_text()
    write("blocked/converter_tests.py", "raise ImportError('the reproducer needs the package')")
    search_path = os.pathsep.join([os.path.abspath("blocked"), os.environ.get("PYTHONPATH", "")])
    run = python(folder / "reproduce.py", PYTHONPATH=search_path)
    assert (run.status, f"FAILED at {stage}" in run.text) == (1, True)
    return {file.stem for file in code}


@pytest.mark.parametrize(
    ("model", "target", "modules"),
    [
        ("AvgPoolDivisor", QUICK, {"torch_onnx", "onnx_runtime"}),
        ("AvgPoolDivisor", "tvm:exporter=torchscript,freeze_params=false", {"tvm_relax", "tvm_machine"}),
        ("IntegerDivision", "executorch", {"executorch_export", "executorch_program"}),
        pytest.param(
            "TanhGelu", "tinynn", {"tinynn", "tflite"}, marks=pytest.mark.skipif(bool(NO_TINYNN), reason=NO_TINYNN)
        ),
    ],
)
def test_a_real_fault_gets_a_reproducer_for_the_target_that_shows_it(cli, model, target, modules):
    culprit = cli("explain", f"custom/{model}", "--target", target, "--repeats", "1").result["culprit"]
    copied = stands_alone(culprit, "compare")
    assert (modules <= copied, "litert_torch" in copied) == (True, False)


def test_a_quantized_file_is_quantized_again(cli):
    write("a.py", "class Net(nn.Conv2d):\n    custom_input_shape = (1, 3, 5, 6)")
    flags = ("--target", "litert:precision=int8,runtime=litert", "--min-snr", "70", "--repeats", "1")
    assert "ai_edge_quantizer" in stands_alone(cli("explain", "a.py:Net(3, 4, 3)", *flags).result["culprit"], "compare")


@pytest.mark.parametrize(
    ("suite", "script"),
    [
        ("doubles", "doubles"),
        ("doubles", "nudges"),
        ("doubles", "flattens"),
        ("raises", "raises_another"),
        ("aborts", "exits"),
        ("aborts", "aborts_loading"),
    ],
)
def test_a_script_counts_only_if_it_fails_in_the_same_way(cli, suite, script):
    write("a.py", "class Net(nn.Module):\n    custom_input_shape = (2, 3)\n    def forward(self, x): return x.sin()")
    write("mine.py", TWO_FACED)
    target = f"mine.py:TwoFaced:suite={suite},script={script}"
    culprit = cli("explain", "a.py", "--target", target, "--repeats", "1").result["culprit"]
    if suite == script:
        stands_alone(culprit, "compare")
    else:
        assert (culprit["reproducer"], "does not fail in the same way" in " ".join(culprit["notes"])) == (None, True)
