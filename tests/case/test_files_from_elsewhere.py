"""Files as people have them: with integer ends, with bounded sizes, uncalibrated, or in another memory order."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from conftest import finding, write
from onnxruntime import quantization

pytest_plugins = ["running"]
pytestmark = pytest.mark.usefixtures("in_process")

CNN = """
class Cnn(nn.Module):
    custom_input_shape = (1, 3, 12, 16)

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 8, 3, 2, 1), nn.ReLU())
        self.head = nn.Linear(8 * 6 * 8, 64)

    def forward(self, image):
        return self.head(self.body(image).flatten(1))
"""
PICTURES = list(torch.rand(8, 1, 3, 12, 16, generator=torch.Generator().manual_seed(1)))


@pytest.fixture
def cnn():
    names = {}
    exec(write("cnn.py", CNN).read_text(), names)
    Path("inputs").mkdir()
    for number, picture in enumerate(PICTURES):
        np.save(f"inputs/{number}.npy", picture.numpy())
    return names["Cnn"]().eval()


def verify(cli, file):
    return cli("verify", "cnn.py:Cnn", file, "--input", "inputs", "--min-snr", "15")


def quantized_onnx(model, form, pictures=PICTURES):
    class Reader(quantization.CalibrationDataReader):
        feeds = ({"x": picture.numpy()} for picture in pictures)

        def get_next(self):
            return next(self.feeds, None)

    torch.onnx.export(model, (PICTURES[0],), "file.onnx", dynamo=False, input_names=["x"])
    kind = quantization.QuantType.QUInt8
    quantization.quantize_static("file.onnx", "file.onnx", Reader(), form, activation_type=kind, weight_type=kind)
    return onnx.load("file.onnx")


@pytest.mark.parametrize("form", list(quantization.QuantFormat))
def test_an_onnx_file_with_integers_at_both_ends(cli, cnn, form):
    model = quantized_onnx(cnn, form)
    graph = model.graph
    first = next(node for node in graph.node if node.input[0] == "x")
    last = next(node for node in graph.node if node.output[0] == graph.output[0].name)
    for end, name, node in ((graph.input[0], first.output[0], first), (graph.output[0], last.input[0], last)):
        end.name = name
        end.type.tensor_type.elem_type = onnx.TensorProto.UINT8
        graph.node.remove(node)
    onnx.save(model, "file.onnx")
    run = verify(cli, "file.onnx")
    assert run.status == 0
    assert run.result["file_inputs"][0]["scale"] == pytest.approx(1 / 255, rel=0.01)
    assert run.result["file_outputs"][0]["zero_point"] > 0


def test_a_file_that_was_calibrated_on_other_data(cli, cnn):
    quantized_onnx(cnn, quantization.QuantFormat.QDQ, [255 * picture for picture in PICTURES])
    run = verify(cli, "file.onnx")
    assert (run.status, round(finding(run.result, "calibrated-elsewhere")["high"])) == (1, 255)


def save(model, example, delegated=False, integer_ends=False, **options):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge
    from executorch.exir.passes.quantize_io_pass import QuantizeInputs, QuantizeOutputs

    program = torch.export.export(model, (example,), **options)
    edge = to_edge(program)
    if integer_ends:
        edge = edge.transform([QuantizeInputs(edge, [0]), QuantizeOutputs(edge, [0])])
    edge = edge.to_backend(XnnpackPartitioner()) if delegated else edge
    Path("file.pte").write_bytes(edge.to_executorch().buffer)
    return "file.pte"


def quantized(model, pictures=PICTURES, **config):
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    quantizer = xnnpack_quantizer.XNNPACKQuantizer()
    # To look for batch norms, it would export a dozen small models.
    quantizer.SUPPORTED_PATTERNS = [pattern for pattern in quantizer.SUPPORTED_PATTERNS if "_bn" not in pattern.name]
    quantizer.set_global(xnnpack_quantizer.get_symmetric_quantization_config(**config))
    observed = prepare_pt2e(torch.export.export(model, (PICTURES[0],)).module(), quantizer)
    for picture in pictures:
        observed(picture)
    return convert_pt2e(observed)


def test_a_pte_file_with_integers_at_both_ends(cli, cnn):
    run = verify(cli, save(quantized(cnn), PICTURES[0], delegated=True, integer_ends=True))
    assert (run.status, run.result["quantization"]["precision"], "no-float-file" in run.codes) == (0, "int8", True)
    assert [(one["dtype"], one["zero_point"]) for one in run.result["file_inputs"]] == [("int8", -128)]


def test_the_weights_of_a_quantized_pte_file_are_compared(cli, cnn):
    sound = verify(cli, save(quantized(cnn, is_per_channel=True), PICTURES[0], delegated=True))
    assert (sound.status, {"weights-unread", "weights-unmatched"} & set(sound.codes)) == (0, set())
    cnn.body[2].weight.data *= 1.1
    run = verify(cli, save(quantized(cnn, is_per_channel=True), PICTURES[0], delegated=True))
    assert finding(run.result, "weights-rescaled")["subject"].startswith("body.2")


def test_a_pte_file_that_was_never_calibrated(cli, cnn):
    run = verify(cli, save(quantized(cnn, pictures=[]), PICTURES[0], delegated=True))
    assert (run.result["status"], "never-calibrated" in run.codes) == ("mismatch", True)


def test_a_pte_file_is_run_at_sizes_up_to_its_bound(cli, cnn):
    shapes = ({0: torch.export.Dim("batch", max=6)},)
    run = verify(cli, save(cnn, torch.cat(PICTURES[:2]), dynamic_shapes=shapes))
    sizes = [probe.rpartition(" ")[2] for probe in run.result["probes"] if "has size" in probe]
    assert (run.status, sizes, "only-largest-size" in run.codes) == (0, ["2", "6"], False)
    too_large = cli("verify", "cnn.py:Cnn", "file.pte", "--input-shape", "7x3x12x16")
    assert (too_large.status, "at most (6, 3, 12, 16)" in too_large.text) == (2, True)


def test_a_mask_of_a_pte_file_shrinks_with_its_input(cli):
    from executorch.exir import to_edge

    source = """
    class Net(nn.Module):
        def example_inputs(self):
            return torch.rand(1, 12), torch.ones(1, 12)

        def forward(self, x, mask):
            return x * mask / 12

    class Wrong(Net):
        def forward(self, x, mask):
            return x * mask / x.shape[1]
    """
    names = {}
    exec(write("net.py", source).read_text(), names)
    model, axes = names["Wrong"](), {1: torch.export.Dim("length", min=2, max=12)}
    program = torch.export.export(model, model.example_inputs(), dynamic_shapes=(axes, axes))
    Path("file.pte").write_bytes(to_edge(program).to_executorch().buffer)
    run = cli("verify", "net.py:Net", "file.pte")
    assert (run.result["status"], "axis 1 of `x`, `mask`" in run.result["message"]) == ("mismatch", True)


def test_a_pte_file_that_reads_its_input_channels_last_says_so(cli, cnn):
    run = verify(cli, save(cnn, PICTURES[0].contiguous(memory_format=torch.channels_last)))
    assert (run.status, finding(run.result, "memory-order")["order"]) == (0, ["0", "2", "3", "1"])
    assert "NCHW" not in run.text
