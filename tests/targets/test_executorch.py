"""ExecuTorch as a target, and `verify` for the files that people make with it themselves."""

import collections
from pathlib import Path

import pytest
import torch
from conftest import finding, write
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import ExecutorchBackendConfig, to_edge, to_edge_transform_and_lower
from torch.utils import _pytree as pytree

pytest_plugins = ["running"]
pytestmark = pytest.mark.usefixtures("in_process")

MODELS = """
class Net(nn.Module):
    custom_input_shape = (2, 3, 4, 5)

    def __init__(self, sign=1):
        super().__init__()
        self.sign = sign

    def forward(self, x):
        return x.neg_().exp(), x.sin() if self.sign > 0 else x.cos()

class Counter(nn.Module):
    custom_input_shape = (2, 3)

    def __init__(self, start=0.0):
        super().__init__()
        self.register_buffer("total", torch.full((2, 3), start))

    def forward(self, x):
        return self.total.add_(x) * 2

class Keyed(nn.Module):
    def __init__(self, order="ab", dtype="float32"):
        super().__init__()
        self.order, self.dtype = order, getattr(torch, dtype)

    def example_inputs(self):
        return tuple(torch.randn(2, 3).to(self.dtype) for _ in range(3))

    def forward(self, x, a, b):
        outputs = {"a": torch.maximum(x, a), "b": -b}
        return {key: outputs[key] for key in self.order}

class Weighted(nn.Sequential):
    custom_input_shape = (2, 3)

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))

class Rounding(nn.Module):
    custom_input_shape = (2, 3)

    def forward(self, x):
        return (x * 8).round().clamp(-128, 127) / 8
"""


@pytest.fixture
def models():
    namespace = {}
    exec(write("nets.py", MODELS).read_text(), namespace)
    return namespace


def save(programs):
    Path("made.pte").write_bytes(to_edge(programs).to_executorch().buffer)


@pytest.mark.parametrize(("kernels", "delegated"), [("xnnpack", True), ("portable", False)])
def test_the_kernels_are_those_asked_for(cli, kernels, delegated):
    result = cli("run", "custom/FlattenAfterConv", "--target", f"executorch:kernels={kernels}", "--keep").result
    assert (result["status"], b"XnnpackBackend" in Path(result["artifact"]).read_bytes()) == ("pass", delegated)


def test_an_error_names_the_operator(cli, in_workers):  # the runtime names it in the worker's log
    result = cli("run", "custom/Pool3d", "--target", "executorch").result
    assert (result["stage"], "aten::max_pool3d_with_indices" in result["message"]) == ("load", True)


def test_state_is_kept_between_calls_but_its_first_value_is_lost(cli, models):
    run = cli("run", "nets.py:Counter", "nets.py:Counter(5.0)", "--target", "executorch")
    assert [result["status"] for result in run.results] == ["pass", "mismatch"]


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_verify_tells_a_right_file_from_a_wrong_one(cli, models, memory_format):
    save(torch.export.export(models["Net"](), (torch.randn(2, 3, 4, 5).contiguous(memory_format=memory_format),)))
    result = cli("verify", "nets.py:Net", "made.pte").result
    assert (result["status"], result["target"]) == ("pass", "pte-file")
    assert cli("verify", "nets.py:Net(-1)", "made.pte").result["status"] == "mismatch"


def test_verify_pairs_keywords_and_dict_keys_by_name(cli, models):
    x, a, b = models["Keyed"]().example_inputs()
    save(torch.export.export(models["Keyed"]("ba"), (x,), {"b": b, "a": a}))
    result = cli("verify", "nets.py:Keyed", "made.pte").result
    assert (result["status"], [tensor["name"] for tensor in result["file_inputs"]]) == ("pass", ["input_0", "a", "b"])


def test_bfloat16_goes_in_and_comes_out(cli, models):
    result = cli("run", "nets.py:Keyed(dtype='bfloat16')", "--target", "executorch:kernels=portable").result
    assert (result["status"], result["file_outputs"][0]["dtype"]) == ("pass", "bfloat16")


def test_verify_asks_which_method(cli, models):
    example = (torch.randn(2, 3, 4, 5),)
    save({name: torch.export.export(models["Net"](sign), example) for name, sign in (("up", 1), ("down", -1))})
    run = cli("verify", "nets.py:Net", "made.pte")
    assert (run.status, "--signature: down, up" in run.text) == (2, True)
    assert [cli("verify", "nets.py:Net", "made.pte", "--signature", name).status for name in ("up", "down")] == [0, 1]


def test_verify_says_that_it_tried_a_dynamic_shape_at_one_size(cli, models):
    shapes = ({0: torch.export.Dim("batch", max=4)},)
    save(torch.export.export(models["Net"](), (torch.randn(2, 3, 4, 5),), dynamic_shapes=shapes))
    run = cli("verify", "nets.py:Net", "made.pte", "--input-shape", "4x3x4x5")
    assert (run.status, finding(run.result, "only-largest-size")["inputs"]) == (0, ["x"])


def test_a_damaged_file_is_named(cli, models):
    save(torch.export.export(models["Net"](), (torch.randn(2, 3, 4, 5),)))
    Path("made.pte").write_bytes(Path("made.pte").read_bytes()[:300])
    result = cli("verify", "nets.py:Net", "made.pte").result
    assert (result["stage"], "made.pte is truncated or damaged" in result["message"]) == ("load", True)


def verify_with_outputs_in(cli, models, container):
    class Wrapped(models["Net"]):
        def forward(self, x):
            return container(*super().forward(x))

    save(torch.export.export(Wrapped(), (torch.randn(2, 3, 4, 5),)))
    return cli("verify", "nets.py:Net", "made.pte", "--no-probes").result


def test_a_namedtuple_output_needs_no_class(cli, models):
    pair = collections.namedtuple("Pair", "first second")
    pytree._register_namedtuple(pair, serialized_type_name="tests.executorch.Pair")
    assert verify_with_outputs_in(cli, models, pair)["status"] == "pass"


def test_a_module_that_the_file_names_is_not_imported(cli, models):
    Path("marker.py").write_text("open('ran', 'w')\nmake = list")
    make = type("make", (), {"__module__": "marker"})
    program = torch.export.export(models["Net"](), (torch.randn(2, 3, 4, 5),))
    spec = pytree.tree_structure(collections.defaultdict(make, a=0, b=0))
    program.module_call_graph[0].signature.out_spec = spec
    save(program)
    assert b"marker" in Path("made.pte").read_bytes()
    result = cli("verify", "nets.py:Net", "made.pte", "--no-probes").result
    assert ([tensor["name"] for tensor in result["file_outputs"]], Path("ran").exists()) == (["a", "b"], False)


def test_portable_quantized_kernels_are_there(cli, models):
    import executorch.extension.pybindings.portable_lib
    import executorch.kernels.quantized  # noqa: F401
    import torch.ao.quantization.fx._decomposed

    class Quantizing(torch.nn.Module):
        def forward(self, x):
            how = (1 / 8, 0, -128, 127, torch.int8)
            operators = torch.ops.quantized_decomposed
            return operators.dequantize_per_tensor(operators.quantize_per_tensor(x, *how), *how)

    save(torch.export.export(Quantizing(), (torch.randn(2, 3),)))
    assert cli("verify", "nets.py:Rounding", "made.pte", "--no-probes").result["status"] == "pass"


def save_with_weights_beside(model, delegated, tag=lambda node: "weights"):
    program = torch.export.export(model, (torch.randn(2, 3),)).run_decompositions()
    for node in program.graph.find_nodes(op="placeholder"):
        node.meta["custom"] = {"delegate_constant_tag": tag(node)}
    edge = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()] if delegated else None)
    made = edge.to_executorch(ExecutorchBackendConfig(external_constants=tag))
    made.save("made.pte")
    made.write_tensor_data_to_file(".")


@pytest.mark.parametrize("delegated", [False, True])
def test_weights_beside_the_file_are_found_or_missed_by_name(cli, models, delegated):
    save_with_weights_beside(models["Weighted"](), delegated)
    verify = ("verify", "nets.py:Weighted", "made.pte", "--no-probes")
    assert cli(*verify).result["status"] == "pass"
    whole = Path("weights.ptd").read_bytes()
    Path("other.ptd").write_bytes(whole)
    assert "any of other.ptd, weights.ptd" in cli(*verify).result["message"]
    Path("other.ptd").unlink()
    Path("weights.ptd").write_bytes(whole[:-4])
    assert "weights.ptd is truncated" in cli(*verify).result["message"]
    Path("weights.ptd").unlink()
    assert "keeps weights in a .ptd file" in cli(*verify).result["message"]


def test_weights_may_lie_in_several_files(cli, models):
    save_with_weights_beside(models["Weighted"](), False, lambda node: "biases" if "bias" in node.name else "weights")
    assert len(list(Path().glob("*.ptd"))) == 2
    assert cli("verify", "nets.py:Weighted", "made.pte", "--no-probes").result["status"] == "pass"
