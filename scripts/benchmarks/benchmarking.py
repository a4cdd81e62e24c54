"""What the benchmark scripts share."""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from converter_tests.core.case import Job
from converter_tests.core.files import clear
from converter_tests.run.catalogue import Catalogue
from converter_tests.run.local import preload_for, task_for
from converter_tests.run.pool import Pool
from converter_tests.run.selection import resolve_targets, select
from converter_tests.run.settings import Settings


def jobs_for(models: Sequence[str], targets: Sequence[str], out: Path) -> list[Job]:
    return select(Settings(out=out), Catalogue(Settings(out=out)), models, resolve_targets(targets), blacklist=[])


def in_workers(function: str, models: Sequence[str], targets: Sequence[str]) -> Iterator[Any]:
    """What `function`, written module:name, returns for each case."""
    with tempfile.TemporaryDirectory() as scratch:
        jobs = jobs_for(models, targets, Path(scratch))
        with Pool(preload_for(jobs)) as pool:
            for job in jobs:
                clear(job.folder)
                pool.submit(task_for(job, 3600, function))
            for outcome in pool:
                job = outcome.task.argument
                if outcome.failure:
                    sys.exit(f"{job.case.model.name}: {outcome.detail}\n{job.log.read_text()[-3000:]}")
                print(f"{job.case.model.name} on {job.case.target.label}: {outcome.seconds:.0f} s", file=sys.stderr)
                clear(job.folder)
                yield outcome.value


def table_lines(head: Sequence[object], rows: Sequence[Sequence[object]]) -> list[str]:
    return [f"| {' | '.join(map(str, row))} |" for row in (head, ["---"] * len(head), *rows)]


def print_table(head: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    print(*table_lines(head, rows), sep="\n", end="\n\n")
