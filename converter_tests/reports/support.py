"""The support matrix: operators by targets, with what became of each sample."""

from collections import Counter
from collections.abc import Iterable

from ..core.result import Result, Status, Support
from ..sources import OPS


def is_operator(result: Result) -> bool:
    return result.model.startswith(f"{OPS.name}/") and (bool(result.trials) or result.status is Status.SKIPPED)


def matrix(results: Iterable[Result]) -> dict[str, dict[str, Result]]:
    """By operator and by target. An operator that has no sample on any target is not in it."""
    rows: dict[str, dict[str, Result]] = {}
    for result in filter(is_operator, results):
        rows.setdefault(result.model.partition("/")[2], {})[result.target] = result
    return {name: row for name, row in rows.items() if any(result.trials for result in row.values())}


def counts(results: Iterable[Result]) -> str:
    """Such as "7 right, 2 refused"."""
    found = Counter(trial.support for result in results for trial in result.trials)
    return ", ".join(f"{found[kind]} {kind}" for kind in Support if found[kind])
