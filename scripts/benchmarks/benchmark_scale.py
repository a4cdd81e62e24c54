"""What the suite itself costs: start-up of the light commands, and growth from 500 to 5,000 cases.

.venv/bin/python scripts/benchmarks/benchmark_scale.py
"""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from benchmarking import jobs_for, print_table

from converter_tests import sources
from converter_tests.core import store
from converter_tests.core.result import OutputResult, Result, Stage, Status
from converter_tests.reports import write_reports
from converter_tests.reports.changes import compare_runs
from converter_tests.reports.merging import merge
from converter_tests.run import order
from converter_tests.run.blacklist import load_blacklist
from converter_tests.run.catalogue import Catalogue
from converter_tests.run.pool import Pool, WorkerTask
from converter_tests.run.selection import resolve_targets, select
from converter_tests.run.settings import Settings


def seconds(action: Callable[[], object]) -> float:
    times = []
    for _ in range(3):
        started = time.perf_counter()
        action()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def growth(count: int, out: Path) -> dict[str, float]:
    catalogue, entries = Catalogue(Settings(out=out)), load_blacklist()
    specs = resolve_targets([f"onnx:opset={opset}" for opset in range(1, 1 + count // 100)])
    names = [model.name for model in catalogue.models_of(sources.TORCHVISION)[:100]]
    jobs = select(Settings(out=out), catalogue, names, specs, entries)
    sound = Result(
        "", "litert", Status.PASS, Stage.COMPARE, outputs=(OutputResult("output", (1, 1000), relative_error=1e-6),)
    )
    broken = replace(sound, status=Status.ERROR, message="ValueError: no translation")
    report = store.Report({}, tuple(replace(sound if n % 10 else broken, model=f"m{n}") for n in range(count)))

    def schedule() -> None:
        with Pool(memory_gib=16) as pool:
            for number in range(count):
                pool.submit(WorkerTask("builtins:abs", number, 60))
            assert sum(1 for _ in pool) == count

    def render() -> None:
        (out / store.NAME).write_text(store.dumps(report))
        write_reports(merge([store.load(out)])[0], out)
        compare_runs(report, report, 10, 3)

    return {
        "selection and sharding": seconds(
            lambda: order.shard(select(Settings(out=out), catalogue, names, specs, entries), 1, 8)
        ),
        "scheduling empty tasks through workers": seconds(schedule),
        "saving, loading, reports and diff": seconds(render),
        "cases": len(jobs),
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        small, large = (growth(count, Path(scratch, "out")) for count in (500, 5000))
        print_table(
            ("seconds", "500", "5,000", "ratio"),
            [(k, f"{small[k]:.3g}", f"{large[k]:.4g}", f"{large[k] / small[k]:.1f}") for k in small],
        )
        zoo = jobs_for([], ["litert"], Path(scratch, "out"))
        results = tuple(Result(job.case.model.name, job.case.target.label, Status.PASS, Stage.COMPARE) for job in zoo)
        Path("out", store.NAME).write_text(store.dumps(store.Report({}, results)))
        commands = {
            "--help": ["-m", "converter_tests", "--help"],
            "list": ["-m", "converter_tests", "list"],
            "generating the tests": ["-c", "from converter_tests import TestModel"],
            f"report of {len(results)} results": ["-m", "converter_tests", "report", "out"],
        }

        def timed(arguments: list[str]) -> str:
            return (
                f"{seconds(lambda: subprocess.run([sys.executable, *arguments], capture_output=True, check=True)):.2f}"
            )

        print_table(("command", "seconds"), [(name, timed(arguments)) for name, arguments in commands.items()])


if __name__ == "__main__":
    main()
