"""How long cases are likely to take: the order in which to start them, and shards."""

import heapq
from collections.abc import Sequence

from .. import targets
from ..core.case import Job


def estimate(job: Job) -> float:
    """Rough seconds, from what is the same on every machine."""
    if job.skip:
        return 0.0
    if job.case.model.source.tiny:
        return 1.0
    on_litert = job.case.model.seconds or 10 + (job.case.model.parameters or 25e6) / 5e6
    return targets.flow_of(job.case.target).cost * on_litert / 3


def shard(jobs: Sequence[Job], index: int, count: int) -> list[Job]:
    """Shard `index` of `count`, from 1. This machine's own times play no part, so that all split alike."""
    loads = [(0.0, number) for number in range(1, count + 1)]
    mine = set()
    for position, job in sorted(enumerate(jobs), key=lambda p: (-estimate(p[1]), p[1].case.key[::-1])):
        load, number = loads[0]
        heapq.heapreplace(loads, (load + estimate(job) + 0.01, number))
        if number == index:
            mine.add(position)
    return [job for position, job in enumerate(jobs) if position in mine]
