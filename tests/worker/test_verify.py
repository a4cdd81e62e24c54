import json
import shutil
from pathlib import Path

import faults
import numpy as np
import pytest
import torch
from ai_edge_litert import schema_py_generated as schema
from ai_edge_quantizer import recipe
from conftest import NET, QUICK, write

from converter_tests.targets.formats.tflite import read_graph, serialise

FIXED = NET + "\ndef fixed():\n    torch.manual_seed(5)\n    return Net()\nready = Net()"


@pytest.fixture
def converted(cli):
    write("net.py", FIXED)

    def convert(model, target, *flags):
        artifact = Path(cli("run", model, "--target", target, "--keep", *flags).result["artifact"])
        return Path(shutil.copy(artifact, f"file{artifact.suffix}"))

    return convert


@pytest.mark.parametrize("target", ["litert", "litert:layout=nchw", f"{QUICK},dynamic=[0]"])
def test_a_sound_file_passes_and_is_left_alone(cli, converted, target):
    file = converted("net.py:fixed", target)
    assert cli("verify", "net.py:fixed", file).result["artifact"] == str(file.absolute())
    assert cli("verify", "net.py:fixed", file).status == 0


def test_weights_that_change_between_builds_need_a_checkpoint(cli, converted):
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
    graph = read_graph(file)
    graph.model.signatureDefs = []
    for index, tensor in enumerate(graph.main.tensors):
        tensor.name = f"t{index}".encode()
    file.write_bytes(serialise(graph))
    command = ("verify", "custom/TwinInputs", file)
    assert "--input-order" in cli(*command).text
    assert "--output-order" in cli(*command, "--input-order", "0,1,2").text
    assert [
        cli(*command, "--input-order", "0,1,2", "--output-order", order).status for order in ("0,1,2", "1,0,2")
    ] == [0, 1]


def test_a_dynamic_batch_in_a_tflite_file(cli, converted):
    file = converted("custom/ExactGelu", "litert")
    graph = read_graph(file)
    graph.model.signatureDefs = []
    for tensor in graph.main.tensors:
        tensor.shapeSignature = [-1, 24]
    file.write_bytes(serialise(graph))
    run = cli("verify", "custom/ExactGelu", file, "--input-shape", "5x24")
    assert (run.status, run.result["outputs"][0]["shape"]) == (0, [5, 24])
    assert "takes (-1, 24)" in cli("verify", "custom/ExactGelu", file, "--input-shape", "5x25").text


@pytest.mark.parametrize("target", ["litert", QUICK])
def test_a_truncated_file(cli, converted, target):
    file = converted("net.py:fixed", target)
    file.write_bytes(file.read_bytes()[:600])
    run = cli("verify", "net.py:fixed", file)
    assert (run.status, "truncated" in run.text) == (1, True)


def test_a_quantized_file_is_recognised_and_its_scales_applied(cli, converted):
    model = ("custom/FlattenAfterConv", "--weights=conditioned")
    file = converted(model[0], "litert:precision=int8,io=int")
    result = cli("verify", *model, file).result
    assert (result["status"], result["quantization"]["precision"], result["file_inputs"][0]["dtype"]) == (
        "pass",
        "int8",
        "int8",
    )
    faults.plant(file, faults.weight_scales(lambda scales: 3 * scales), ("FULLY_CONNECTED", 0), file)
    assert "under its budget" in cli("verify", *model, file).text


def test_uint8_inputs_and_outputs(cli, converted):
    file = converted("custom/FlattenAfterConv", "litert:precision=int8")
    graph = read_graph(file)
    # The casts at both ends become requantizations from and to uint8, as TensorFlow's converter writes them.
    first, last = graph.main.operators[0], graph.main.operators[-1]
    last.opcodeIndex = first.opcodeIndex
    for outer, inner in ((first.inputs[0], first.outputs[0]), (last.outputs[0], last.inputs[0])):
        tensor, inside = graph.main.tensors[outer], graph.main.tensors[inner].quantization
        tensor.type, tensor.quantization = schema.TensorType.UINT8, schema.QuantizationParametersT()
        tensor.quantization.scale, tensor.quantization.zeroPoint = inside.scale, np.asarray(inside.zeroPoint) + 128
    file.write_bytes(serialise(graph))
    result = cli("verify", "custom/FlattenAfterConv", file, "--weights=conditioned").result
    assert (result["status"], result["file_outputs"][0]["dtype"]) == ("pass", "uint8")


def test_int16_inputs_and_outputs(cli, converted):
    Path("recipe.json").write_text(json.dumps(recipe.static_wi8_ai16()))
    file = converted("custom/FlattenAfterConv", "litert:precision=int8,recipe=recipe.json")
    result = cli("verify", "custom/FlattenAfterConv", file, "--weights=conditioned").result
    assert (result["status"], result["file_outputs"][0]["dtype"]) == ("pass", "int16")
