import inspect
import re
import textwrap

import pytest
import torch
import torch.nn.functional as F
from conftest import QUICK, write
from torch import nn

from converter_tests.explain.parts.remedies import REMEDIES, STRIDED, WRITE, remedied

pytest_plugins = ["running"]
pytestmark = pytest.mark.usefixtures("in_process")

TWICE = """
class Net(nn.Module):
    custom_input_shape = (1, 2, 5, 9)

    def forward(self, x):
        for size in ((11, 19), (23, 39)):
            x = F.interpolate(x, size)
        return x
"""


def written_into(x):
    y = x.sin()
    y[:, 1:3] += x[:, :2]
    y[..., -1] = x[..., 0]
    return y


def masked(x):
    return F.scaled_dot_product_attention(x, x, x, torch.ones(6, 6).tril(-1).bool())


FAULTY = {
    "nearest resizing": lambda x: F.interpolate(x, (11, 5)),
    "a subtraction from a constant": lambda x: 1 - x.permute(0, 2, 3, 1),
    "divisor_override": lambda x: F.avg_pool2d(x, 3, 2, 1, divisor_override=2),
    "the exact GELU": lambda x: F.gelu(3 * x),
    "the approximate GELU": lambda x: F.gelu(3 * x, approximate="tanh"),
    "a fully masked row": masked,
    WRITE: written_into,
    STRIDED: lambda x: x,
}


class Piece(nn.Module):
    def __init__(self, call, strided):
        super().__init__()
        self.call, self.table = call, nn.Buffer(torch.rand(7, 6).T if strided else torch.rand(6, 7))

    def forward(self, x):
        return self.call(x * self.table)


@pytest.mark.parametrize("name", REMEDIES)
def test_a_remedy_computes_what_it_replaces_and_applies_nowhere_else(name):
    torch.manual_seed(0)
    piece, x = Piece(FAULTY[name], name == STRIDED), torch.randn(2, 4, 6, 7)
    torch.testing.assert_close(remedied(piece, name, (x,))(x)[0], piece(x))
    assert remedied(Piece(torch.tanh, False), name, (x,)) is None


def test_a_printed_function_needs_only_the_usual_imports():
    for function in filter(None, (remedy.function for remedy in REMEDIES.values())):
        exec(inspect.getsource(function), {"torch": torch, "F": F})
        assert inspect.getclosurevars(function).globals.keys() <= {"torch", "F"}


def test_the_attention_fix_serves_code_that_is_not_the_users_own(monkeypatch):
    layer, x = nn.MultiheadAttention(8, 2), torch.randn(5, 1, 8)
    calls = [{}, {"attn_mask": torch.ones(5, 5).triu().bool()}]
    expected = [layer(x, x, x, need_weights=False, **call)[0] for call in calls]
    pasted = {"torch": torch, "F": F}
    exec(REMEDIES["a fully masked row"].text.partition("\n")[2], pasted)
    monkeypatch.setattr(F, "scaled_dot_product_attention", pasted["attention"])
    torch.testing.assert_close([layer(x, x, x, need_weights=False, **call)[0] for call in calls], expected)


def test_following_the_advice_turns_a_real_mismatch_into_a_pass(cli):
    write("net.py", TWICE)
    culprit = cli("explain", "net.py", "--target", "litert", "--repeats", "1").result["culprit"]
    assert (culprit["cause"], culprit["same_line"], culprit["fixes_model"]) == ("nearest resizing", True, True)
    function = textwrap.dedent(culprit["fix"].partition("\n")[2])
    write("net.py", function, TWICE.replace("F.interpolate", re.search(r"def (\w+)", function)[1]))
    assert cli("run", "net.py", "--target", "litert").status == 0


def test_a_converters_option_is_advised_when_the_part_passes_with_it(cli):
    write("net.py", "class Net(nn.Module):\n    custom_input_shape = (2, 5)\n    def forward(self, x): return x.sinh()")
    culprit = cli("explain", "net.py", "--target", QUICK, "--repeats", "1").result["culprit"]
    assert (culprit["fix"], culprit["fixes_model"]) == ("convert with --target onnx", True)


def test_a_frozen_decision_is_the_models_fault(cli):
    write(
        "net.py",
        """
        class Net(nn.Module):
            custom_input_shape = (2, 5)

            def forward(self, x):
                if x.abs().max() > 20:
                    x = x / 100
                return x.sin()
        """,
    )
    culprit = cli("explain", "net.py", "--target", QUICK, "--repeats", "1").result["culprit"]
    assert (culprit["blame"], culprit["source"]) == ("model", "net.py:9: if x.abs().max() > 20:")
    assert culprit["reproducer"] is None
