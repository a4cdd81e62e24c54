"""JUnit XML, for CI systems."""

from collections import Counter
from xml.etree import ElementTree

from ..core.result import Status
from ..core.store import Report
from ..core.text import printable
from .messages import details, machine

_TAGS = {Status.PASS: "", Status.SKIPPED: "skipped", Status.MISMATCH: "failure", Status.BLIND: "failure"}


def render(report: Report) -> str:
    tags = [_TAGS.get(result.status, "error") for result in report.results]
    counts = Counter(tags)
    root = ElementTree.Element("testsuites")
    totals = {
        "tests": len(tags),
        "failures": counts["failure"],
        "errors": counts["error"],
        "skipped": counts["skipped"],
    }
    suite = ElementTree.SubElement(
        root, "testsuite", {key: str(n) for key, n in totals.items()}, name="converter-tests"
    )
    properties = ElementTree.SubElement(suite, "properties")
    for name, value in machine(report.environment):
        ElementTree.SubElement(properties, "property", name=name, value=value)
    for result, tag in zip(report.results, tags, strict=True):
        names = {"classname": printable(result.target), "name": printable(result.model)}
        case = ElementTree.SubElement(suite, "testcase", names, time=str(result.seconds))
        if tag:
            outcome = ElementTree.SubElement(case, tag, message=printable(result.message.partition("\n")[0]))
            if result.failed:
                outcome.set("type", result.status)
                outcome.text = "\n".join(details(result))
        elif result.unchecked:
            lines = (printable(f"not checked: {note}") for note in result.unchecked)
            ElementTree.SubElement(case, "system-out").text = "\n".join(lines)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'
