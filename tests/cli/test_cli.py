"""Wrong calls, the audit, shards, and what starts at once."""

import re
from pathlib import Path

import pytest
from conftest import MISBEHAVING, NET, QUICK, ROOT, python, stored, write
from hypothesis import given
from hypothesis import strategies as st

from converter_tests import sources, targets
from converter_tests.core.case import Case, Job, ModelRef, TargetSpec
from converter_tests.run import order
from converter_tests.run.session import claim
from converter_tests.run.settings import OPTIONS


@pytest.fixture(autouse=True)
def files(workplace):
    write("net.py", NET)
    write("bad.py", MISBEHAVING)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("resnet81", "Did you mean resnet18"),
        ("CubeConv", "Did you mean custom/CubeConv"),
        ("custom/Zz*", "no model matches"),
        ("timm/resnet18.nope", "It has: resnet18.a1_in1k"),
        ("nett.py", "Did you mean net.py"),
        ("net.py:Nett", "Did you mean Net"),
        ("net.py --jobs 0", "--jobs: expected a whole number"),
        ("net.py --input missing.npy", "does not exist"),
        ("net.py --frobnicate", "No such option"),
        ("net.py --out net.py/out", "cannot use net.py/out for output"),
        ("net.py --save-data --target executorch", "not for executorch"),
    ],
)
def test_a_wrong_call_exits_2(cli, arguments, words):
    run = cli("run", *arguments.split())
    assert run.status == 2
    assert words in run.text


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("net.py --input-shape 1x4x6x8", "PyTorch cannot run the model on 1x4x6x8 (from --input-shape)"),
        ("net.py:Net(depth=2)", "unexpected keyword argument 'depth'"),
        ("net.py --checkpoint net.py", "net.py is not a"),
        ("net.py --target bad.py:Bad:how=full", "No space left on device"),
        ("net.py --target bad.py:Bad:why=1", "unexpected keyword argument 'why'"),
    ],
)
def test_a_wrong_call_that_only_a_worker_sees_exits_2_too(cli, arguments, words, monkeypatch):
    monkeypatch.setenv("CONVERTER_TESTS_TARGET", "bad.py:Bad")
    cli("run", "net.py")
    earlier = Path("out/results.json").read_text()
    cli("run", *arguments.split())
    run = cli("run", *arguments.split())
    assert run.status == 2
    assert words in run.text
    assert Path("out/results.previous.json").read_text() == earlier


def test_an_import_error_names_the_users_line(cli):
    write("broken.py", "1 / 0")
    run = cli("run", "broken.py", "net.py", "--target", QUICK)
    assert (run.status, [result["status"] for result in run.results]) == (1, ["error", "pass"])
    assert re.search(r"ZeroDivisionError: division by zero \(at .*broken.py:4\)", run.text)


def test_two_runs_cannot_share_a_folder(cli):
    with claim(Path("out")):
        run = cli("run", "net.py")
    assert (run.status, "another run is using out" in run.text) == (2, True)


def test_a_blacklisted_model_runs_only_when_named_exactly(cli):
    Path("blacklist.yaml").write_text("- {pattern: CubeConv, reason: a reason}")
    assert "blacklisted: a reason" in cli("list", "custom/Cube*").text
    assert cli("run", "custom/Cube*", "--target", QUICK).result["status"] == "skipped"
    assert cli("run", "custom/CubeConv", "--target", QUICK).result["status"] == "pass"


@pytest.mark.parametrize(
    ("entry", "how", "finding"),
    [
        ("{pattern: CubeConv, stage: compare}", "zeros", "0 findings"),
        ("{pattern: CubeConv, flaky: true}", "well", "0 findings"),
        ("CubeConv", "well", "hides what passes: custom/CubeConv"),
        ("{pattern: CubeConv, stage: load}", "zeros", "fails at compare on bad.py:Bad"),
        ("{pattern: CubeConv, stage: convert}", "exit", "0 findings"),
        ("{pattern: CubeConv, stage: convert}", "zeros", "fails at compare"),
        ("{pattern: CubeConv, stage: convert}", "well", "hides what passes: custom/CubeConv"),
        ("CubeConvv", "well", "matches no model"),
    ],
)
def test_the_audit(cli, entry, how, finding):
    Path("blacklist.yaml").write_text(f"- {entry}")
    run = cli("run", "custom/*", "--audit-blacklist", "--target", f"bad.py:Bad:how={how}")
    assert finding in run.text
    assert run.status == (finding != "0 findings")
    if finding.startswith("hides"):  # only an entry that says that the model does not convert can do without probes
        assert bool(run.result["probes"]) == ("stage: convert" not in entry)


@given(st.lists(st.integers(0, 700_000_000), max_size=60), st.integers(1, 7))
def test_shards_are_balanced_and_hold_each_case_once(sizes, count):
    jobs = [
        Job(Case(ModelRef(f"m{i}", sources.TORCHVISION, parameters=n), TargetSpec("onnx")), Path())
        for i, n in enumerate(sizes)
    ]
    shards = [order.shard(jobs, index + 1, count) for index in range(count)]
    assert sorted(job.case.key for shard in shards for job in shard) == sorted(job.case.key for job in jobs)
    assert set(order.shard(jobs[::-1], 1, count)) == set(shards[0])
    loads = [sum(map(order.estimate, shard)) for shard in shards]
    assert max(loads) - min(loads) <= max(map(order.estimate, jobs), default=0) + 1


def test_report_merges_shards_and_notices_a_missing_one(cli):
    for index in (1, 2, 3):
        cli("run", "custom/Re*Pad", "--target", QUICK, "--shard", f"{index}/3", "--out", index)
    partial = cli("report", "1", "3/results.json")
    assert (partial.status, "missing shards: 2/3" in partial.text) == (1, True)
    assert cli("report", "1", "2", "3", "--out", "all").status == 0
    assert [result["model"] for result in stored("all")] == ["custom/ReflectPad", "custom/ReplicatePad"]


def test_report_refuses_shards_of_different_selections(cli):
    for index, models in ((1, "custom/Re*Pad"), (2, "custom/ReflectPad")):
        cli("run", models, "--target", QUICK, "--shard", f"{index}/2", "--out", index)
    run = cli("report", "1", "2")
    assert (run.status, "different selections" in run.text, "missing shards" in run.text) == (1, True, False)


def test_text_that_the_terminal_cannot_show_is_escaped(cli):
    Path("blacklist.yaml").write_text("- {pattern: CubeConv, reason: caf\u00e9}", encoding="utf-8")
    cli("list", "custom/CubeConv")
    assert "caf\\xe9" in python("-m", "converter_tests", "list", "custom/CubeConv", PYTHONIOENCODING="ascii").text


def test_targets_lists_each_options_default_first():
    options = [option for flow in targets.BUILTIN.values() for option in flow.options.values() if option.choices]
    assert [option.choices[0] for option in options] == [option.default for option in options]


def test_help_and_report_import_nothing_heavy():
    result = '{"model": "a", "target": "onnx", "status": "pass"}'
    Path("results.json").write_text(f'{{"format": 1, "environment": {{}}, "results": [{result}]}}')
    for arguments in (["--help"], ["report", "results.json"], ["targets"]):
        run = python("-X", "importtime", "-m", "converter_tests", *arguments)
        assert run.status == 0
        assert not re.search(r"\| +(torch|numpy|tensorflow|onnx)$", run.text, re.MULTILINE)


def test_verifying_a_plain_model_imports_no_compiler():
    modules = ("case.raw_heads", "sources.python_code", "targets.runtimes.tflite", "targets.runtimes.onnx_runtime")
    run = python("-X", "importtime", "-c", ";".join(f"import converter_tests.{name}" for name in modules))
    assert run.status == 0
    imported = set(re.findall(r"\| +([\w.]+)$", run.text, re.MULTILINE))
    assert "torch" in imported
    assert not imported & {"torch._dynamo", "torchvision", "sympy", "scipy.special", "tensorflow"}


def test_every_flag_setting_and_option_is_in_the_reference(cli):
    reference = (ROOT / "docs/reference.md").read_text() + (ROOT / "docs/targets.md").read_text()
    commands = re.findall(r"^  ([a-z][\w-]+)  ", cli("--help").text, re.MULTILINE)
    assert len(commands) == 10
    flags = {flag for name in commands for flag in re.findall(r"--(?!no-|help)[a-z-]+", cli(name, "--help").text)}
    flags |= {f"--{name.replace('_', '-')}" for name in OPTIONS if name != "models"}
    options = {option for flow in targets.BUILTIN.values() for option in flow.options}
    assert [word for word in (*commands, *flags, *options, "models") if not re.search(f"`{word}[` =]", reference)] == []


def test_the_version_is_the_changelogs_newest(cli):
    run = cli("--version")
    assert (run.status, run.text.strip()) == (0, re.search(r"(?m)^## (\d.*)", (ROOT / "CHANGELOG.md").read_text())[1])
