from pathlib import Path

import pytest
from conftest import ONE_OPERATOR, QUICK, write

pytest_plugins = ["running"]
pytestmark = pytest.mark.usefixtures("in_process")

TWICE = """
class Net(nn.Module):
    custom_input_shape = (1, 2, 5, 9)

    def forward(self, x):
        for size in ((11, 19), (23, 39)):
            x = F.interpolate(x, size)
        return x
"""


def test_a_real_mismatch_gets_a_file_that_passes(cli):
    write("net.py", TWICE)
    culprit = cli("explain", "net.py", "--target", "litert", "--repeats", "1").result["culprit"]
    assert (culprit["cause"], culprit["same_line"], culprit["fixes_model"]) == ("upsample_nearest2d", True, True)
    assert Path(culprit["fixed_file"]).is_relative_to(Path("out/kept").absolute())
    assert cli("verify", "net.py", culprit["fixed_file"]).status == 0


def test_a_converters_option_is_advised_when_the_part_passes_with_it(cli):
    write("net.py", ONE_OPERATOR.replace("sin()", "asinh()"))
    culprit = cli("explain", "net.py", "--target", QUICK, "--repeats", "1").result["culprit"]
    assert (culprit["fix"], culprit["fixes_model"]) == ("convert with --target onnx", True)


def test_a_frozen_decision_is_the_models_fault(cli):
    write(
        "net.py",
        """
        class Net(nn.Module):
            custom_input_shape = (2, 5)

            def forward(self, x):
                if x.abs().max() > 20:
                    x = x / 100
                return x.sin()
        """,
    )
    culprit = cli("explain", "net.py", "--target", QUICK, "--repeats", "1").result["culprit"]
    assert (culprit["blame"], culprit["source"]) == ("model", "net.py:9: if x.abs().max() > 20:")
    assert culprit["reproducer"] is None
