"""Unusual inputs, and what tracing froze."""

import runpy
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import running
import torch
from conftest import QUICK, codes, finding, write
from hypothesis import given
from hypothesis import strategies as st

from converter_tests.case.converted import convert_once
from converter_tests.core.artifact import Artifact
from converter_tests.inputs.generate import vary
from converter_tests.inputs.probes import value_probes
from converter_tests.inputs.sensitivity import Sensitivity, find_sensitivities
from converter_tests.model.flat import Flat
from converter_tests.model.tracing import traced_lines

pytest_plugins = ["running"]
pytestmark = pytest.mark.usefixtures("in_process")

FROZEN = """
import warnings
warnings.simplefilter("ignore")

class Rescale(nn.Module):
    def forward(self, x):
        return x / 255 if x.max() > 1 else x * 1

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.rescale, self.tanh = Rescale(), nn.Tanh()

    def example_inputs(self):
        return (torch.rand(1, 8),)

    def forward(self, x):
        return self.tanh(self.rescale(x))

class Pool(nn.Module):
    def example_inputs(self):
        return torch.randn(1, 6, 4), torch.ones(1, 6, dtype=torch.long), torch.zeros(1, 6, dtype=torch.long)

    def forward(self, x, mask, segments):
        return x.sum(1) if mask.all() else (x * mask[..., None]).sum(1)

class Unmasked(Pool):
    def forward(self, x, mask, segments):
        return x.sum(1) / len(x[0])
"""


def kept(model, target=QUICK):
    return shutil.copy(running.run(model, target, probes=False)["artifact"], "file.onnx")


def test_a_failure_on_a_probe_says_so_saves_it_and_names_the_way_out(cli):
    write("a.py", FROZEN)
    run = cli("run", "a.py:Net", "--target", QUICK)
    assert finding(run.result, "on-a-probe")["input"] == "when `x` is 3 times larger"
    assert "probe-may-not-apply" in run.codes
    assert "3 times larger" in run.text and "--no-probes" in run.text
    saved = shutil.copy(run.result["failing_input"]["file"], "saved.npz")
    assert 2 < np.load(saved)["x"].max() < 3
    np.save("usual.npy", np.random.default_rng(0).uniform(size=(1, 8)))
    run = cli("run", "a.py:Net", "--target", QUICK, "--no-probes", "--input", "usual.npy", "--input", saved)
    assert (run.status, "[on saved.npz]" in run.text) == (1, True)
    assert "--no-probes" in shlex.split(run.result["explain_command"])


def test_without_probes_the_tracers_warning_still_reaches_the_user(cli):
    write("a.py", FROZEN)
    Path("setup.cfg").write_text("[converter_tests:a.py:Net]\nprobes = false\n")
    run = cli("run", "a.py:Net", "--target", QUICK)
    assert (run.status, run.result["probes"]) == (0, [])
    line = finding(run.result, "frozen-by-tracing")["subject"]
    assert line.startswith("a.py:10: return x / 255 if x.max() > 1") and line in run.text
    assert "a.py:10" in Path("out/report.html").read_text()


def test_cases_that_share_an_export_share_its_warnings(tmp_path):
    def export():
        torch.jit.trace(lambda x: x * 2 if x.sum() > 0 else x, torch.ones(2), check_trace=False)
        return Artifact(Path("first/model.onnx"))

    found = []
    for name, write_files in (("first", export), ("second", pytest.fail)):
        Path(name).mkdir()
        with traced_lines() as lines:
            convert_once(Path(name), tmp_path / "exports" / "shared", write_files)
        found.append(lines)
    assert [line[0] for line in found[0]] == [__file__]
    assert found[1] == found[0]


def test_explain_replays_the_probe(cli):
    write("a.py", FROZEN)
    culprit = cli("explain", "a.py:Net", "--target", QUICK, "--repeats=1").result["culprit"]
    assert (culprit["module"], "3 times larger" in culprit["error"]) == ("rescale", True)


def test_a_reproducer_shows_a_real_fault_on_the_probe_that_found_it(cli):
    write(
        "a.py",
        """
        class Net(nn.Module):
            custom_input_shape = (2, 16)
            def forward(self, x): return F.logsigmoid(x).sin() + F.logsigmoid(x)
        """,
    )
    culprit = cli("explain", "a.py:Net", "--target", QUICK, "--repeats=1").result["culprit"]
    assert [op.partition("(")[0] for op in culprit["ops"]] == ["aten.log_sigmoid"]
    # The script turns gradients off.
    with torch.enable_grad(), pytest.raises(AssertionError, match="inf location mismatch"):
        runpy.run_path(str(Path(culprit["reproducer"], "reproduce.py").absolute()), run_name="__main__")


@pytest.mark.parametrize("probes", [True, False])
def test_a_file_may_lack_only_the_inputs_that_pytorch_does_not_read(probes):
    write("a.py", FROZEN)
    converted = running.run("a.py:Pool", probes=probes)
    verified = running.verify("a.py:Pool", shutil.copy(converted["artifact"], "pool.onnx"), probes=probes)
    for result in (converted, verified):
        assert result["status"] == "mismatch"
        assert (codes(result).count("input-lost"), finding(result, "input-lost")["subject"]) == (1, "mask")
    result = running.verify("a.py:Unmasked", kept("a.py:Unmasked"), probes=probes)
    assert (result["status"], finding(result, "input-unread")["inputs"]) == ("pass", ["`mask`", "`segments`"])
    assert ("never-varied" in codes(result)) != probes


def test_verify_tries_the_axes_that_the_file_declares():
    write("a.py", FROZEN)
    file = kept("a.py:Unmasked", f"{QUICK},dynamic=[x:1]")
    assert running.verify("a.py:Unmasked", file)["failing_input"]["id"] == "x/axis-1-size-7"
    result = running.verify("a.py:Unmasked", file, probes=False)
    assert (result["status"], finding(result, "one-size")["axes"]) == ("pass", ["axis 1 of `x`"])


def test_a_file_that_raises_on_a_probe_fails_and_names_it():
    write(
        "a.py",
        "class Net(nn.Module):\n    custom_input_shape = (1, 6)\n    def forward(self, x): return x.view(len(x), 2, 3)",
    )
    result = running.run("a.py:Net", f"{QUICK},dynamic=[0]")
    assert (result["status"], result["stage"]) == ("error", "run")
    assert ("file-raises" in codes(result), result["failing_input"]["id"]) == (True, "x/axis-0-size-2")


@pytest.mark.parametrize(
    ("example", "condition", "probe"),
    [
        ("torch.arange(200, 212)", "(x == 102).any()", "holding-102"),
        ("torch.arange(200, 212)", "torch.isin(x[1:], torch.tensor([7, 9])).any()", "holding-7"),
        ("torch.rand(2, 5)", "(x * 2).isnan().any()", "holding-nan"),
        ("torch.rand(2, 5)", "(x[1] == -999).any()", "holding--999"),
        ("torch.tensor([2])", "F.embedding(x, torch.arange(12.0)[:, None]) > 10", "holding-11"),
        ("torch.tensor([5, 700, 9])", "1 // x.tolist().index(9)", "rolled"),
        ("torch.tensor(3)", "(x > 40) & (x < 43)", "holding-41"),
        ("torch.arange(1, 13)[None] * 1000", "x.max() == x.min()", "same-along-1"),
        ("torch.rand(2, 3, 6, 6)", "x.std(1).max() < 1e-6 < x.std()", "same-along-1"),
        ("torch.rand(1, 30)", "x[0, -1] == 0 != x[0, 0]", "ending-in-zeros"),
    ],
)
def test_a_branch_that_neither_scaling_nor_chance_would_take(example, condition, probe):
    write(
        "a.py",
        f"""
        class Net(nn.Module):
            def example_inputs(self): return ({example},)
            def forward(self, x): return x.nan_to_num() * (2.0 if {condition} else 3.0)
        """,
    )
    assert running.run("a.py:Net")["failing_input"]["id"] == f"x/{probe}"


@pytest.mark.parametrize(("size", "offset"), [(1, 1e4), (1e7, 0), (1e-5, 0)])
def test_inputs_that_saturate_or_flatten_a_softmax_do_not_hide_its_scale(size, offset):
    write(
        "a.py",
        """
        class Net(nn.Module):
            scale = 0.25
            def forward(self, x): return (x @ x.transpose(1, 2) * self.scale).softmax(-1) @ x
        """,
    )
    namespace = {}
    exec(Path("a.py").read_text(), namespace)
    model = namespace["Net"]()
    np.save("x.npy", np.random.default_rng(0).normal(offset, size, (1, 8, 16)).astype(np.float32))
    for model.scale, status in ((0.25, "pass"), (0.3, "mismatch")):
        torch.onnx.export(model, (torch.ones(1, 8, 16),), "file.onnx", dynamo=False)
        assert running.verify("a.py:Net", "file.onnx", input=["x.npy"])["status"] == status


def test_a_long_probe_passes_the_usual_limit_of_a_text():
    write(
        "a.py",
        """
        class Net(nn.Module):
            def example_inputs(self): return (torch.arange(16)[None],)
            def forward(self, x): return (x[:, :512] if x.shape[1] > 512 else x).float().mean(1)
        """,
    )
    assert running.run("a.py:Net", f"{QUICK},dynamic=[1]")["failing_input"]["id"] == "x/axis-1-size-608"


@given(st.integers(0, 1000), st.booleans())
def test_a_variation_keeps_each_column_in_its_own_units(seed, afresh):
    row = torch.tensor([[35.0, 42000.0, 0.25]])
    ratio = vary((row,), seed, afresh)[0] / row
    assert ((ratio > 0.1) & (ratio < 10) & (ratio != 1)).all()


def edges_of(function, example):
    model = torch.nn.Module()
    model.forward = function
    return find_sensitivities(Flat(model, ((example,), {})), (example,))[0].edges


def test_an_edge_behind_a_curve_is_found():
    assert 2.5 in edges_of(lambda x: x * x > 6.25, torch.rand(4)).values


def test_a_model_that_may_refuse_other_values_also_gets_edges_within_its_examples_range():
    (cautious, *_) = edges_of(lambda x: (x * 4).round(), torch.linspace(0, 1, 50)).cautious_inputs
    assert cautious.min() >= 0 and (cautious * 4 % 1 == 0.5).any()


def test_the_report_names_the_probes_that_pytorch_does_not_take(cli):
    write(
        "a.py",
        """
        class Net(nn.Module):
            def example_inputs(self): return (torch.rand(2, 40) + 1,)
            def forward(self, x): return x.sqrt()
        """,
    )
    run = cli("run", "a.py", "--target", QUICK)
    assert (run.status, finding(run.result, "invalid-probes")["inputs"]) == (0, ["when `x` is negated"])
    reports = [Path("out", name).read_text() for name in ("report.html", "junit.xml", "summary.md")]
    assert all("negated" in text for text in reports)


def test_a_large_integer_is_never_allocated_or_looped_over():
    write(
        "a.py",
        """
        class Net(nn.Module):
            def example_inputs(self): return torch.randn(4), torch.tensor(3)
            def forward(self, x, count): return x * torch.ones(count, count).mean()
        """,
    )
    probes = running.run("a.py:Net")["probes"]
    assert [words for words in probes if "up to" in words] == ["when `count` has values up to 1,000"]


def test_a_probe_that_the_files_type_cannot_hold_is_left_out():
    write(
        "a.py",
        """
        class Net(nn.Module):
            def example_inputs(self): return (torch.arange(5),)
            def forward(self, n): return n / 2
        """,
    )
    namespace = {}
    exec(Path("a.py").read_text(), namespace)
    torch.onnx.export(namespace["Net"](), (torch.arange(5, dtype=torch.int16),), "short.onnx", dynamo=False)
    result = running.verify("a.py:Net", "short.onnx")
    assert (result["status"], [words[-6:] for words in result["probes"] if "up to" in words]) == ("pass", ["30,000"])


@given(
    st.lists(st.integers(1, 5), max_size=3),
    st.sampled_from([torch.float32, torch.float16, torch.complex64, torch.int64, torch.int8, torch.uint8, torch.bool]),
    st.sampled_from([0, 1, 2, 120]),
    st.sampled_from(["x", "mask"]),
)
def test_a_probe_changes_one_input_and_keeps_its_shape_and_type(shape, dtype, top, name):
    tensor, other = torch.randint(top + 1, shape, generator=torch.Generator().manual_seed(0)).to(dtype), torch.arange(3)
    probes = [probe for forms in value_probes([name, "y"], [(tensor, other)], 0, Sensitivity()) for probe in forms]
    assert any(not torch.equal(probe.sample.inputs[0], tensor) for probe in probes) or not tensor.any()
    for probe in probes:
        assert (probe.sample.inputs[0].shape, probe.sample.inputs[0].dtype, probe.sample.inputs[1] is other) == (
            tensor.shape,
            dtype,
            True,
        )


@pytest.mark.parametrize(
    ("example", "left"),
    [
        ([[1, 1, 1]], [[0, 1, 1]]),
        ([[False, False, True]], [[True, False, False]]),
        ([[[1.0], [1.0], [0.0]]], [[[0.0], [1.0], [1.0]]]),
        ([0.0, 0.0, -torch.inf], [-torch.inf, 0.0, 0.0]),
    ],
)
def test_masks_of_every_convention_are_padded(example, left):
    changes = filter(None, value_probes(["m"], [(torch.tensor(example),)], 0, Sensitivity()))
    probes = {probe.sample.id: probe.sample.inputs[0] for probe, *_ in changes}
    assert probes["m/padded-left"].tolist() == left


def test_what_tracing_froze_is_said_only_where_it_is_more_than_a_fixed_size():
    source = """
    class Net(nn.Module):
        custom_input_shape = (2, 6)

        def forward(self, x):
            if x.shape[1] > 4:
                x = x * torch.tensor(2.0)
            return x.sin() if x.isfinite().all() else x
    """
    write("net.py", source)

    def frozen(target):
        findings = running.run("net.py:Net", target)["findings"]
        return [one["subject"].split(": ")[1] for one in findings if one["code"] == "frozen-by-tracing"]

    assert frozen(QUICK) == ["return x.sin() if x.isfinite().all() else x"]
    assert "if x.shape[1] > 4:" in frozen(f"{QUICK},dynamic=[1]")


def test_past_five_frozen_lines_the_rest_are_counted():
    lines = "".join(f"        x = x + {number} if x.isfinite().all() else x\n" for number in range(7))
    head = "class Net(nn.Module):\n    custom_input_shape = (2,)\n    def forward(self, x):\n"
    write("a.py", f"{head}{lines}        return x")
    result = running.run("a.py:Net", probes=False)
    assert (codes(result).count("frozen-by-tracing"), finding(result, "more-frozen")["count"]) == (5, 2)
