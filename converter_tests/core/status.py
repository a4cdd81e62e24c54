"""From findings to a result's status and texts. Once a file is being compared, nothing else sets a status."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from .finding import Finding, FindingKind, Severity
from .result import FAIL, Result, Stage, Status, with_failure

STILL_RUN = FindingKind("still-run", Severity.NOTE, "the file was still run, and its outputs match")
_LINES = 3  # of one code, in a message


def verdict(findings: Sequence[Finding]) -> Status:
    faults = [finding for finding in findings if finding.severity is Severity.FAULT]
    if any(fault.raised is None for fault in faults):
        return Status.MISMATCH
    if faults:
        return Status.ERROR
    if any(finding.severity is Severity.BLIND for finding in findings):
        return Status.BLIND
    return Status.PASS


def message_of(findings: Sequence[Finding]) -> str:
    """Return why the case fails, a line for each finding. It is empty for a pass."""
    status = verdict(findings)
    if status is Status.PASS:
        return ""
    severities = (Severity.BLIND if status is Status.BLIND else Severity.FAULT, Severity.CAUSE)
    shown = [finding for finding in findings if finding.severity in severities and not finding.is_hint]
    totals = Counter(finding.code for finding in shown)
    seen: Counter[str] = Counter()
    lines = []
    for finding in shown:
        seen[finding.code] += 1
        if seen[finding.code] <= _LINES:
            lines.append(finding.message)
        elif seen[finding.code] == _LINES + 1:
            lines.append(f"and {totals[finding.code] - _LINES} more like those")
    return "\n".join(lines)


def with_findings(result: Result, findings: Iterable[Finding]) -> Result:
    """Add findings to a result, with the notes and hints that they make. Its status stays."""
    for finding in findings:
        if finding in result.findings:
            continue
        result = replace(result, findings=(*result.findings, finding))
        if finding.severity in (Severity.NOTE, Severity.UNCHECKED):
            result = replace(result, notes=(*result.notes, finding.message))
        if finding.severity is Severity.UNCHECKED:
            result = replace(result, unchecked=(*result.unchecked, finding.message))
        if finding.is_hint:
            result = replace(result, hints=(*result.hints, finding.message))
    return result


def concluded(result: Result) -> Result:
    """Give a result whose checks have all run the status that its findings call for."""
    status = verdict(result.findings)
    if status is Status.PASS and FAIL in result.stages.values():
        return with_findings(result, [STILL_RUN()])
    if status is Status.PASS:
        return replace(result, status=status, message="")
    message = message_of(result.findings)
    if status is Status.ERROR:
        raised = next(finding.raised for finding in result.findings if finding.raised)
        return with_failure(result, Stage(raised.stage), status, message, raised.fault)
    return with_failure(result, Stage.COMPARE, status, message)
