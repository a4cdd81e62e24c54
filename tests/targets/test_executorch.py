"""ExecuTorch as a target, and `verify` for the files that people make with it themselves."""

from pathlib import Path

import pytest
import torch
from conftest import write
from executorch.exir import to_edge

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


def test_an_error_names_the_operator(cli):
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
    assert (run.status, "not checked: smaller sizes of input_0" in run.text) == (0, True)


def test_a_damaged_file_is_named(cli, models):
    save(torch.export.export(models["Net"](), (torch.randn(2, 3, 4, 5),)))
    Path("made.pte").write_bytes(Path("made.pte").read_bytes()[:300])
    result = cli("verify", "nets.py:Net", "made.pte").result
    assert (result["stage"], "made.pte is truncated or damaged" in result["message"]) == ("load", True)
