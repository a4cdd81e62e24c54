from pathlib import Path

import pytest
import torch
from conftest import QUICK

from converter_tests.targets.formats.tflite import read_flatbuffer, serialise

pytest_plugins = ["running"]
pytestmark = pytest.mark.usefixtures("in_process")


@pytest.mark.parametrize("target", ["litert", "litert:layout=nchw", f"{QUICK},dynamic=[0]"])
def test_a_sound_file_passes_and_is_left_alone_and_a_truncated_one_fails(cli, converted, target):
    file = converted("net.py:fixed", target)
    assert cli("verify", "net.py:fixed", file).result["artifact"] == str(file.absolute())
    assert cli("verify", "net.py:fixed", file).status == 0
    file.write_bytes(file.read_bytes()[:600])
    run = cli("verify", "net.py:fixed", file)
    assert (run.status, "truncated" in run.text) == (1, True)


def test_weights_that_change_between_builds_need_a_checkpoint(cli, converted, in_workers):
    file = converted("net.py:fixed", QUICK)
    for model in ("net.py:Net", "net.py:ready"):
        run = cli("verify", model, file)
        assert (run.status, "--checkpoint" in run.text) == (2, True)
    namespace = {}
    exec(Path("net.py").read_text(), namespace)
    torch.save(namespace["fixed"]().state_dict(), "right.pt")
    torch.save(namespace["Net"]().state_dict(), "wrong.pt")
    assert cli("verify", "net.py:Net", file, "--checkpoint", "right.pt").status == 0
    assert cli("verify", "net.py:Net", file, "--checkpoint", "wrong.pt").result["status"] == "mismatch"


def test_an_open_layout_is_asked_for_and_never_guessed(cli, converted):
    command = ("verify", "custom/CubeConv", converted("custom/CubeConv", "litert"), "--weights", "conditioned")
    run = cli(*command)
    assert (run.status, "--layout" in run.text) == (2, True)
    assert [cli(*command, "--layout", layout).status for layout in ("nhwc", "nchw", "nhwc,nchw")] == [0, 1, 1]


def test_a_file_without_signatures_or_telling_names(cli, converted):
    file = converted("custom/TwinInputs", "litert")
    graph = read_flatbuffer(file)
    graph.model.signatureDefs = []
    for index, tensor in enumerate(graph.main.tensors):
        tensor.name = f"t{index}".encode()
    file.write_bytes(serialise(graph.model))
    command = ("verify", "custom/TwinInputs", file)
    assert "--input-order" in cli(*command).text
    assert "--output-order" in cli(*command, "--input-order", "0,1,2").text
    assert [
        cli(*command, "--input-order", "0,1,2", "--output-order", order).status for order in ("0,1,2", "1,0,2")
    ] == [0, 1]


def test_a_dynamic_batch_in_a_tflite_file(cli, converted):
    file = converted("custom/ExactGelu", "litert")
    graph = read_flatbuffer(file)
    graph.model.signatureDefs = []
    for tensor in graph.main.tensors:
        tensor.shapeSignature = [-1, 24]
    file.write_bytes(serialise(graph.model))
    run = cli("verify", "custom/ExactGelu", file, "--input-shape", "5x24")
    assert (run.status, run.result["outputs"][0]["shape"]) == (0, [5, 24])
    assert "takes (-1, 24)" in cli("verify", "custom/ExactGelu", file, "--input-shape", "5x25").text
