"""What packing saves: the time of a sample in `ops/NAME`, against that of a sample converted as a model of its own.

python scripts/benchmarks/benchmark_hunt.py litert onnx
"""

from __future__ import annotations

import random
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarking import jobs_for, print_table

from converter_tests.core import store
from converter_tests.core.result import Result

OPERATORS, ALONE = 30, 40


def run(models: Sequence[str], target: str) -> Sequence[Result]:
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "converter_tests", "run", *models, "--target", target, "--out", out]
        subprocess.run(command, capture_output=True, check=False)
        return store.load(Path(out)).results


def measure(target: str) -> list[object]:
    """The times are the workers' own, so they leave out what the fork server imports."""
    draw = random.Random(0)
    with tempfile.TemporaryDirectory() as out:
        names = sorted(job.case.model.name for job in jobs_for(["ops/*"], [target], Path(out)))
    packed = run(draw.sample(names, OPERATORS), target)
    samples = sorted(f"{result.model}({trial.number})" for result in packed for trial in result.trials)
    alone = run(draw.sample(samples, ALONE), target)
    in_pack, by_itself = sum(one.seconds for one in packed) / len(samples), sum(one.seconds for one in alone) / ALONE
    return [target, len(samples), f"{in_pack:.2f}", f"{by_itself:.2f}", f"{by_itself / in_pack:.1f}"]


if __name__ == "__main__":
    print_table(["target", "samples", "seconds packed", "seconds alone", "ratio"], list(map(measure, sys.argv[1:])))
