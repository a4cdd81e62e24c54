"""What the output folder says after several suites, commands or runs."""

import json
import math
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from conftest import MISBEHAVING, NET, ONE_OPERATOR, codes, python, stored, write

from converter_tests.core import store
from converter_tests.core.result import OutputResult, Result, Stage, Status

pytest_plugins = ["running"]

pytestmark = pytest.mark.usefixtures("warm_server")

PASS = Result("a", "litert", Status.PASS, Stage.COMPARE)
FAILURE = replace(PASS, status=Status.MISMATCH)


@pytest.fixture(autouse=True)
def files(workplace):
    write("net.py", NET)
    write("bad.py", MISBEHAVING)


def save(name, *results, **environment):
    Path(name).write_text(store.dumps(store.Report(environment, results)))
    return name


def test_results_without_a_case_are_no_success_unless_they_are_an_empty_shards(cli):
    assert cli("report", save("none.json")).status == 1
    shards = [{"index": index, "count": 2, "selection": "s"} for index in (1, 2)]
    assert cli("report", save("1.json", PASS, shard=shards[0]), save("2.json", shard=shards[1])).status == 0


@pytest.mark.parametrize("present", [1, 2])
def test_a_missing_shard_shows_in_the_merged_reports(cli, present):
    files = [save(f"{i}.json", PASS, shard={"index": i, "count": 3, "selection": "s"}) for i in (1, 2)]
    assert cli("report", *files[:present], "--out", "out/merged").status == 1
    assert "shard 3/3" in Path("out/merged/junit.xml").read_text()
    assert cli("report", "out/merged").status == 1


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("older", "newer", "status"), [(PASS, FAILURE, 1), (FAILURE, PASS, 0)])
def test_the_newer_result_counts_in_whatever_order_they_are_given(cli, order, older, newer, status):
    files = [save("old.json", older, started="2026-01-01T00:00:00"), save("new.json", newer, started="2026-01-02")]
    assert cli("report", *files[::order]).status == status


TWO_SUITES = """
import os, unittest
from converter_tests import TestModelMeta

class TestFirst(unittest.TestCase, metaclass=TestModelMeta):
    models, targets = ["net.py"], ["moody.py:Moody"]

    def setUp(self):
        os.environ["HOW"] = "zeros"

class TestSecond(unittest.TestCase, metaclass=TestModelMeta):
    models, targets = ["net.py"], ["moody.py:Moody"]

    def setUp(self):
        os.environ["HOW"] = "well"
"""


def test_two_suites_that_share_a_case_both_count(cli):
    write("moody.py", MISBEHAVING, "class Moody(Bad):\n    def __init__(self): self.how = os.environ['HOW']")
    Path("mine.py").write_text(TWO_SUITES)
    done = python("-m", "unittest", "mine")
    assert (done.status, "Ran 2 tests" in done.text, "failures=1" in done.text) == (1, True, True)
    (result,) = stored()
    assert (result["status"], Path(result["artifact"]).is_file()) == ("mismatch", True)
    assert "passed-elsewhere" in codes(result)
    assert cli("report", "out").status == 1


@pytest.mark.parametrize("runner", ["unittest mine", "pytest -p no:cacheprovider mine.py"])
@pytest.mark.parametrize("broken", ["TestA", "TestZ"])
def test_a_suite_with_a_wrong_setting_keeps_the_reports_from_being_green(cli, runner, broken):
    suite = "class {}(unittest.TestCase, metaclass=TestModelMeta):\n    models, targets = [{!r}], ['bad.py:Bad']\n"
    suites = sorted([suite.format("TestGood", "net.py"), suite.format(broken, "net.py:Nett")])
    Path("mine.py").write_text("import unittest\nfrom converter_tests import TestModelMeta\n" + "".join(suites))
    assert python("-m", *runner.split()).status == 1
    run = cli("report", "out")
    assert (run.status, run.result["status"], f"mine.{broken}" in run.text) == (1, "pass", True)


def test_explain_adds_to_the_results_and_keeps_the_failing_file(cli, in_process):
    write("net.py", ONE_OPERATOR)
    cli("run", "net.py", "--target", "bad.py:Bad")
    failure = cli("run", "net.py", "--target", "bad.py:Bad", "--target", "bad.py:Bad:how=zeros").results[1]
    previous = Path("out/results.previous.json").read_text()
    for _ in range(2):
        run = cli(*failure["explain_command"].split()[1:], "--repeats=1")
        assert [(result["status"], bool(result["culprit"])) for result in run.results] == [
            ("pass", False),
            ("mismatch", True),
        ]
    assert Path(failure["artifact"]).is_file()
    assert Path("out/results.previous.json").read_text() == previous


def test_explain_does_not_go_on_in_a_worker_where_something_failed(cli):
    source = """
        class Spoils(Bad):
            spoilt = False

            def convert(self, model, inputs, folder):
                if Spoils.spoilt or any(isinstance(module, nn.Linear) for module in model.modules()):
                    Spoils.spoilt = True
                    raise RuntimeError("no kernel")
                return super().convert(model, inputs, folder)
    """
    write("bad.py", MISBEHAVING, source)
    assert (
        cli("explain", "net.py", "--target", "bad.py:Spoils", "--jobs=1", "--repeats=1").result["culprit"]["module"]
        == "head"
    )


def test_numbers_that_json_lacks_are_saved():
    output = OutputResult("y", scale=math.inf, max_error=math.nan)
    text = store.dumps(store.Report({}, (replace(FAILURE, message="Infinity", outputs=(output,)),)))
    (result,) = json.loads(text, parse_constant=pytest.fail)["results"]
    assert (result["message"], result["outputs"][0]["scale"]) == ("Infinity", 1e300)


@pytest.mark.parametrize("closing", [">&- 2>&-", "2>&1 | true"])
def test_results_are_saved_when_nobody_reads_the_output(closing):
    command = f'"$0" -m converter_tests run net.py --target bad.py:Bad --target bad.py:Bad:how=zeros {closing}'
    subprocess.run(["sh", "-c", command, sys.executable], timeout=300)
    assert [result["status"] for result in stored()] == ["pass", "mismatch"]
    assert 'failures="1"' in Path("out/junit.xml").read_text()
