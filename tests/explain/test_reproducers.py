"""A reproducer is short, stands alone, and counts only if it fails as the part did."""

import os
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest
from conftest import QUICK, python, write

from converter_tests import targets
from converter_tests.core.errors import CaseError, Fault
from converter_tests.core.result import Result, Stage, Status
from converter_tests.explain.reproducers.writing import require_same_failure

pytest_plugins = ["running"]
pytestmark = pytest.mark.usefixtures("in_process")

# It is wrong in the suite in one way, and in the reproducer's script in another.
TWO_FACED = """
import sys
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
        (folder / "model.bin").touch()
        return folder / "model.bin"

    def load(self, path):
        change = {"doubles": lambda y: 2 * y, "nudges": lambda y: 1.002 * y, "flattens": lambda y: y.ravel()}[self.how]
        return lambda x: change(self.model(torch.from_numpy(x))[0].numpy())
"""


def stands_alone(culprit, stage):
    """Run a copy of the folder where this package cannot be imported."""
    assert culprit["reproducer"], culprit["notes"]
    folder = Path(shutil.copytree(culprit["reproducer"], "attached"))
    script = (folder / "reproduce.py").read_text()
    assert len(script.splitlines()) < 60
    write("blocked/converter_tests.py", "raise ImportError('the reproducer needs the package')")
    search_path = os.pathsep.join([os.path.abspath("blocked"), os.environ.get("PYTHONPATH", "")])
    programs = os.pathsep.join([os.environ["PATH"], str(Path(sys.prefix, "onnx2tf", "bin"))])
    run = python(folder / "reproduce.py", PYTHONPATH=search_path, PATH=programs)
    assert (run.status, re.findall(r"stage: (\w+)", run.text)[-1]) == (1, stage)
    return set(re.findall(r"(?m)^(?:import|from) (\w+)", script)) - {"os", "numpy", "torch", "subprocess"}


def needing(target):
    problem = targets.BUILTIN[target].missing()
    return pytest.mark.skipif(bool(problem), reason=problem)


def culprit_of(cli, model, target):
    return cli("explain", f"custom/{model}", "--target", target, "--repeats", "1").result["culprit"]


@pytest.mark.parametrize(
    ("target", "imports"), [(QUICK, {"onnxruntime"}), ("tvm:exporter=torchscript,freeze_params=false", {"onnx", "tvm"})]
)
def test_a_real_fault_gets_a_reproducer_for_the_target_that_shows_it(cli, target, imports):
    assert stands_alone(culprit_of(cli, "AvgPoolDivisor", target), "compare") == imports


def test_a_fault_of_executorch_has_an_owner_and_a_reproducer(cli):
    culprit = culprit_of(cli, "IntegerDivision", "executorch")
    assert (culprit["blame"], stands_alone(culprit, "compare")) == ("runtime", {"executorch"})


@pytest.mark.parametrize(
    ("model", "target", "imports"),
    [
        pytest.param("TanhGelu", "tinynn", {"tinynn", "tensorflow"}, marks=needing("tinynn")),
        pytest.param(
            "AvgPoolDivisor",
            "onnx2tf:exporter=torchscript,runtime=litert",
            {"ai_edge_litert"},
            marks=needing("onnx2tf"),
        ),
    ],
)
def test_a_converter_that_is_installed_apart_gets_a_reproducer_too(cli, in_workers, model, target, imports):
    assert stands_alone(culprit_of(cli, model, target), "compare") == imports


@pytest.mark.parametrize(
    ("target", "quantizer"),
    [("litert:precision=int8,io=int,runtime=litert", "ai_edge_quantizer"), (f"{QUICK},precision=int8", "onnxruntime")],
)
def test_a_quantized_file_is_quantized_again(cli, target, quantizer):
    write("a.py", "class Net(nn.Conv2d):\n    custom_input_shape = (1, 3, 5, 6)")
    flags = ("--target", target, "--min-snr", "70", "--repeats", "1")
    assert quantizer in stands_alone(cli("explain", "a.py:Net(3, 4, 3)", *flags).result["culprit"], "compare")


@pytest.mark.parametrize(
    ("suite", "script"),
    [
        ("doubles", "doubles"),
        ("doubles", "nudges"),
        ("doubles", "flattens"),
        ("raises", "raises_another"),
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


def test_a_script_counts_for_a_crash_only_if_it_dies_of_the_same_signal_in_the_same_stage(in_workers):
    crash = Result("m", "t", Status.CRASH, Stage.CONVERT, fault=Fault(str(-signal.SIGABRT)))

    def rehearse(stage, call):
        Path("reproduce.py").write_text(f"import os\nprint('stage: {stage}')\nos.{call}")
        require_same_failure(Path.cwd(), Path.cwd(), crash, subject=None, chosen=[], tools=None)

    rehearse("convert", "abort()")
    for other in (("convert", "_exit(3)"), ("load", "abort()")):
        with pytest.raises(CaseError, match="does not fail in the same way"):
            rehearse(*other)
