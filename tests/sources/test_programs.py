from pathlib import Path

import pytest
import torch
from conftest import QUICK, codes, write
from torch import nn

from converter_tests import check
from converter_tests.sources.programs import training_findings

pytest_plugins = ["running"]
pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture
def programs():
    model, example = nn.Sequential(nn.Linear(6, 4), nn.Tanh()).eval(), (torch.randn(2, 6),)
    exported, scripted = torch.export.export(model, example), torch.jit.script(model)
    torch.export.save(exported, "net.pt2")
    scripted.save("scripted.pt")
    return exported, scripted


def test_an_exported_program_brings_its_input(cli, programs):
    write("load.py", "def make(): return torch.export.load('net.pt2').module()")
    result = cli("run", "net.pt2", "--target", "onnx").result
    assert (result["status"], result["outputs"][0]["shape"]) == ("pass", [2, 4])
    assert cli("run", "load.py:make", "--input-shape", "2x6", "--target", "onnx").status == 0


def test_torchscript_as_a_file_and_alive(cli, programs):
    targets = [f"--target={target}" for target in (QUICK, "onnx", "litert")]
    results = cli("run", "scripted.pt", "--input-shape", "2x6", *targets).results
    assert [(one["status"], "unmeasured-layers" in codes(one)) for one in results] == [("pass", True)] * 3
    assert not check(programs[1], torch.randn(2, 6), target=QUICK).failed


@pytest.mark.parametrize("training", [True, False])
def test_a_program_in_training_mode_gets_a_note(training):
    program = torch.export.export(nn.BatchNorm1d(3).train(training), (torch.randn(4, 3),))
    assert [note.code for note in training_findings(program.module())] == ["exported-in-training"] * training


def test_weights_or_half_a_file_given_as_a_model(cli, programs):
    torch.save(programs[1].state_dict(), "weights.pt")
    Path("half.pt2").write_bytes(Path("net.pt2").read_bytes()[:500])
    run = cli("run", "weights.pt", "--target", QUICK)
    assert (run.status, "--checkpoint" in run.text) == (2, True)
    run = cli("run", "custom/CubeConv", "--checkpoint", "scripted.pt", "--target", QUICK)
    assert (run.status, "give it as MODEL" in run.text) == (2, True)
    run = cli("run", "half.pt2", "--target", QUICK)
    assert (run.status, "half.pt2" in run.text) == (2, True)
