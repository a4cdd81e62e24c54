import csv
import json
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from markdown_it import MarkdownIt

from converter_tests.compare.output import compare_output
from converter_tests.compare.tolerance import Rule
from converter_tests.core import store
from converter_tests.core.result import Culprit, OutputResult, Result, Stage, Status, Support, Trial
from converter_tests.reports import write_reports
from converter_tests.reports.changes import Kind
from converter_tests.reports.messages import unchecked_summary
from converter_tests.verdict.differences import figures_of, finding_of

HOSTILE = '=1+1 <img src=x onerror="document.title=1"> | [a](b) *c* \x1b[2J\x00 ]]>'


def passing(model="a", **figures):
    return Result(model, "litert", Status.PASS, Stage.COMPARE, outputs=(OutputResult("y", **figures),))


def failing(model="a", message="no kernel for node 3"):
    return Result(model, "litert", Status.ERROR, Stage.LOAD, message, stages={"build": "success", "load": "fail"})


def compared(expected, actual):
    difference = compare_output("y", expected, actual, Rule())
    return figures_of(difference, finding_of(difference))


@pytest.fixture
def report():
    expected = np.random.default_rng(0).standard_normal((1, 2, 4, 6))
    actual = expected.copy()
    actual[..., -1] += 1
    wrong = Result(
        "edge",
        "onnx",
        Status.MISMATCH,
        Stage.COMPARE,
        "differs",
        outputs=(compared(expected, actual),),
    )
    results = (
        failing(HOSTILE, HOSTILE),
        failing("one"),
        failing("two", "no kernel for node 71"),
        passing("fine"),
        wrong,
    )
    made = store.Report({"cpu": "Some CPU", "packages": {"torch": "2.14.1"}}, results)
    write_reports(made, Path())
    return made


def test_results_survive_a_round_trip_and_unknown_keys(report):
    data = json.loads(store.dumps(report))
    data["later"] = data["results"][0]["later"] = data["results"][-1]["outputs"][0]["later"] = 1
    Path("results.json").write_text(json.dumps(data), encoding="utf-16")
    assert store.load(Path()) == report


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"format": 1, "results": [', "not valid JSON"),
        ("[]", "not a results file"),
        ('{"format": 2}', "Upgrade"),
        (
            '{"format": 1, "environment": {}, "results": [{"model": "a", "target": "b", "status": 3}]}',
            "results[0].status",
        ),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value[:15],
)
def test_a_bad_results_file(cli, text, words):
    Path("r.json").write_text(text)
    run = cli("report", "r.json")
    assert (run.status, words in run.text) == (2, True)


def test_csv(report):
    with open("results.csv", newline="") as file:
        row = next(csv.DictReader(file))
    assert row["model"].startswith("'=1+1")
    assert (row["build"], row["load"], row["run"], row["cpu"]) == ("success", "fail", "", "Some CPU")


def test_junit(report):
    suite = ElementTree.parse("junit.xml").find("testsuite")
    assert [suite.get(key) for key in ("tests", "failures", "errors")] == ["5", "1", "3"]
    assert suite.find("testcase").get("name").startswith("=1+1 <img")
    assert suite.find("properties/property[@name='Packages']").get("value") == "torch 2.14.1"


def test_markdown(report):
    page = MarkdownIt().enable("table").render(Path("summary.md").read_text())
    assert "&lt;img src=x onerror=&quot;document.title=1&quot;&gt; | [a](b) *c*" in page
    assert not any(tag in page for tag in ("<img", "<a ", "<em>"))
    assert "Some CPU" in page


def test_a_messages_lines_stay_lines_of_one_markdown_cell():
    write_reports(store.Report({}, (failing("a", "first\r\n\n  second | <br>"),)), Path())
    page = MarkdownIt().enable("table").render(Path("summary.md").read_text())
    assert "<td>first<br>second | &lt;br&gt;</td>" in page


def test_the_page_opens_with_the_culprit_its_fix_and_its_files():
    Path("a #1.txt").touch()
    culprit = Culprit("up.0", fix="call this:\ndef resize(x): ...", fixes_model=True)
    results = (failing("other", "no memory"), replace(failing("explained"), culprit=culprit, log="a #1.txt"))
    write_reports(store.Report({"command": "converter-tests run <net>"}, results), Path())
    top = Path("report.html").read_text().partition("<nav>")[0]
    assert (
        top.index("converter-tests run &lt;net&gt;") < top.index("up.0") < top.index("def resize") < top.index("other")
    )
    assert 'href="a%20%231.txt"' in top


def test_what_every_pass_left_unchecked_does_not_crowd_out_what_one_did():
    results = [replace(passing(f"m{number}"), unchecked=("a phone's kernels",)) for number in range(30)]
    results[-1] = replace(results[-1], unchecked=("a phone's kernels", "a hidden layer"))
    assert unchecked_summary([*results, passing("whole")]) == [
        "not checked by 30 of the passes:",
        "  m0, m1, m2, m3, m4, m5, m6, m7 and 22 more on litert:",
        "    a phone's kernels",
        "  m29 on litert:",
        "    a hidden layer",
    ]


def test_a_nan_is_called_one_in_every_report():
    output = compared(np.arange(9.0), np.full(9, np.nan))
    result = Result("a", "onnx", Status.MISMATCH, Stage.COMPARE, output.problem, outputs=(output,))
    write_reports(store.Report({}, (result,)), Path())
    for name in ("report.html", "results.csv", "summary.md"):
        assert ("NaN" in Path(name).read_text(), "e+300" in Path(name).read_text()) == (True, False)


def test_the_page_in_a_browser(report, browser):
    browser.get(Path("report.html").absolute().as_uri())

    def visible(selector):
        return [one for one in browser.find_elements("css selector", selector) if one.is_displayed()]

    assert browser.title.startswith("converter-tests")
    assert not browser.find_elements("css selector", "img, [src], link")
    assert visible("h3")[0].text == "error at load on litert: no kernel for node N (2)"
    assert len(visible(".scatter circle")) == 48
    hot = [cell.get_attribute("x") for cell in visible(".map rect") if cell.get_attribute("fill").startswith("hsl")]
    assert hot == ["5"] * 4
    assert len(visible("tbody tr")) == 5
    visible("input[value=error]")[0].click()
    assert [row.text for row in visible("tbody th")] == ["edge", "fine"]
    visible("#filter")[0].send_keys("ONNX")
    assert (len(visible("tbody tr")), len(visible("article"))) == (1, 1)


def skipped(model="a"):
    return Result(model, "litert", Status.SKIPPED)


def mismatch(model="a"):
    return Result(model, "litert", Status.MISMATCH, Stage.COMPARE)


def sampled(*supports):
    return replace(mismatch(), trials=tuple(Trial(number, "f(x)", one) for number, one in enumerate(supports)))


def diff(cli, old, new, *flags, environments=({}, {})):
    for name, results, environment in zip(("old", "new"), (old, new), environments, strict=True):
        Path(name).write_text(store.dumps(store.Report(environment, tuple(results))))
    return cli("diff", "old", "new", *flags)


@pytest.mark.parametrize(
    ("old", "new", "status", "kind"),
    [
        ([passing()], [failing()], 1, Kind.NEW_FAILURE),
        ([passing("b")], [failing(), passing("b")], 1, Kind.NEW_FAILURE),
        ([failing()], [passing()], 0, Kind.FIXED),
        ([failing()], [mismatch()], 1, Kind.NOW_WRONG),
        ([mismatch()], [failing()], 0, Kind.CHANGED),
        ([failing()], [failing()], 0, Kind.STILL_FAILING),
        ([sampled(Support.WRONG, Support.REFUSED)], [sampled(Support.WRONG, Support.WRONG)], 1, Kind.LOST_SUPPORT),
        ([passing(), passing("b")], [passing()], 0, Kind.VANISHED),
        ([passing(), failing("b")], [passing(), skipped("b")], 0, Kind.VANISHED),
        ([passing(), passing("b")], [passing(), skipped("b")], 1, Kind.NOW_SKIPPED),
        ([passing()], [], 1, Kind.UNFINISHED),
        ([passing()], [passing("b")], 1, Kind.NOT_COMPARABLE),
        ([skipped(), passing("b")], [skipped(), passing("c")], 1, Kind.NOT_COMPARABLE),
        ([passing(relative_error=2e-6)], [passing(relative_error=5e-5)], 1, Kind.GROWN),
        ([passing(snr_db=30.0)], [passing(snr_db=25.0)], 1, Kind.GROWN),
    ],
)
def test_diff(cli, old, new, status, kind):
    run = diff(cli, old, new)
    assert (run.status, f"{kind.value} (1)" in run.text) == (status, True)
    assert diff(cli, old, new, "--factor", "100", "--snr-drop", "9").status == (0 if kind is Kind.GROWN else status)


def test_diff_gives_the_reason_why_a_run_has_no_results(cli):
    assert store.ALL_SKIPPED in diff(cli, [passing()], [skipped()]).text


def test_diff_finds_no_change(cli):
    run = diff(cli, [passing(relative_error=0.0)], [passing(relative_error=2e-7)])
    assert (run.status, run.text) == (0, "No changes.\n")


@pytest.mark.parametrize(("old", "new", "status"), [(None, 1, 1), (2, 1, 1), (1, 1, 0), (1, None, 0)])
def test_diff_takes_a_single_shard_only_against_the_same_one(cli, old, new, status):
    environments = [{"shard": index and {"index": index, "count": 2}} for index in (old, new)]
    assert diff(cli, [passing()], [passing()], environments=environments).status == status
