"""Groups explained failures, so that a hunt ends with distinct faults and not with failing seeds."""

import re
from collections.abc import Iterable

from ...core.result import Culprit, Result

# Operators that only carry values to the faulty one.
_NEUTRAL = {"clone", "contiguous", "alias", "detach"}


def cause_of(result: Result, culprit: Culprit) -> tuple[object, ...] | None:
    """Equal for failures that one remedy cures, or else whose smallest failing parts have the same operators.

    None where the search did not end.
    """
    if culprit.cause:
        return result.target, culprit.cause
    if not culprit.complete or not culprit.ops:
        return None
    names = {match[1].rstrip("_") for line in culprit.ops if (match := re.match(r"(?:\w+\.)?(\w+)", line))}
    return result.target, result.status, result.stage, *sorted(names - _NEUTRAL)


def distinct(results: Iterable[Result]) -> list[list[Result]]:
    """The explained ones by cause, commonest first. In each group, one with a reproducer comes first."""
    groups: dict[object, list[Result]] = {}
    for result in results:
        if result.culprit:
            groups.setdefault(cause_of(result, result.culprit) or result.key, []).append(result)
    ordered = (sorted(group, key=lambda one: not (one.culprit and one.culprit.reproducer)) for group in groups.values())
    return sorted(ordered, key=lambda group: -len(group))
