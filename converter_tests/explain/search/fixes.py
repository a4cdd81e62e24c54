"""From a culprit to a way round it. Nothing is advised that the part has not been seen to pass with."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ... import targets
from ...core.result import Status
from ..part import Part
from .searcher import Searcher


@dataclass(frozen=True)
class Fix:
    cause: str  # the name of a known fault. Empty for an option, which says nothing of the cause
    text: str
    whole: Part  # the whole model with the fix


def find_fix(searcher: Searcher, part: Part, attempts: int) -> Fix | None:
    for fixed, fix in _candidates(searcher, part):
        if passes(searcher, fixed, attempts):
            return fix
    return None


def passes(searcher: Searcher, part: Part, attempts: int) -> bool:
    for _ in range(attempts):
        searcher.try_part(part)
        searcher.settle([part])
        if searcher.history[part][-1].status is not Status.PASS:
            return False
    return True


def _candidates(searcher: Searcher, part: Part) -> Iterator[tuple[Part, Fix]]:
    nodes, remedies = searcher.ask("remedies", part).value or ((), {})
    # A remedy is applied to the part's exported graph, so that graph must fail without it.
    graph = replace(part, nodes=nodes)
    if remedies and searcher.first_failing([graph], 6 if searcher.intermittent else 1):
        for name, text in remedies.items():
            yield replace(graph, remedy=name), Fix(name, text, Part(remedy=name))
    for target in targets.workarounds(searcher.job.case.target):
        yield replace(part, target=target), Fix("", f"convert with --target {target.label}", Part(target=target))


def same_line_again(searcher: Searcher, part: Part, attempts: int) -> str:
    """A note, if the model passes without the other calls of the culprit's own operators on its own lines."""
    count, rest = searcher.ask("same_lines", part).value or (0, ())
    if count > 1 and (not rest or passes(searcher, Part(nodes=rest), attempts)):
        return f"the other faults are this same line again: it runs {count} times, and the rest of the model passes"
    return ""
