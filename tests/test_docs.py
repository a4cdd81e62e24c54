"""The manual's figures are those that were measured, and its links lead somewhere."""

import ast
import re

import pytest
import records
from conftest import ROOT
from write_tables import PAGE, render

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_tables_of_results_are_those_of_the_records():
    page = PAGE.read_text()
    emptied = re.sub(r"(?m)^(<!-- .* -->\n)(\|.*\n)+", r"\1", page)
    assert emptied != page == render(emptied, records.load())


def test_no_record_names_a_path_of_the_machine_that_made_it():
    texts = [file.read_text() for file in records.FOLDER.iterdir()]
    assert texts
    assert [path for text in texts for path in re.findall(r"""[\s"'(]/\w+/[\w./-]+""", text)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https:)([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_reference_lists_every_finding_under_its_severity():
    declared = set()
    for file in (ROOT / "converter_tests").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "FindingKind":
                declared.add((node.args[1].attr.lower(), node.args[0].value))
    listed = set()
    for severity, table in re.findall(
        r"### Severity `(\w+)`\n\n((?:\|.*\n)+)", (ROOT / "docs/reference.md").read_text()
    ):
        cells = re.findall(r"(?m)^\| (`.*?) \|", table)
        listed |= {(severity, code) for cell in cells for code in re.findall(r"`(.*?)`", cell)}
    assert listed == declared != set()
