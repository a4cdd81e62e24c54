"""A pass is reused only while nothing that it depends on has changed."""

from pathlib import Path

import numpy as np
import pytest
from conftest import MISBEHAVING, NET, QUICK, write
from safetensors.numpy import save_file

from converter_tests.core.files import sha256


@pytest.fixture
def resumed(cli):
    write("helper.py", "FACTOR = 1.0")
    save_file({"bias": np.zeros(5, np.float32)}, "bias.safetensors")
    np.save("x.npy", np.random.rand(1, 3, 6, 8))
    write("library.py", "VERSION = 1")
    write("bad.py", MISBEHAVING.replace("self.model = model", "self.model = model; import library"))
    write(
        "net.py",
        NET,
        """
        import helper, safetensors.torch
        def make():
            net = Net()
            net.head.bias.data = safetensors.torch.load_file("bias.safetensors")["bias"] * helper.FACTOR
            return net
        """,
    )

    def run(*flags):
        result = cli("run", "net.py:make", "--target", "bad.py:Bad", "--input", "x.npy", *flags).result
        assert result["status"] == "pass"
        return result["cached"]

    assert [run(), run()] == [False, True]
    return run


@pytest.mark.parametrize(
    "change",
    [
        lambda: write("helper.py", "FACTOR = 2.0"),
        lambda: save_file({"bias": np.ones(5, np.float32)}, "bias.safetensors"),
        lambda: np.save("x.npy", np.random.rand(1, 3, 6, 8)),
        lambda: write("bad.py", MISBEHAVING),
        lambda: write("library.py", "VERSION = 2"),
        lambda: next(Path("out").rglob("result.json")).write_text("{"),
    ],
    ids=["a neighbour", "weights that the model reads", "inputs", "the converter", "its library", "a damaged record"],
)
def test_a_change_runs_the_case_again(resumed, change):
    change()
    assert [resumed(), resumed()] == [False, True]


def test_options_and_force_run_the_case_again(resumed):
    assert [resumed("--rtol=1e-5"), resumed("--rtol=1e-5"), resumed("--rtol=1e-5", "--force")] == [False, True, False]


def test_a_failure_or_a_flaky_case_always_runs_again(cli):
    write("bad.py", MISBEHAVING)
    Path("blacklist.yaml").write_text("- {pattern: RmsNorm, flaky: true}")
    for _ in range(2):
        assert not cli("run", "custom/CubeConv", "--target", "bad.py:Bad:how=zeros").result["cached"]
        assert not cli("run", "custom/RmsNorm", "--target", "bad.py:Bad").result["cached"]


def test_a_pass_leaves_no_file_unless_kept_and_then_the_very_one(cli):
    command = ("run", "custom/CubeConv", "--target", QUICK)
    assert cli(*command).result["artifact"] is None
    assert not list(Path("out").rglob("*.onnx"))
    kept = cli(*command, "--keep").result
    assert (kept["cached"], kept["sha256"]) == (False, sha256(Path(kept["artifact"])))
    assert cli(*command, "--keep").result["cached"]
    Path(kept["artifact"]).write_text("something else")
    assert not cli(*command, "--keep").result["cached"]
