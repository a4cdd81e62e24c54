"""A pass is reused only while nothing that it depends on has changed."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import MISBEHAVING, NET, QUICK, write
from safetensors.numpy import save_file

from converter_tests.core.files import sha256


@pytest.fixture
def resumed(cli, monkeypatch):
    write("helper.py", "FACTOR = 1.0")
    save_file({"bias": np.zeros(5, np.float32)}, "bias.safetensors")
    np.save("x.npy", np.random.rand(1, 3, 6, 8))
    write("by_path.py", "def finish(x): return x")
    write("first/library.py", "GAIN = 1")
    write("second/library.py", "GAIN = 2")
    monkeypatch.syspath_prepend("first")
    Path("site").mkdir()
    monkeypatch.syspath_prepend("site")
    write(
        "net.py",
        NET,
        """
        import runpy
        import helper, library, safetensors.torch
        def make():
            net, finish = Net(), runpy.run_path("by_path.py")["finish"]
            net.register_forward_hook(lambda module, inputs, output: finish(output) * library.GAIN)
            net.head.bias.data = safetensors.torch.load_file("bias.safetensors")["bias"] * helper.FACTOR
            return net
        """,
    )

    def run(*flags):
        result = cli("run", "net.py:make", "--target", QUICK, "--input", "x.npy", *flags).result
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
        lambda: write("by_path.py", "def finish(x): return x.clone()"),
        lambda: sys.path.insert(0, os.path.abspath("second")),
        lambda: write("site/anything-2.0.dist-info/METADATA"),
        lambda: next(Path("out").rglob("result.json")).write_text("{"),
    ],
    ids=[
        "a neighbour",
        "weights that the model reads",
        "inputs",
        "a file loaded by path",
        "another checkout",
        "any package",
        "a damaged record",
    ],
)
def test_a_change_runs_the_case_again(resumed, change):
    change()
    assert [resumed(), resumed()] == [False, True]


def test_options_and_force_run_the_case_again(resumed):
    assert [resumed("--rtol=1e-5"), resumed("--rtol=1e-5"), resumed("--rtol=1e-5", "--force")] == [False, True, False]


def test_a_users_converter_runs_every_time(cli):
    write("bad.py", MISBEHAVING)
    runs = [cli("run", "custom/CubeConv", "--target", "bad.py:Bad").result for _ in range(2)]
    assert [(result["status"], result["cached"]) for result in runs] == [("pass", False)] * 2


def test_a_listing_of_users_code_is_never_taken_from_an_earlier_run(cli, monkeypatch):
    write("net.py", NET, "import os\nif os.environ.get('FULL'):\n    class More(Net): pass")
    assert "More" not in cli("list", "net.py").text
    monkeypatch.setenv("FULL", "1")
    assert "net.py:More" in cli("list", "net.py").text


def test_force_does_not_trust_a_catalogues_cached_listing(cli):
    cli("list", "resnet18")
    listing = Path("out/.listings/torchvision.json")
    listing.write_text(listing.read_text().replace('"squeezenet1_1"', '"lost"'))
    Path("blacklist.yaml").write_text("- .*")
    run = cli("run", "torchvision/squeezenet*", "--target", QUICK, "--force")
    assert [result["model"] for result in run.results] == ["torchvision/squeezenet1_0", "torchvision/squeezenet1_1"]


def test_a_failure_or_a_flaky_case_always_runs_again(cli):
    write("bad.py", MISBEHAVING)
    Path("blacklist.yaml").write_text("- {pattern: RmsNorm, flaky: true}")
    for _ in range(2):
        assert not cli("run", "custom/CubeConv", "--target", "bad.py:Bad:how=zeros").result["cached"]
        assert not cli("run", "custom/RmsNorm", "--target", QUICK).result["cached"]


def test_a_pass_leaves_no_file_unless_kept_and_then_the_very_one(cli):
    command = ("run", "custom/CubeConv", "--target", QUICK)
    assert cli(*command).result["artifact"] is None
    assert not list(Path("out").rglob("*.onnx"))
    kept = cli(*command, "--keep").result
    assert (kept["cached"], kept["sha256"]) == (False, sha256(Path(kept["artifact"])))
    assert cli(*command, "--keep").result["cached"]
    Path(kept["artifact"]).write_text("something else")
    assert not cli(*command, "--keep").result["cached"]
