"""How cases share GPUs. None is needed here."""

import pytest
from conftest import python, write

from converter_tests import targets
from converter_tests.core import resources
from converter_tests.run.pool import Pool, WorkerTask


def test_a_gpu_serves_one_case_at_a_time(monkeypatch):
    monkeypatch.setattr(resources, "gpus", lambda: ["2", "5"])
    counts = []
    with Pool(jobs=4, memory_gib=1000, on_tick=lambda running: counts.append(len(running))) as pool:
        for _ in range(4):
            pool.submit(WorkerTask("os:getenv", "CUDA_VISIBLE_DEVICES", 60, gpu=True))
        assert {outcome.value for outcome in pool} == {"2", "5"}
    assert max(counts) == 2


@pytest.mark.parametrize(
    ("target", "needed"), [("tensorrt", True), ("onnx:providers=[cuda,cpu]", True), ("onnx", False), ("litert", False)]
)
def test_which_targets_ask_for_a_gpu(target, needed):
    assert targets.needs_gpu(targets.resolve(target, must_be_installed=False)) == needed


def test_the_fork_server_asks_about_cuda_without_starting_it():
    write("asks.py", "ANSWER = torch.cuda._nvml_based_avail()")
    program = """
from converter_tests.run.pool import Pool, WorkerTask
with Pool(["asks"], jobs=1) as pool:
    pool.submit(WorkerTask("builtins:eval", "__import__('sys').modules['asks'].ANSWER", 60))
    print(next(iter(pool)).value)
"""
    assert python("-c", program).text == "True\n"
