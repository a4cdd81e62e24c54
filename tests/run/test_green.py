"""A run is green only if something was checked, and all of that passed."""

from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from conftest import MISBEHAVING, NET, python, stored, write

from converter_tests import Result, Status, check

pytestmark = pytest.mark.usefixtures("warm_server")

RUN = ("run", "net.py", "--target", "bad.py:Bad")
SUITE = {"CONVERTER_TESTS_MODELS": "net.py", "CONVERTER_TESTS_TARGET": "bad.py:Bad"}
UNITTEST = ("-m", "unittest", "converter_tests")
PYTEST = ("-m", "pytest", "-p", "no:cacheprovider", "--pyargs", "converter_tests")
XDIST = (*PYTEST, "-p", "xdist", "-n", "1")


@pytest.fixture(autouse=True)
def files(workplace):
    write("net.py", NET, "class OldOne(Net): pass\nclass OldTwo(Net): pass")
    write("bad.py", MISBEHAVING)
    Path("blacklist.yaml").write_text("- {pattern: 'Old.*', reason: it was too slow}")


def junit_is_green():
    suite = ElementTree.parse("out/junit.xml").find("testsuite")
    return suite.get("errors") == suite.get("failures") == "0"


def test_only_a_pass_is_true():
    assert [status for status in Status if Result("a", "onnx", status)] == [Status.PASS]
    model, example = torch.nn.Linear(3, 2), torch.randn(4, 3)
    assert check(model, example, target="bad.py:Bad")
    assert not check(model, example, target="bad.py:Bad:how=zeros")


@pytest.mark.parametrize("command", ["run", "explain"])
def test_a_selection_that_is_all_blacklisted_fails(cli, command):
    Path("blacklist.yaml").write_text("- .*")
    run = cli(command, *RUN[1:])
    assert (run.status, {result["status"] for result in run.results}) == (1, {"skipped"})
    assert (junit_is_green(), cli("report", "out").status) == (False, 1)


def test_one_shard_may_be_all_skips_but_not_every_shard(cli):
    folders = ["1", "2", "3"]
    assert [cli(*RUN, "--shard", f"{number}/3", "--out", number).status for number in folders] == [0, 0, 0]
    assert [result["status"] for result in stored("2")] == ["skipped"]
    assert cli("report", *folders).status == 0
    Path("blacklist.yaml").write_text("- .*")
    assert cli(*RUN, "--shard", "2/3").status == 1


def test_a_hunt_in_which_everything_is_refused_fails(cli):
    assert cli("run", "random/1", "--target", "bad.py:Bad:how=exit").status == 1
    assert stored()[0]["status"] == "skipped"


@pytest.mark.parametrize("runner", [UNITTEST, PYTEST, XDIST], ids=["unittest", "pytest", "xdist"])
def test_the_test_runners_fail_when_only_skips_are_left(runner):
    assert python(*runner, "-k", "Old", **SUITE).status == 1
    assert python(*runner, **SUITE).status == 0


@pytest.mark.parametrize("runner", [UNITTEST, PYTEST], ids=["unittest", "pytest"])
def test_a_model_that_is_picked_out_runs_and_shows_why_it_is_blacklisted(runner):
    run = python(*runner, "-k", "OldOne", **SUITE)
    assert (run.status, run.result["status"], "it was too slow" in run.text) == (0, "pass", True)


def test_a_named_model_runs_and_shows_why_it_is_blacklisted(cli, monkeypatch):
    run = cli("run", "net.py:OldOne", *RUN[2:])
    assert (run.result["status"], "blacklisted" in run.codes, "it was too slow" in run.text) == ("pass", True, True)
    monkeypatch.setenv("CONVERTER_TESTS_MODELS", "net.py:OldOne")
    assert cli("run", *RUN[2:]).result["status"] == "pass"


@pytest.mark.parametrize(
    "refused",
    [
        "run no_such_model",
        "run net.py --target nope",
        "run net.py --jobs 0",
        "run net.py --frobnicate",
        "run net.py --input missing.npy",
        "verify net.py:Net missing.onnx",
        "verify net.py:Net",
        "onnx-data missing",
    ],
)
def test_a_refused_run_replaces_the_green_reports_and_keeps_their_results(cli, refused):
    passed = cli(*RUN).results
    assert [cli(*refused.split()).status for _ in range(2)] == [2, 2]
    assert (junit_is_green(), cli("report", "out").status) == (False, 1)
    assert "the run was refused" in Path("out/summary.md").read_text()
    assert cli("report", "out/results.previous.json", "--out", "earlier").status == 0
    assert stored("earlier") == passed


@pytest.mark.parametrize("how", ["flag", "setup.cfg"])
def test_a_refusal_finds_its_folder_among_wrong_settings(cli, how):
    cli(*RUN, "--out", "elsewhere")
    Path("setup.cfg").write_text("[converter_tests]\njobs = many\n" + "out = elsewhere" * (how == "setup.cfg"))
    assert cli(*RUN, *["--out=elsewhere"] * (how == "flag")).status == 2
    Path("setup.cfg").unlink()
    assert cli("report", "elsewhere").status == 1


@pytest.mark.parametrize(
    ("arguments", "setting"),
    [(("-k", "Nett"), {}), ((), {"CONVERTER_TESTS_JOBS": "many"}), ((), {"CONVERTER_TESTS_TARGET": "nope"})],
)
def test_a_refused_suite_replaces_the_green_reports(cli, arguments, setting):
    cli(*RUN)
    assert python(*UNITTEST, *arguments, **{**SUITE, **setting}).status == 1
    assert not junit_is_green()


def test_help_leaves_the_reports(cli):
    cli(*RUN)
    assert (cli("run", "--help").status, junit_is_green()) == (0, True)


@pytest.mark.parametrize(("pattern", "status"), [("Sound", 0), ("model_Net_", 1)])
def test_a_clash_of_names_fails_only_the_models_that_clash(pattern, status):
    write("models/one.py", NET, "class Sound(Net): pass")
    write("models/two.py", NET)
    run = python(*UNITTEST, "-k", pattern, **{**SUITE, "CONVERTER_TESTS_MODELS": "custom/*"})
    assert (run.status, "two models are named custom/Net" in run.text) == (status, True)
