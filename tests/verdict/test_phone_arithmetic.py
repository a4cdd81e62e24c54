"""Float16 and the GPU, on LiteRT's real runtimes. A software GPU will do."""

import os
import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from conftest import QUICK, ROOT, codes, finding, python, stored, write
from onnx.reference import ReferenceEvaluator

from converter_tests.core.errors import UsageError
from converter_tests.targets import rules
from converter_tests.targets.runtimes import litert_compiler

pytest_plugins = ["running"]

CASES = ROOT / "scripts" / "benchmarks" / "precision_cases.py"
FLOAT16, GPU, GPU_FP32 = (f"litert:kernels={name}" for name in ("xnnpack-fp16", "gpu", "gpu-fp32"))
NO_DRIVER = rules.why_no_vulkan({"kernels": "gpu"})
on_a_gpu = pytest.mark.skipif(bool(NO_DRIVER) and not os.environ.get("REQUIRE_VULKAN"), reason=NO_DRIVER)
BOTH = [FLOAT16, pytest.param(GPU, marks=on_a_gpu)]

RANGES = """
class Tiny(nn.Sequential):
    custom_input_shape = (2, 16)

    def __init__(self):
        super().__init__(nn.Linear(16, 32), nn.LayerNorm(32, eps=1e-12))

    def forward(self, x):
        return self[1](self[0](x) * 1e-4)

class FilledMask(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)

    def example_inputs(self):
        return torch.randn(1, 6, 8, generator=torch.Generator().manual_seed(0)), torch.tensor([[1.0, 1, 1, 1, 0, 0]])

    def hide(self, scores, mask):
        return scores.masked_fill(mask == 0, -1e9)

    def forward(self, x, mask):
        return self.hide(super().forward(x) @ x.transpose(1, 2), mask[:, None]).softmax(-1) @ x

class MultipliedMask(FilledMask):
    def hide(self, scores, mask):
        return scores + (1 - mask) * torch.finfo(torch.float32).min
"""

PARTLY = """
class _Shuffle(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.shape = shape

    def forward(self, x):
        return x.view(self.shape).transpose(1, -1).reshape(2, 32)

class Partly(nn.Module):
    custom_input_shape = (2, 16)

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(16, 32), nn.Linear(32, 32)
        self.small, self.large = _Shuffle(2, 4, 8), _Shuffle(2, 2, 2, 2, 2, 2)

    def forward(self, x):
        return self.b(self.large(self.small(self.a(x)).tanh())).sigmoid()

class Never(nn.Module):
    custom_input_shape = (2, 2, 2, 2, 2, 3)

    def forward(self, x):
        return x.cumsum(1)
"""


@pytest.fixture(autouse=True)
def in_process_on_the_cpu(request):
    if "gpu" not in request.node.name:  # a driver is loaded for good, so it gets a worker
        request.getfixturevalue("in_process")


def by_model(run):
    return {result["model"].rpartition(":")[2]: result for result in run.results}


@pytest.mark.parametrize("target", BOTH)
def test_float16_passes_what_it_can_hold_and_names_the_layer_that_it_cannot(cli, target):
    write("a.py", RANGES)
    results = by_model(
        cli("run", f"{CASES}:Quiet", f"{CASES}:LoudLayerNorm", "a.py", "--target", target, "--no-probes")
    )
    assert (results["Quiet"]["status"], results["FilledMask"]["status"]) == ("pass", "pass")
    assert 40 < results["Quiet"]["outputs"][0]["snr_db"] < 80  # float32 would give 130
    # The overflow is buried so deep that the outputs meet their budget.
    assert results["LoudLayerNorm"]["outputs"][0]["problem"] == ""
    overflow = finding(results["LoudLayerNorm"], "overflow")
    assert overflow["subject"].startswith("blocks.3.norm ") and 1e6 < overflow["value"] < 1e7
    underflow = finding(results["Tiny"], "underflow")
    assert underflow["subject"].startswith("1 ") and 1e-9 < underflow["value"] < 1e-7
    assert finding(results["MultipliedMask"], "overflow-of-constant")["value"] < -3e38


def test_an_onnx_overflow_that_the_cpu_provider_hides(cli, converted):
    model = (f"{CASES}:LoudRmsNorm", "--weights=conditioned")
    file = converted(model[0], "onnx:precision=fp16")
    assert "blocks.3.norm" in finding(stored()[0], "overflow")["subject"]
    assert "blocks.3.norm" in finding(cli("verify", *model, file).result, "overflow")["subject"]
    # ONNX's own reference agrees, and the provider left to itself does not.
    reference = ReferenceEvaluator(onnx.load(file))
    with np.errstate(all="ignore"):
        tensors = reference.run(None, {"x": np.ones((1, 5, 16), np.float32)}, intermediate=True)
    assert any(np.isinf(one).any() for one in tensors.values() if one is not None)
    assert cli("verify", *model, file, "--atol=0.02", "--no-probes").status == 1


def test_a_harmless_mask_passes_in_onnx(cli):
    write("a.py", RANGES)
    assert cli("run", "a.py:FilledMask", "--target", f"{QUICK},precision=fp16", "--no-probes").status == 0


@pytest.mark.parametrize("target", BOTH)
def test_what_never_left_float32_or_the_cpu_does_not_pass(cli, target):
    write("a.py", PARTLY)
    result = cli("run", "a.py:Never", "--target", target).result
    assert (result["status"], result["quantization"]["arithmetic"]) == ("blind", "float32")


def test_a_wrong_conversion_is_not_put_down_to_float16(cli):
    assert "in-float32-too" in cli("run", "custom/NearestUneven", "--target", FLOAT16).codes


@on_a_gpu
def test_a_mismatch_on_the_gpu_says_how_the_cpu_does_and_stands_if_the_cpu_cannot_run_the_file(cli):
    answers = {
        "custom/GroupedConv": "right-on-cpu",
        "custom/NearestUneven": "wrong-on-cpu",
        "custom/FlipAndRoll": "fails-on-cpu",
    }
    results = by_model(cli("run", *answers, "--target", GPU_FP32, "--no-probes"))
    for model, answer in answers.items():
        assert (results[model]["status"], answer in codes(results[model])) == ("mismatch", True)


@on_a_gpu
def test_refusals_are_listed_by_module_and_a_pass_on_a_gpu_is_never_resumed(cli):
    write("a.py", PARTLY)
    for _ in range(2):
        run = cli("run", "a.py:Partly", "--target", GPU_FP32)
    result, gpu = run.result, run.result["gpu"]
    assert (result["status"], result["cached"], result["outputs"][0]["relative_error"] < 1e-4) == ("pass", False, True)
    assert {(one["module"], one["op"]) for one in gpu["refused"]} == {("large", "RESHAPE"), ("large", "TRANSPOSE")}
    assert (gpu["partitions"], 0 < gpu["on_gpu"] < gpu["operators"]) == (2, True)
    assert f"GPU: {gpu['adapter']}" in run.text
    assert "partly-on-cpu" in codes(result)


@pytest.mark.parametrize("kernels", ["xnnpack-fp16", pytest.param("gpu", marks=on_a_gpu)])
def test_verify_takes_the_kernels_too(cli, converted, kernels):
    file = converted(f"{CASES}:LoudLayerNorm", "litert")
    command = ("verify", f"{CASES}:LoudLayerNorm", file, "--weights=conditioned", "--no-probes")
    result = cli(*command, "--runtime-options", f"kernels={kernels}").result
    assert "blocks.3.norm" in finding(result, "overflow")["subject"]


def test_explain_cuts_out_the_norm_and_its_reproducer_runs_in_float16(cli):
    write("a.py", RANGES)
    culprit = cli("explain", "a.py:Tiny", "--target", f"{FLOAT16},runtime=litert", "--repeats=1").result["culprit"]
    assert (culprit["module"], culprit["blame"]) == ("1", "model")
    with torch.enable_grad(), pytest.raises(AssertionError, match="the SNR is"):  # the script turns gradients off
        runpy.run_path(str(Path(culprit["reproducer"], "reproduce.py").absolute()), run_name="__main__")


def test_a_machine_that_computes_in_float32_is_refused(monkeypatch):
    monkeypatch.setattr(litert_compiler, "_FORCE_FP16", 0)
    with pytest.raises(UsageError, match="cannot compute in float16"):
        litert_compiler.LiteRtCompiler("xnnpack-fp16", 1)


def test_without_a_driver_the_message_says_what_to_install(converted):
    command = (
        "verify",
        "net.py:fixed",
        converted("net.py:fixed", "litert"),
        "--runtime-options=kernels=gpu,runtime=litert",
    )
    run = python("-m", "converter_tests", *command, VK_DRIVER_FILES="none.json", VK_ICD_FILENAMES="none.json")
    assert (run.status, "mesa-vulkan-drivers" in run.text) == (2, True)
