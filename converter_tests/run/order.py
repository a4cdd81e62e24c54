"""How long cases are likely to take: the order in which to start them, and shards."""

from __future__ import annotations

import heapq
from collections.abc import Sequence

from .. import targets
from ..core.case import Case


def estimate(case: Case) -> float:
    """Rough seconds, from what is the same on every machine."""
    if case.skip:
        return 0.0
    if case.model.source.tiny:
        return 1.0
    return targets.flow_of(case.target).cost * (10 + (case.model.parameters or 25e6) / 5e6) / 3


def shard(cases: Sequence[Case], index: int, count: int) -> list[Case]:
    """Shard `index` of `count`, from 1. Recorded times play no part, so that every machine splits alike."""
    loads = [(0.0, number) for number in range(1, count + 1)]
    mine = set()
    for position, case in sorted(enumerate(cases), key=lambda p: (-estimate(p[1]), p[1].target.label, p[1].model.name)):
        load, number = loads[0]
        heapq.heapreplace(loads, (load + estimate(case) + 0.01, number))
        if number == index:
            mine.add(position)
    return [case for position, case in enumerate(cases) if position in mine]
