"""A pass is reused only while nothing that it depends on has changed."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import FIXED, MISBEHAVING, NET, QUICK, python, write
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


def test_each_change_or_option_runs_the_case_again(resumed):
    changes = {
        "a neighbour": lambda: write("helper.py", "FACTOR = 2.0"),
        "weights that the model reads": lambda: save_file({"bias": np.ones(5, np.float32)}, "bias.safetensors"),
        "inputs": lambda: np.save("x.npy", np.random.rand(1, 3, 6, 8)),
        "a file loaded by path": lambda: write("by_path.py", "def finish(x): return x.flip(0).flip(0)"),
        "another checkout": lambda: sys.path.insert(0, os.path.abspath("second")),
        "a damaged record": lambda: next(Path("out").rglob("result.json")).write_text("{"),
    }
    for name, change in changes.items():
        change()
        assert [resumed(), resumed()] == [False, True], name
    assert [resumed("--rtol=1e-5"), resumed("--rtol=1e-5"), resumed("--rtol=1e-5", "--force")] == [False, True, False]


def test_an_upgrade_of_any_package_runs_a_catalogues_model_again(cli, monkeypatch):
    Path("site/anything-1.0.dist-info").mkdir(parents=True)
    Path("site/anything-1.0.dist-info/METADATA").write_text("Name: anything\nVersion: 1.0")
    monkeypatch.syspath_prepend("site")
    command = ("run", "custom/CubeConv", "--target", QUICK)
    assert [cli(*command).result["cached"] for _ in range(2)] == [False, True]
    Path("site/anything-1.0.dist-info").rename("site/anything-2.0.dist-info")
    assert not cli(*command).result["cached"]


@pytest.mark.parametrize(
    "read",
    ["os.environ.get('FAST')", "os.path.exists('fast')", "safetensors.numpy.load_file('speed.safetensors')['x'].any()"],
)
def test_what_only_the_export_reads_runs_the_case_again(cli, monkeypatch, read):
    source = f"""
        import os, safetensors.numpy
        class Switch(Net):
            def forward(self, x):
                return x.cos() if torch.onnx.is_in_onnx_export() and {read} else x.sin()
    """
    write("net.py", NET, source)
    save_file({"x": np.zeros(1)}, "speed.safetensors")
    command = ("run", "net.py:Switch", "--target", QUICK)
    assert [cli(*command).result["cached"] for _ in range(2)] == [False, True]
    if "environ" in read:
        monkeypatch.setenv("FAST", "1")
    Path("fast").touch()
    save_file({"x": np.ones(1)}, "speed.safetensors")
    assert cli(*command).result["status"] == "mismatch"


def test_a_variable_runs_a_catalogues_model_again_unless_it_only_names_the_terminal(cli, monkeypatch):
    command = ("run", "custom/CubeConv", "--target", QUICK)
    cli(*command)
    monkeypatch.setenv("SSH_TTY", "another")
    assert cli(*command).result["cached"]
    monkeypatch.setenv("SOME_CONVERTERS_SWITCH", "1")
    assert not cli(*command).result["cached"]


def test_a_model_of_several_files_resumes_in_another_process():
    write("net.py", "import a, b, c", NET)
    for name in "abc":
        write(f"{name}.py")
    command = ("-m", "converter_tests", "run", "net.py", "--target", QUICK)
    assert [python(*command, PYTHONHASHSEED=seed).result["cached"] for seed in "12"] == [False, True]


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


def test_no_later_run_takes_away_a_kept_file_with_the_models_own_weights(cli):
    write("a.py", FIXED, "def other():\n    torch.manual_seed(6)\n    return Net()\nmodel = fixed")
    command = ("run", "a.py:model", "--target", QUICK)
    first = Path(cli(*command, "--keep").result["artifact"])
    files = {path: path.read_bytes() for path in first.parent.glob("model.*")}
    assert cli(*command, "--keep").result["artifact"] == str(first)
    write("a.py", Path("a.py").read_text(), "\nmodel = other")
    second = cli(*command, "--keep")
    assert (second.result["artifact"] != str(first), "do not ship" in second.text) == (True, False)
    assert "do not ship" in cli(*command, "--keep", "--weights", "conditioned").text
    assert cli(*command, "--force").result["artifact"] is None
    assert {path: path.read_bytes() for path in files} == files != {}
    assert len(list(Path("out/kept").iterdir())) == 3
