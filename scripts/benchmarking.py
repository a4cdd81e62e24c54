"""What the benchmark scripts share."""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from converter_tests.config.settings import Settings
from converter_tests.core.case import Case
from converter_tests.core.files import clear
from converter_tests.run.catalogue import Catalogue
from converter_tests.run.local import preload_for, task_for
from converter_tests.run.pool import Pool
from converter_tests.run.selection import resolve_targets, select


def cases_for(models: Sequence[str], targets: Sequence[str], out: Path) -> list[Case]:
    return select(Settings(out=out), Catalogue(out), models, resolve_targets(targets), blacklist=[])


def in_workers(function: str, models: Sequence[str], targets: Sequence[str]) -> Iterator[Any]:
    """What `function`, written module:name, returns for each case."""
    with tempfile.TemporaryDirectory() as scratch:
        cases = cases_for(models, targets, Path(scratch))
        with Pool(preload_for(cases)) as pool:
            for case in cases:
                clear(case.folder)
                pool.submit(task_for(case, 3600, function))
            for outcome in pool:
                case = outcome.task.argument
                if outcome.failure:
                    sys.exit(f"{case.model.name}: {outcome.detail}\n{case.log.read_text()[-3000:]}")
                print(f"{case.model.name} on {case.target.label}: {outcome.seconds:.0f} s", file=sys.stderr)
                clear(case.folder)
                yield outcome.value


def print_table(head: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for row in (head, ["---"] * len(head), *rows):
        print(f"| {' | '.join(map(str, row))} |")
    print()
