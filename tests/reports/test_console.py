"""The terminal says little of a pass, and the reports say all of it."""

import re
from dataclasses import replace

import pytest
from conftest import ROOT

from converter_tests.core.finding import Finding, Severity
from converter_tests.core.result import OutputResult, Result, Rewrite, Stage, Status
from converter_tests.core.status import with_findings
from converter_tests.reports import messages
from converter_tests.reports.messages import details, named_figure, pass_summary, result_text

PASS = Result("a", "litert", Status.PASS, Stage.COMPARE)


def test_only_a_pass_on_the_terminal_leaves_out_minor_findings():
    findings = [Finding(code, Severity.UNCHECKED, f"<{code}>") for code in ("invalid-probes", "nan-spreads")]
    result = with_findings(PASS, findings)
    for text in (result_text(result), "\n".join(pass_summary([result]))):
        assert (re.findall("<(.*)>", text), "1 minor point" in text) == (["nan-spreads"], True)
    for text in ("\n".join(details(result)), result_text(replace(result, status=Status.MISMATCH))):
        assert re.findall("<(.*)>", text) == ["invalid-probes", "nan-spreads"]


def test_the_minor_codes_exist():
    reference = (ROOT / "docs/reference.md").read_text().partition("### Severity `unchecked`")[2]
    assert set(re.findall("`(.*?)`", reference)) >= messages._MINOR


@pytest.mark.parametrize(
    ("status", "error", "words"),
    [
        (Status.PASS, 1.8e-5, "error 1.8e-05 of the output's scale"),
        (Status.PASS, 1.4e14, "error 25% of the tolerance"),
        (Status.MISMATCH, 1.4e14, "error 1.4e+14 of the output's scale"),
    ],
)
def test_an_error_says_what_it_is_relative_to(status, error, words):
    outputs = (OutputResult("y", relative_error=error, in_tolerances=0.25),)
    assert named_figure(replace(PASS, status=status, outputs=outputs)) == words


def test_many_rewrites_of_one_method_take_one_line():
    rewrites = [Rewrite("head", "nonzero", f"a.py:{line}", "a count") for line in range(7)]
    result = replace(PASS, rewrites=(*rewrites, Rewrite("up", "resize", "a.py:9", "a gather")))
    assert (len(details(result, for_terminal=True)), len(details(result))) == (3, 16)


def test_the_terminal_cuts_the_middle_of_a_long_error():
    result = replace(PASS, status=Status.ERROR, message=f"no kernel {'x' * 5000} (at a.py:3)")
    (line,) = details(result, for_terminal=True)
    assert line.startswith("no kernel") and line.endswith("(at a.py:3)") and len(line) < 800
    assert details(result) == [result.message]


def test_blind_is_explained():
    assert "no fault was found" in result_text(replace(PASS, status=Status.BLIND))
