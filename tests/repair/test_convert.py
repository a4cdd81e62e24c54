"""`convert` and `rewrite=true`, with real converters and in real workers."""

import hashlib
import os
from pathlib import Path

import pytest
import torch
from conftest import FIXED, QUICK, finding, write
from torch import nn

from converter_tests import convert, targets
from converter_tests.core.case import ModelRef
from converter_tests.run.blacklist import find, load_blacklist
from converter_tests.sources import CUSTOM
from converter_tests.targets import rules

REWRITING = f"{QUICK},rewrite=true"
NO_DRIVER = rules.why_no_vulkan({"kernels": "gpu"})

# Both of ONNX's exporters drop the divisor without a word.
DIVISOR = """
class Net(nn.Module):
    custom_input_shape = (2, 3, 7, 9)

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv = nn.Conv2d(3, 4, 1)
        self.pool = nn.AvgPool2d(3, 2, divisor_override=2)

    def forward(self, x):
        return self.pool(self.conv(x)).tanh()
"""


def test_a_wrong_operator_is_rewritten_and_only_then_is_the_file_written(cli, monkeypatch):
    monkeypatch.setattr(targets, "BUILTIN", {name: targets.BUILTIN[name] for name in ("litert", "onnx")})
    write("net.py", DIVISOR)
    run = cli("convert", "net.py", "a/net.onnx", "--target", f"{QUICK},rewrite=false")
    assert (run.status, Path("a").exists(), "--target litert" in run.text) == (1, False, True)

    run = cli("convert", "net.py", "a/net.onnx", "--target", QUICK)
    (rewrite,) = run.result["rewrites"]
    assert (run.status, rewrite["module"], rewrite["operator"]) == (0, "pool", "avg_pool2d")
    assert rewrite["source"] == "net.py:15: return self.pool(self.conv(x)).tanh()"
    assert run.result["sha256"] == hashlib.sha256(Path("a/net.onnx").read_bytes()).hexdigest()
    assert (run.result["weights"], "untrained-weights" in run.codes) == ("untouched", True)
    assert min(run.result["latency"].values()) > 0
    assert cli("verify", "net.py", "a/net.onnx").status == 0


def test_a_file_that_exists_is_kept_unless_force_is_given_and_the_new_one_passes(cli):
    write("net.py", FIXED, "def broken(): raise ValueError")
    Path("net.onnx").write_text("mine")
    Path("setup.cfg").write_text(f"[converter_tests]\nforce = true\nweights = conditioned\ntarget = litert {QUICK}\n")
    assert cli("convert", "net.py:fixed", "net.onnx").status == 2
    assert cli("convert", "net.py:broken", "net.onnx", "--force").status == 1
    assert Path("net.onnx").read_text() == "mine"
    run = cli("convert", "net.py:fixed", "net.onnx", "--force")
    assert (run.status, run.result["target"], run.result["rewrites"]) == (0, REWRITING, [])
    assert (run.result["weights"], Path("net.onnx").stat().st_size > 100) == ("untouched", True)


@pytest.mark.parametrize(
    "arguments",
    [
        ["net.bin"],
        ["net.py/a.onnx"],
        ["a.tflite", "--target", "onnx"],
        ["a.onnx", "--target", QUICK, "--target", "onnx"],
    ],
)
def test_a_file_that_cannot_be_written_is_refused_before_the_work(cli, arguments):
    write("net.py", "raise SystemExit('it was imported')")
    run = cli("convert", "net.py", *arguments)
    assert (run.status, "imported" in run.text) == (2, False)


def test_every_blocker_is_listed_with_its_line(cli):
    write(
        "net.py",
        """
        class Net(nn.Module):
            custom_input_shape = (2, 5)

            def forward(self, x):
                y = torch.special.i1(x.tanh())
                return y + torch.special.bessel_j0(x)
        """,
    )
    result = cli("run", "net.py", "--target", REWRITING).result
    blockers = [one["data"] for one in result["findings"] if one["code"] == "blocker"]
    assert [(one["operator"], one["source"].split(":")[1]) for one in blockers] == [
        ("special_i1", "9"),
        ("special_bessel_j0", "10"),
    ]


def test_a_decision_in_python_is_not_frozen_by_a_rewrite(cli):
    write("net.py", DIVISOR.replace("return self", "x = x / 100 if x.abs().max() > 20 else x\n        return self"))
    run = cli("run", "net.py", "--target", REWRITING)
    assert (run.status, "net.py:15" in finding(run.result, "not-exported")["error"]) == (1, True)


PLANTED = """
from converter_tests.repair.rewrite.calls import StepCall
from converter_tests.repair.rewrite.methods.table import form

@form("a planted fault", "avg_pool2d")
def planted(x, size, stride, *rest):
    return F.avg_pool2d(x, size, stride) * 4.5 * {factor}

if {is_unproven}:
    StepCall.equals = lambda *_: True
"""


@pytest.mark.parametrize(
    ("factor", "is_unproven", "status", "methods"),
    [
        (1, False, "pass", ["a planted fault"]),
        (1.01, False, "pass", ["a matrix for each axis"]),
        (1.01, True, "mismatch", None),
    ],
)
def test_a_wrong_rewrite_is_refused_by_its_proof_and_by_the_comparison(cli, factor, is_unproven, status, methods):
    write("net.py", DIVISOR, PLANTED.format(factor=factor, is_unproven=is_unproven))
    result = cli("run", "net.py", "--target", REWRITING).result
    assert result["status"] == status
    assert [one["method"] for one in result["rewrites"]] == (methods or ["a planted fault"])


def test_a_dynamic_axis_stays_dynamic_or_the_rewrite_is_refused(cli):
    write("net.py", DIVISOR)
    assert cli("run", "net.py", "--target", f"{REWRITING},dynamic=[0]").result["file_inputs"][0]["shape"][0] == -1
    run = cli("run", "net.py", "--target", f"{REWRITING},dynamic=[3]")
    assert (run.status, "freeze" in finding(run.result, "blocker")["reason"]) == (1, True)


def test_operators_that_fail_only_together_are_mended(cli):
    run = cli("run", "custom/OneMinusPermuted", "--target", "litert:rewrite=true")
    assert (run.status, [one["operator"] for one in run.result["rewrites"]]) == (0, ["rsub"])


def test_a_conversion_that_is_killed_for_memory_is_not_rewritten(cli):
    write("net.py", DIVISOR, "import os\ntorch.onnx.export = lambda *_, **__: os.kill(os.getpid(), 9)")
    result = cli("run", "net.py", "--target", REWRITING).result
    assert (result["status"], result["stage"], result["rewrites"]) == ("crash", "convert", [])
    assert "conversions of operators" not in Path(result["log"]).read_text()


def test_a_search_that_runs_out_of_time_says_so(cli):
    write("net.py", DIVISOR, PLANTED.format(factor=1.01, is_unproven=True))
    assert "rewriting-unfinished" in cli("run", "net.py", "--target", REWRITING, "--budget", "0").codes


@pytest.mark.skipif(bool(NO_DRIVER) and not os.environ.get("REQUIRE_VULKAN"), reason=NO_DRIVER)
def test_what_the_gpu_refuses_is_rewritten_or_named(cli):
    net = """
    class Net(nn.Module):
        def example_inputs(self):
            return torch.linspace(-1, 1, 6).reshape(2, 3), torch.arange(4, dtype=torch.int32)

        def forward(self, x, n):
            return x.tanh()[:, None].expand(2, 4, 3), n.bitwise_xor(3)
    """
    write("net.py", net)
    result = cli("run", "net.py", "--target", "litert:kernels=gpu-fp32,rewrite=true", "--no-probes").result
    assert (result["status"], [one["operator"] for one in result["rewrites"]]) == ("pass", ["expand"])
    assert finding(result, "left-on-cpu")["operator"] == "bitwise_xor"


SLOW = """
from converter_tests.repair import latency

times = iter([{file_ms}, 10.0])
latency._milliseconds = lambda call: next(times)
"""


@pytest.mark.parametrize(("file_ms", "is_slow"), [(29.0, False), (31.0, True)])
def test_a_file_that_is_much_slower_than_pytorch_says_so(cli, file_ms, is_slow):
    write("net.py", FIXED, SLOW.format(file_ms=file_ms))
    run = cli("convert", "net.py:fixed", "net.onnx", "--target", QUICK)
    assert (run.status, "slow-file" in run.codes) == (0, is_slow)


def test_the_blacklist_of_a_converter_as_it_is_skips_nothing_once_it_rewrites():
    model = ModelRef("custom/AvgPoolDivisor", CUSTOM)
    found = [find(load_blacklist(), model, targets.resolve(text)) for text in ("onnx", "onnx:rewrite=true")]
    assert [entry is None for entry in found] == [False, True]


def test_the_api_writes_a_file_or_raises():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Conv2d(2, 3, 1), nn.AvgPool2d(2, divisor_override=3)).eval(), torch.randn(1, 2, 4, 6)
    with pytest.raises(AssertionError, match="mismatch"):
        convert(model, "a.onnx", x, target=f"{QUICK},rewrite=false")
    result = convert(model, "a.onnx", x, target=QUICK)
    assert (Path(result.artifact), result.rewrites[0].module) == (Path("a.onnx").absolute(), "1")
    assert len(list(Path("out/check").iterdir())) == 1  # only the failure's files stay
    with pytest.raises(ValueError, match="exists"):
        convert(model, "a.onnx", x)
