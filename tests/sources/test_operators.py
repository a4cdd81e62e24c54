import ast
import shutil
import unittest
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import QUICK, codes, finding, preload, stored, write

from converter_tests import TestModelMeta
from converter_tests.compare.output import compare_output
from converter_tests.compare.tolerance import SAMPLE_FLOOR, Rule
from converter_tests.run.catalogue import Catalogue
from converter_tests.run.settings import Settings
from converter_tests.sources import OPS
from converter_tests.sources.ops.calls import LeftOut, OneCall, OperatorCall, real_call, require_answer

# A converter that gets alpha wrong, refuses integers and crashes on booleans. It runs the model itself.
PICKY = """
import os
from converter_tests import Target

class Picky(Target):
    def __init__(self, refuses="int64"):
        self.refuses = refuses

    def convert(self, model, inputs, folder):
        with open("conversions", "a") as file:
            print(len(inputs), file=file)
        if any(self.refuses in str(x.dtype) for x in inputs):
            raise TypeError(f"no {self.refuses} here")
        if any(x.dtype is torch.bool for x in inputs):
            os.abort()
        self.model = model
        (folder / "model.bin").touch()
        return folder / "model.bin"

    def load(self, path):
        class Forgetful(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, func, types, args=(), kwargs=None):
                return func(*args, **{key: value for key, value in (kwargs or {}).items() if key != "alpha"})

        def run(*arrays):
            with Forgetful():
                return [y.numpy() for y in self.model(*map(torch.from_numpy, arrays))]

        return run
"""


# One converter is wrong only in a pack. The other gives NaN where a whole row is masked, packed or not.
SOFTMAXES = """
import torch
from converter_tests import Target

class Crowded(Target):
    def convert(self, model, inputs, folder):
        self.model = model
        (folder / "model.bin").touch()
        return folder / "model.bin"

    def load(self, path):
        return lambda *arrays: [y.numpy() for y in self.run(*map(torch.from_numpy, arrays))]

    def run(self, *inputs):
        return [y + (len(inputs) > 1) for y in self.model(*inputs)]

class Unsafe(Crowded):
    def run(self, *inputs):
        class Plain(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, func, types, args=(), kwargs=None):
                return (torch.softmax if "_safe_softmax" in str(func) else func)(*args, **kwargs or {})

        with Plain():
            return self.model(*inputs)
"""


@pytest.fixture(scope="module")
def listing(tmp_path_factory):
    preload("operator_table")
    out = tmp_path_factory.mktemp("listed")
    Catalogue(Settings(out=out)).models_of(OPS)
    return out


@pytest.fixture
def listed(listing):
    """The operators are listed once, since that takes seconds."""
    for out in ("out", "old", "new"):
        shutil.copytree(listing, out)


def supports(result):
    return {trial["call"]: trial["support"] for trial in result["trials"]}


def test_one_sample_hides_no_other_and_a_refusal_is_no_pass(cli, listed):
    write("picky.py", PICKY)
    names = ("add", "bitwise_left_shift", "neg", "randn_like")
    run = cli("run", *(f"ops/{name}" for name in names), "--target", "picky.py:Picky", "--jobs=1")
    add, shift, neg, random = run.results
    refused = list(supports(neg).values()).count("refused")
    assert (neg["status"], finding(neg, "samples-refused")["count"]) == ("pass", refused)
    assert (run.status, add["status"], shift["status"], random["status"]) == (1, "mismatch", "skipped", "skipped")
    assert shift["message"].startswith("unsupported: TypeError: no int64 here")
    assert random["message"].startswith("left out: it is random")
    assert set(supports(add).values()) == {"right", "wrong", "refused", "broken"}
    for call, support in supports(add).items():
        first = eval(ast.unparse(ast.parse(call).body[0].value.args[0]))
        usual = "wrong" if "alpha" in call else "right"
        assert support == {torch.bool: "broken", torch.int64: "refused"}.get(first.dtype, usual)
    assert "wrong: output" in add["message"]
    assert "explain 'ops/add(" in add["explain_command"]
    assert "## Operator support" in Path("out/summary.md").read_text()
    assert "<b>refused</b> torch.add(" in Path("out/report.html").read_text()


def test_a_pack_is_blamed_only_where_being_alone_makes_the_difference(cli, listed):
    write("softmaxes.py", SOFTMAXES)
    targets = ("--target=softmaxes.py:Crowded", "--target=softmaxes.py:Unsafe")
    run = cli("run", "ops/torch.ops.aten._safe_softmax.default", *targets, "--jobs=1")
    crowded, unsafe = run.results
    assert (run.status, "wrong-only-together" in codes(crowded)) == (0, True)
    assert "undefined-rows" in codes(unsafe)
    assert "wrong-only-together" not in codes(unsafe)


def test_real_operators_cover_their_arguments_and_a_pass_leaves_no_folder(cli, listed):
    command = ("run", "ops/__getitem__", "--target", QUICK, "--jobs=1")
    indexing, conv = cli(*command, "ops/nn.functional.conv2d").results
    right = [call for call, support in supports(conv).items() if support == "right"]
    assert [any(word in call for call in right) for word in ("# constant", "groups=2", "dilation=(2")] == [True] * 3
    for call in (*supports(indexing), *supports(conv)):  # each line is Python that runs
        assert isinstance(eval(call), torch.Tensor)
    assert (indexing["status"], [path.is_dir() for path in Path("out").glob("*/ops/*getitem*")]) == ("pass", [False])
    assert cli(*command).result["cached"]


def test_a_known_fault_is_found_and_its_sample_is_a_model_of_its_own(cli, listed):
    result = cli("run", "ops/nn.functional.interpolate.nearest", "--target", "litert:runtime=litert").result
    assert (result["status"], "right" in supports(result).values()) == ("mismatch", True)
    model = result["explain_command"].split()[2].strip("'")
    assert cli("run", model, "--target", "litert:runtime=litert").result["status"] == "mismatch"


def test_every_sample_takes_one_conversion_together_and_diff_reports_lost_support(cli, listed):
    write("picky.py", PICKY.replace('refuses="int64"', 'refuses=open("refuses").read()'))
    command = ("run", "ops/nn.functional.layer_norm", "--target", "picky.py:Picky", "--all-samples")
    Path("refuses").write_text("nothing")
    assert cli(*command, "--out=old").status == 0
    assert (len(Path("conversions").read_text().split()), len(stored("old")[0]["trials"]) > 4) == (1, True)
    Path("refuses").write_text("float32")
    assert (cli(*command, "--out=new").status, stored("new")[0]["status"]) == (1, "skipped")
    run = cli("diff", "old", "new")
    assert (run.status, "Lost support" in run.text, "is now refused" in run.text) == (1, True, True)


def test_generated_tests_have_their_own_names(listed):
    suite = TestModelMeta("Hunt", (unittest.TestCase,), {"models": ["ops/*", "random/3..4"], "targets": ["onnx"]})
    names = {"test_operator_nn_functional_conv2d_onnx", "test_random_model_3_onnx", "test_random_model_4_onnx"}
    assert names < set(dir(suite))
    assert len(suite._generated) > 600


def test_a_sample_without_one_right_answer_is_left_out():
    x = torch.tensor([-1.0, 2.0])
    for function, words in ((torch.log, "NaN"), (torch.bernoulli, "fails in PyTorch"), (torch.randn_like, "random")):
        with pytest.raises(LeftOut, match=words):
            require_answer(function, ((x,), {}), [False])
    function, arguments = real_call(lambda a, b: torch.sub(b, a), ((x, 2 * x), {}))
    assert OneCall(OperatorCall(function, arguments, (False, True)))(x)[0].tolist() == [0, 0]


def test_a_lone_tiny_value_is_not_held_to_its_own_scale():
    def problem(expected, actual):
        return compare_output("y", np.float32([expected]), np.float32([actual]), Rule(floor=SAMPLE_FLOOR)).defect

    assert not problem(-2.8e-8, 0)  # sinc(1), which is 0
    assert problem(2e-6, 0)


def test_a_line_shows_a_nan_that_its_sample_holds():
    call = OperatorCall(torch.argmax, ((torch.tensor([1.0, torch.nan, 3.0]),), {}), (False,))
    assert str(call) == "torch.argmax(torch.tensor([1.0, float('nan'), 3.0]))"
