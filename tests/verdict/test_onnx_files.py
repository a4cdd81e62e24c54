"""`verify` on ONNX files in the forms that other tools write."""

import hashlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from conftest import codes, finding, write
from exported_files import build, calibration, onnx_file
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.quantization import QuantFormat, QuantType, quantize_dynamic, quantize_static
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.float16 import convert_float_to_float16

import converter_tests
from converter_tests.reports.messages import named_figure
from converter_tests.targets.formats.onnx import IndexedModel
from converter_tests.targets.formats.onnx_graph import read_graph
from converter_tests.targets.runtimes.onnx_cpu import _saturates_here

pytest_plugins = ["running"]
pytestmark = pytest.mark.usefixtures("in_process")

MODELS = """
class Rows(nn.Sequential):
    custom_input_shape = (4, 64)

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 40))

class Tokens(Rows):
    custom_input_shape = (1, 4, 64)

class Normed(Tokens):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(40) + 0.5)

    def forward(self, x):
        y = self[4](self[2](self[0](x)))
        return y / (y.pow(2).mean(-1, keepdim=True) + 1e-6).sqrt() * self.gain

class Large(nn.Linear):
    custom_input_shape = (4, 64)

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(64, 40)
        self.weight.data = self.weight.data.sign() * (0.8 + 0.2 * torch.rand(40, 64))

class Decoder(nn.Conv2d):
    custom_input_shape = (1, 3, 8, 8)

    def __init__(self):
        super().__init__(3, 6, 3)

    def forward(self, x):
        shares = super().forward(x).flatten(2).sigmoid()
        return torch.cat([shares[:, :2] * 2 - 1, (shares[:, 2:4] * 2) ** 2, shares[:, 4:]], 1)

class Embedded(nn.Sequential):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Embedding(50, 64), nn.Linear(64, 40))

    def example_inputs(self):
        return (torch.arange(0, 50, 3)[None],)

class Recurrent(nn.LSTM):
    custom_input_shape = (5, 1, 16)

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(16, 16)

    def forward(self, x):
        return super().forward(x)[0]

class Table(nn.Embedding):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(50, 64)

    def example_inputs(self):
        return (torch.arange(0, 50, 3)[None],)
"""


def export(name, opset=17):
    onnx_file(MODELS, f"{name}()", opset)
    return build(MODELS, f"{name}()")[0]


def static(name, form=QuantFormat.QDQ, **options):
    feeds = iter(calibration(export(name).custom_input_shape, "x"))
    quantize_static("float.onnx", "file.onnx", SimpleNamespace(get_next=lambda: next(feeds, None)), form, **options)


def dynamic(name, **options):
    export(name)
    quantize_dynamic("float.onnx", "file.onnx", **options)


def blockwise(name, **options):
    export(name, opset=21 if options else 17)
    tool = MatMulNBitsQuantizer(onnx.load("float.onnx"), block_size=32, **options)
    tool.process()
    onnx.save(tool.model.model, "file.onnx")


def optimise(source="file.onnx", level="ALL"):
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, f"ORT_ENABLE_{level}")
    settings.optimized_model_filepath = "optimised.onnx"
    onnxruntime.InferenceSession(source, settings)
    Path("optimised.onnx").replace("file.onnx")


def fused_dynamic(name):
    dynamic(name)
    optimise()


def in_a_branch(name):
    dynamic(name)
    model = onnx.load("file.onnx")
    (output,) = model.graph.output
    body = helper.make_graph(model.graph.node, "body", [], [output])
    zeros = helper.make_node("Constant", [], ["zeros"], value=numpy_helper.from_array(np.zeros((1, 4, 40), "f")))
    other = helper.make_graph([zeros], "other", [], [helper.make_tensor_value_info("zeros", TensorProto.FLOAT, None)])
    del model.graph.node[:], model.graph.value_info[:]
    model.graph.initializer.append(numpy_helper.from_array(np.array(True), "always"))
    model.graph.node.append(helper.make_node("If", ["always"], ["y"], then_branch=body, else_branch=other))
    output.name = "y"
    onnx.save(model, "file.onnx")


FORMS = {
    "QGemm": ("Rows", lambda name: static(name, QuantFormat.QOperator, activation_type=QuantType.QUInt8), 4),
    "MatMulNBits": ("Tokens", blockwise, 2),
    "DequantizeLinear": ("Tokens", lambda name: blockwise(name, quant_format=QuantFormat.QDQ), 1),
    "GatherBlockQuantized": ("Table", lambda name: blockwise(name, op_types_to_quantize=("Gather",)), 2),
    "DynamicQuantizeMatMul": ("Tokens", fused_dynamic, 2),
    "MatMulInteger": ("Tokens", in_a_branch, None),
}


def verify(cli, name, *flags):
    return cli("verify", f"a.py:{name}", "file.onnx", *flags).result


@pytest.mark.parametrize("kind", FORMS)
def test_scales_that_are_8_percent_off_are_found_in_each_form(cli, kind):
    name, make, position = FORMS[kind]
    make(name)
    sound = verify(cli, name, "--min-snr=6")
    assert (sound["status"], [code for code in codes(sound) if code.startswith("weights-")]) == ("pass", [])
    file = IndexedModel(Path("file.onnx"))
    node = [node for node in file.nodes if node.op_type == kind][-1]
    scale = node.input[position] if position else node.input[1].replace("_quantized", "_scale")
    file.stored[scale].CopyFrom(numpy_helper.from_array(np.asarray(file.array(scale) * np.float32(1.08)), scale))
    onnx.save(file.model, "file.onnx")
    assert "weights-rescaled" in codes(verify(cli, name))


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("symmetric", [False, True])
def test_packed_weights_are_read_as_the_runtime_reads_them(bits, symmetric):
    blockwise("Tokens", bits=bits, is_symmetric=symmetric)
    x = np.random.default_rng(0).normal(size=(1, 4, 64)).astype("f")
    model, _ = build(MODELS, "Tokens()")
    for layer, weights in zip(list(model)[::2], read_graph(Path("file.onnx")).stored_weights(), strict=True):
        layer.weight.data = torch.from_numpy(weights.rows)
    (actual,) = onnxruntime.InferenceSession("file.onnx").run(None, {"x": x})
    assert np.allclose(model(torch.from_numpy(x)).detach(), actual, atol=1e-5)


def test_weights_that_cannot_be_read_are_reported(cli):
    dynamic("Recurrent")
    result = verify(cli, "Recurrent")
    assert result["status"] == "pass"
    assert "weights-unread" in codes(result)


def test_a_missing_zero_point_has_the_type_of_the_tensor(cli):
    static("Rows", extra_options={"ActivationSymmetric": True})
    model = onnx.load("file.onnx")
    for node in model.graph.node:
        if node.op_type == "DequantizeLinear":
            del node.input[2:]
    onnx.save(model, "file.onnx")
    assert verify(cli, "Rows")["status"] == "pass"


def test_quantization_inside_a_local_function_is_seen(cli):
    dynamic("Tokens")
    model = onnx.load("file.onnx")
    inputs = ["x", *(tensor.name for tensor in model.graph.initializer)]
    outputs = [model.graph.output[0].name]
    model.functions.append(helper.make_function("local", "Body", inputs, outputs, model.graph.node, model.opset_import))
    model.opset_import.append(helper.make_opsetid("local", 1))
    del model.graph.node[:], model.graph.value_info[:]
    model.graph.node.append(helper.make_node("Body", inputs, outputs, domain="local"))
    onnx.save(model, "file.onnx")
    result = verify(cli, "Tokens")
    assert (result["status"], result["quantization"]["precision"]) == ("pass", "int8-dynamic")
    assert not [code for code in codes(result) if code.startswith("weights-")]


@pytest.mark.parametrize("level", ["BASIC", "EXTENDED", "ALL"])
def test_a_file_saved_after_optimisation_passes(cli, level):
    export("Normed")
    optimise("float.onnx", level)
    assert verify(cli, "Normed")["status"] == "pass"


def test_an_optimised_file_with_an_unknown_operator_still_fails(cli):
    export("Normed")
    optimise("float.onnx")
    model = onnx.load("file.onnx")
    model.graph.node[-1].op_type = "Unheard"
    onnx.save(model, "file.onnx")
    assert verify(cli, "Normed")["status"] == "error"


def test_operators_that_share_a_quantized_constant_load(cli):
    write("a.py", MODELS)
    result = cli("run", "a.py:Decoder", "--weights=conditioned", "--no-probes", "--target=onnx:precision=int8").result
    assert result["status"] == "pass"


def test_the_fixed_scale_of_an_embedding_is_not_taken_for_the_next_layers(cli):
    dynamic("Embedded")
    assert verify(cli, "Embedded")["status"] == "pass"
    (weights,) = read_graph(Path("file.onnx")).stored_weights()
    assert np.abs(weights.rows - export("Embedded")[1].weight.detach().numpy()).max() <= weights.step.max()


@pytest.mark.parametrize(
    "make",
    [
        static,
        dynamic,
        lambda name: static(name, QuantFormat.QOperator, activation_type=QuantType.QUInt8),
        lambda name: static(name, extra_options={"AddQDQPairToWeight": True}),
    ],
)
def test_saturation_is_told_and_does_not_change_the_verdict(cli, make):
    make("Large")
    result = verify(cli, "Large", "--min-snr=30")
    assert result["status"] == "pass"
    assert ("products-saturate" if _saturates_here(onnxruntime.InferenceSession) else "may-saturate") in codes(result)


@pytest.mark.parametrize("options", [{"weight_type": QuantType.QUInt8}, {"reduce_range": True}])
def test_weights_that_cannot_saturate_get_no_note(cli, options):
    dynamic("Large", **options)
    assert not {"products-saturate", "may-saturate"}.intersection(codes(verify(cli, "Large")))


def test_a_file_that_saturation_ruins_here_is_no_pass(cli):
    model = torch.nn.Sequential(torch.nn.Linear(64, 2, bias=False), torch.nn.Softmax(1))
    model[0].weight.data = torch.tensor([[1.0, 1, 0, 0], [1, 0, 1, 0]]).repeat(1, 16)  # only the first row overflows
    torch.onnx.export(model, (torch.rand(1, 64),), "float.onnx", dynamo=False)
    quantize_dynamic("float.onnx", "file.onnx")
    Path("inputs").mkdir()
    for number, row in enumerate(np.random.default_rng(0).uniform(0.6, 1, (40, 1, 64))):
        np.save(f"inputs/{number}.npy", row.astype(np.float32))
    result = converter_tests.verify(model, "file.onnx", input=["inputs"], probes=False)
    assert ("saturation-costs" in codes(result)) == _saturates_here(onnxruntime.InferenceSession), result.message
    assert named_figure(result).endswith("on this processor") == ("saturation-costs" in codes(result))


def test_weights_beside_a_file_are_named_with_their_hash_and_missed_in_plain_words(cli):
    export("Large")
    onnx.save(onnx.load("float.onnx"), "file.onnx", save_as_external_data=True, location="weights.bin")
    weights = Path("weights.bin")
    beside = finding(verify(cli, "Large"), "weights-beside")
    assert beside == {"subject": weights.name, "sha256": hashlib.sha256(weights.read_bytes()).hexdigest()}
    weights.write_bytes(weights.read_bytes()[:-1])
    assert "weights.bin, which is cut short" in verify(cli, "Large")["message"]
    weights.unlink()
    assert "weights.bin, which is missing" in verify(cli, "Large")["message"]
    Path("file.onnx").write_bytes(Path("file.onnx").read_bytes().replace(b"weights.bin", b"../else.bin"))
    assert "../else.bin, which lies outside its folder" in verify(cli, "Large")["message"]


def test_the_nodes_may_stand_in_any_order_as_onnx_runtimes_float16_converter_leaves_them(cli):
    export("Large")
    onnx.save(convert_float_to_float16(onnx.load("float.onnx"), keep_io_types=True), "file.onnx")
    with pytest.raises(onnx.checker.ValidationError, match="sorted"):
        onnx.checker.check_model("file.onnx")
    assert verify(cli, "Large", "--min-snr=30")["status"] == "pass"
