"""From findings to a status, and the list of checks."""

import importlib
import pkgutil
import re
from pathlib import Path

import pytest
from benchmarking import jobs_for
from conftest import QUICK, ROOT, codes
from hypothesis import given
from hypothesis import strategies as st

from converter_tests import sources, targets
from converter_tests import verdict as checks
from converter_tests.case import pipeline
from converter_tests.core.finding import KINDS, Finding, Raised, Severity
from converter_tests.core.status import message_of, verdict
from converter_tests.verdict.evidence import Evidence, Observations

findings = st.builds(Finding, st.sampled_from("abc"), st.sampled_from(Severity), st.just("words"))


@given(st.lists(findings), st.lists(findings))
def test_no_further_finding_turns_a_failure_into_a_pass(first, more):
    assert verdict(first) == "pass" or verdict([*first, *more]) == verdict([*more, *first]) != "pass"


@given(st.lists(findings))
def test_a_case_has_a_message_just_when_it_fails(found):
    assert bool(message_of(found)) == (verdict(found) != "pass")


@pytest.mark.parametrize(
    ("severities", "status"),
    [
        ([Severity.NOTE, Severity.UNCHECKED, Severity.CAUSE], "pass"),
        ([Severity.NOTE, Severity.BLIND], "blind"),
        ([Severity.BLIND, Severity.FAULT], "mismatch"),
    ],
)
def test_the_gravest_finding_decides(severities, status):
    assert verdict([Finding("code", severity, "words") for severity in severities]) == status


def test_a_wrong_value_counts_before_an_exception():
    raised = Finding("code", Severity.FAULT, "words", raised=Raised("run"))
    assert (verdict([raised]), verdict([raised, Finding("code", Severity.FAULT, "words")])) == ("error", "mismatch")


def test_a_check_that_raises_is_an_error_and_the_later_checks_still_run(monkeypatch):
    monkeypatch.setattr(checks, "CHECKS", (lambda evidence: 1 / 0, *checks.CHECKS))
    (job,) = jobs_for(["custom/ExactGelu"], [QUICK], Path("out").absolute())
    job.folder.mkdir(parents=True)
    result, _ = pipeline.answer_job(job)
    assert (result.status, result.stage, codes(result)) == ("error", "compare", ["check-failed"])
    assert result.outputs


def test_every_check_is_in_the_list():
    names = [module.name for module in pkgutil.walk_packages(checks.__path__, "converter_tests.verdict.")]
    members = (pair for module in map(importlib.import_module, names) for pair in vars(module).items())
    signature = {"evidence": Evidence, "return": Observations}
    defined = {one for name, one in members if name[0] != "_" and getattr(one, "__annotations__", 0) == signature}
    assert defined == set(checks.CHECKS)


def test_every_code_is_named_in_a_test():
    sources = "".join(path.read_text() for path in (ROOT / "converter_tests").rglob("*.py"))
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    declared = set(re.findall(r'FindingKind\(\s*"([\w-]+)"', sources))
    assert declared >= KINDS.keys()
    assert sorted(code for code in declared if f'"{code}"' not in tests) == []


def test_the_type_checker_sees_every_converter_runtime_and_source():
    listed = set(re.findall(r"\w+", (ROOT / "converter_tests/targets/conformance.py").read_text()))
    for flow in targets.FLOWS:
        parts = [*flow.converters, flow.quantizer, flow.runtime]
        assert {part.module for part in parts if part} <= listed
    listed = set(re.findall(r"\w+", (ROOT / "converter_tests/sources/conformance.py").read_text()))
    assert {source.module for source in sources.CATALOGUES} <= listed
