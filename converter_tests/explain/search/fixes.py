"""From a culprit to a way round it. Nothing is advised that the part has not been seen to pass with."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ... import targets
from ...core.result import Status
from ..part import WORKER, Part
from .prober import Prober


@dataclass(frozen=True)
class Fix:
    cause: str  # the name of a known fault. Empty for an option, which says nothing of the cause
    text: str
    whole: Part  # the whole model with the fix


def find_fix(prober: Prober, part: Part, attempts: int) -> Fix | None:
    for fixed, fix in _candidates(prober, part):
        if passes(prober, fixed, attempts):
            return fix
    return None


def passes(prober: Prober, part: Part, attempts: int) -> bool:
    for _ in range(attempts):
        prober.probe(part)
        prober.settle([part])
        if prober.history[part][-1].status is not Status.PASS:
            return False
    return True


def _candidates(prober: Prober, part: Part) -> Iterator[tuple[Part, Fix]]:
    nodes, remedies = prober.ask(f"{WORKER}.probe:remedies", part) or ((), {})
    # A remedy is applied to the part's exported graph, so that graph must fail without it.
    if remedies and prober.first_failing([graph := replace(part, nodes=nodes)], 6 if prober.intermittent else 1):
        for name, text in remedies.items():
            yield replace(graph, remedy=name), Fix(name, text, Part(remedy=name))
    for target in targets.workarounds(prober.job.case.target):
        yield replace(part, target=target), Fix("", f"convert with --target {target.label}", Part(target=target))


def same_line_again(prober: Prober, part: Part, attempts: int) -> str:
    """A note, if the model passes without the other calls of the culprit's own operators on its own lines."""
    count, rest = prober.ask(f"{WORKER}.probe:same_lines", part) or (0, ())
    if count > 1 and (not rest or passes(prober, Part(nodes=rest), attempts)):
        return f"the other faults are this same line again: it runs {count} times, and the rest of the model passes"
    return ""
