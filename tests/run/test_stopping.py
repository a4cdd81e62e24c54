"""However and whenever a run is stopped, no report calls it green, and no finished result is lost."""

import csv
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest
from conftest import MISBEHAVING, NET, eventually, python, stored, write

from converter_tests.core import store
from converter_tests.core.result import Result, Stage, Status
from converter_tests.reports import write_reports

pytestmark = pytest.mark.usefixtures("warm_server")

FRONT_ENDS = {
    "cli": ["converter_tests", "run"],
    "unittest": ["unittest", "converter_tests"],
    "pytest": ["pytest", "-p", "no:cacheprovider", "--pyargs", "converter_tests"],
}
SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL]
MODELS = ["A", "B", "C", "D"]
SETTINGS = {"CONVERTER_TESTS_MODELS": "net.py", "CONVERTER_TESTS_TARGET": "bad.py:Marks", "CONVERTER_TESTS_JOBS": "1"}

# The last case to start hangs, so the run never ends by itself.
MARKS = f"""
class Marks(Bad):
    def convert(self, model, inputs, folder):
        with open("marks", "a") as file:
            print(type(model.model).__name__, file=file)
        if len(open("marks").readlines()) > {len(MODELS)}:
            time.sleep(600)
        return super().convert(model, inputs, folder)
"""
LISTING = """
import os
if not os.path.exists("marks"):
    open("marks", "w").write("listing\\n")
"""
KILLED_IN_A_TEST = """
import signal, unittest
class First(unittest.TestCase):
    def test(self):
        signal.raise_signal(signal.SIGKILL)
"""
SUITE = """
import unittest
from converter_tests import TestModelMeta
class TestMine(unittest.TestCase, metaclass=TestModelMeta): pass
"""


@pytest.fixture(autouse=True)
def a_green_run(workplace):
    write("net.py", LISTING, NET.replace("Net", "_Net"), *(f"class {name}(_Net): pass" for name in MODELS))
    write("bad.py", MISBEHAVING, MARKS)
    results = (Result(f"net.py:{name}", "bad.py:Marks", Status.PASS, Stage.COMPARE) for name in MODELS)
    report = store.Report({}, tuple(results))
    for folder in map(Path, ("before", "out")):
        folder.mkdir()
        (folder / "results.json").write_text(store.dumps(report))
        write_reports(report, folder)


def marks():
    return Path("marks").read_text().split() if Path("marks").exists() else []


def has_its_cases():
    try:
        return any(target for _, target in json.loads(Path("out/results.json").read_text())["unfinished"])
    except FileNotFoundError:  # the last run's results have just become the previous ones
        return False


def files():
    return {file: file.read_bytes() for file in Path("out").glob("[!.]*")}


def start(arguments):
    return subprocess.Popen(
        [sys.executable, "-m", *arguments],
        env={**os.environ, **SETTINGS},
        preexec_fn=lambda: [signal.signal(number, signal.SIG_DFL) for number in SIGNALS[:3]],  # a shell may ignore them
    )


def assert_not_green(cli):
    suite = ElementTree.parse("out/junit.xml").find("testsuite")
    assert int(suite.get("errors")) > 0
    with open("out/results.csv", newline="") as file:
        assert "error" in [row["status"] for row in csv.DictReader(file)]
    assert all("no result" in Path("out", name).read_text() for name in ("summary.md", "report.html"))
    assert [cli("report", "out").status, cli("diff", "before", "out").status] == [1, 1]


# Only the command line handles SIGTERM and SIGHUP. They end a test runner at once, as SIGKILL does.
@pytest.mark.parametrize(
    ("front_end", "stop"),
    [("cli", signal.SIGTERM), ("cli", signal.SIGHUP), *itertools.product(FRONT_ENDS, (signal.SIGINT, signal.SIGKILL))],
)
def test_a_run_that_is_stopped_at_a_random_moment(cli, front_end, stop):
    rng = random.Random(f"{front_end} {stop.name} {os.environ.get('STOPPING_SEED', '')}")
    moment, delay = rng.randint(1, len(MODELS) + 1), rng.uniform(0, 0.15)
    process = start(FRONT_ENDS[front_end])
    assert eventually(lambda: len(marks()) >= moment and has_its_cases())  # the moments before have their own tests
    time.sleep(delay)
    begun = marks()[1:]
    process.send_signal(stop)
    assert process.wait(60) != 0
    assert_not_green(cli)
    passed = {result["model"] for result in stored() if result["status"] == "pass"}
    assert {f"net.py:{name}" for name in begun[:-1]} <= passed <= {f"net.py:{name}" for name in marks()[1:]}
    assert json.loads(Path("out/results.previous.json").read_text())["results"] == stored("before")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=lambda number: number.name)
@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_a_run_that_is_stopped_while_it_lists_its_models(cli, front_end, stop):
    write("net.py", LISTING, "import time; time.sleep(600)")
    process = start(FRONT_ENDS[front_end])
    assert eventually(marks)
    process.send_signal(stop)
    assert process.wait(60) != 0
    assert_not_green(cli)


RUNNERS = {
    "unittest": ["-m", "unittest", "first", "mine"],
    "pytest": ["-m", "pytest", "-p", "no:cacheprovider", "first.py", "mine.py"],
    "script": [
        "-c",
        "import unittest as u; u.TextTestRunner().run(u.TestLoader().loadTestsFromNames(['first', 'mine']))",
    ],
}


@pytest.mark.parametrize("runner", RUNNERS)
def test_a_run_that_is_killed_before_its_first_generated_test(cli, runner):
    Path("first.py").write_text(KILLED_IN_A_TEST)
    Path("mine.py").write_text(SUITE)
    assert python(*RUNNERS[runner], **SETTINGS).status == -signal.SIGKILL
    assert_not_green(cli)
    assert json.loads(Path("out/results.previous.json").read_text())["results"] == stored("before")


def test_a_run_that_is_killed_while_it_loads_further_tests(cli):
    Path("mine.py").write_text(SUITE)
    Path("later.py").write_text("import signal; signal.raise_signal(signal.SIGKILL)")
    assert python("-m", "unittest", "mine", "later", **SETTINGS).status == -signal.SIGKILL
    assert_not_green(cli)


@pytest.mark.parametrize("runner", ["unittest", "pytest"])
def test_a_run_that_selects_no_generated_test_leaves_the_last_runs_reports(runner):
    Path("first.py").write_text(KILLED_IN_A_TEST)
    Path("mine.py").write_text(SUITE)
    before = files()
    assert python(*RUNNERS[runner], "-k", "First", **SETTINGS).status == -signal.SIGKILL
    assert files() == before


@pytest.mark.parametrize(
    ("runner", "source"),
    [
        ("unittest", SUITE.replace("class", "import no_such_package\nclass", 1)),
        ("unittest", f"{SUITE}\nraise ValueError"),
        ("pytest", f"import no_such_package\n{SUITE}"),
    ],
    ids=["import-error", "other-error", "pytest"],
)
def test_a_test_module_that_fails_to_import(cli, runner, source):
    Path("first.py").touch()
    Path("mine.py").write_text(source)
    assert python(*RUNNERS[runner], **SETTINGS).status != 0
    assert_not_green(cli)


def test_unittest_does_not_call_a_run_that_it_ended_early_a_success(cli):
    write("bad.py", MISBEHAVING, MARKS.replace("time.sleep(600)", "pass"))
    process = start([*FRONT_ENDS["unittest"], "--catch"])
    assert eventually(lambda: len(marks()) > 1)
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 1
    assert_not_green(cli)


@pytest.mark.parametrize(
    "arguments",
    [
        ["-c", "import unittest; assert unittest.TestLoader().loadTestsFromName('converter_tests').countTestCases()"],
        ["-m", *FRONT_ENDS["pytest"], "--collect-only"],
    ],
    ids=["unittest", "pytest"],
)
def test_collecting_tests_leaves_the_last_runs_reports(arguments):
    before = files()
    assert python(*arguments, **SETTINGS).status == 0
    assert files() == before
