"""Lets the targets of one model that start from the same export make it only once."""

from __future__ import annotations

import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from .. import targets
from ..core.case import Case
from ..core.files import digest
from ..core.job import Job


class SharedExports:
    """`jobs` has those that share next to each other, so that few exports wait on the disk."""

    def __init__(self, jobs: Sequence[Job], root: Path) -> None:
        groups: dict[object, list[Job]] = {}
        for index, job in enumerate(jobs):
            groups.setdefault(_key(job.case) or index, []).append(job)
        self.jobs = [
            replace(job, shared_export=root / str(key)) if len(group) > 1 else job
            for key, group in groups.items()
            for job in group
        ]
        self._root = root
        self._users = Counter(job.shared_export for job in self.jobs if job.shared_export)

    def __enter__(self) -> SharedExports:
        self.__exit__()  # what a killed run left may be of another version
        return self

    def __exit__(self, *_: object) -> None:
        if self._users:
            shutil.rmtree(self._root, ignore_errors=True)

    def release(self, job: Job) -> None:
        if job.shared_export:
            self._users[job.shared_export] -= 1
            if not self._users[job.shared_export]:
                shutil.rmtree(job.shared_export, ignore_errors=True)


def _key(case: Case) -> str:
    """Equal for cases whose flows start with the same converter and the same options for it."""
    flow = targets.flow_of(case.target)
    # Users' code need not build the same weights in two processes, nor convert them alike.
    if not case.model.in_catalogue or case.procedure.has_samples or case.target.file or not case.procedure.converts:
        return ""
    first = flow.converters[0]
    options = [(key, value) for key, value in case.target.options if key in first.options or key not in flow.options]
    return digest(case.model.name, case.recipe, case.criteria, first.module, options, targets.may_shrink(case))
