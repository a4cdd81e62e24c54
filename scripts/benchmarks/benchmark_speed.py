"""The conventional serial check and this suite, side by side on the same models with litert-torch.

    .venv/bin/python scripts/benchmarks/benchmark_speed.py [MODEL...] [--repeats 3]

Each is a process of its own, timed from start to exit. Memory is the peak PSS of its whole process tree. The floor is
the conventional check's time without its running and comparing, divided by the cores.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import json
import os
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import psutil
from benchmarking import print_table

from converter_tests.core import store
from converter_tests.core.resources import cores

ZOO = (
    "alexnet googlenet mnasnet0_5 mobilenet_v2 mobilenet_v3_small regnet_x_400mf resnet18 resnet34 "
    "shufflenet_v2_x0_5 squeezenet1_0 squeezenet1_1 vgg11"
)
CONVENTIONAL = str(Path(__file__).absolute().with_name("conventional.py"))


@dataclass(frozen=True)
class Run:
    seconds: float
    peak: float  # GB
    last_line: str


def measure(command: Sequence[str], ci: bool = False) -> Run:
    started = time.perf_counter()
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        environ = {**os.environ, "IS_CI": str(int(ci)), "CI": "0"}
        process = psutil.Popen([sys.executable, *command], env=environ, stdout=output, stderr=errors)
        peak = _peak_until_exit(process)
        seconds = time.perf_counter() - started
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            sys.exit(f"{command} failed:\n{errors.read()[-2000:]}\n{output.read()[-2000:]}")
        print(f"{seconds:.1f} s, {peak / 1e9:.2f} GB: {' '.join(command)[-70:]}", file=sys.stderr)
        return Run(seconds, peak / 1e9, output.read().splitlines()[-1])


def _peak_until_exit(process: psutil.Popen) -> int:
    """Reading PSS walks the page tables and would slow a run that fills the cores, so cheap RSS says when to."""
    tree: list[psutil.Process] = []
    peak, highest_rss = 0, 0
    for tick in itertools.count():
        if process.poll() is not None:
            break
        with contextlib.suppress(psutil.Error):
            if tick % 10 == 0:
                tree = [process, *process.children(recursive=True)]
            rss = sum(member.memory_info().rss for member in tree)
            if rss > 1.01 * highest_rss or tick % 100 == 0:
                peak = max(peak, sum(member.memory_full_info().pss for member in tree))
                highest_rss = max(highest_rss, rss)
        time.sleep(0.05)
    return peak


def _profile(run: Run) -> list[tuple[str, str]]:
    """Where the cores' time went in the suite's run that has just ended."""
    results = store.load(Path("out")).results
    stages: Counter[str] = Counter()
    for result in results:
        stages.update(result.stage_seconds)
    total, in_cases = run.seconds * cores(), sum(result.seconds for result in results)
    shares = {
        "the converter": stages["convert"],
        "building, conditioning, probing and running the model in PyTorch": stages["build"],
        "checking, loading, running and comparing the file": stages.total() - stages["convert"] - stages["build"],
        "between stages": in_cases - stages.total(),
        "imports, which use one core, and the wait for the last case": total - in_cases,
    }
    return [(name, f"{seconds / total:.0%}") for name, seconds in shares.items()]


def _row(name: str, values: Sequence[float], digits: int) -> tuple[str, str, str]:
    return name, f"{median(values):.{digits}f}", ", ".join(f"{value:.{digits}f}" for value in values)


def compare(models: Sequence[str], repeats: int) -> None:
    command = ["-m", "converter_tests", "run", *models, "--target", "litert", "--force"]
    # In rounds, so that a slow spell of the machine falls on both alike.
    rounds = [(measure([CONVENTIONAL, *models]), measure(command)) for _ in range(repeats)]
    profile, in_ci = _profile(rounds[-1][1]), measure(command, ci=True)
    conventional, suite = ([one[side].seconds for one in rounds] for side in (0, 1))
    floors = [(run.seconds - json.loads(run.last_line)["checking"]) / cores() for run, _ in rounds]
    times = [
        _row("the conventional check, in seconds", conventional, 0),
        _row("the floor", floors, 0),
        _row("this suite", suite, 0),
        _row("**speed against the conventional check**", [a / b for a, b in zip(conventional, suite, strict=True)], 2),
        _row("time against the floor", [a / b for a, b in zip(suite, floors, strict=True)], 2),
    ]
    print_table((f"{len(models)} models", "median", "each round"), times)
    print_table(("in the suite's last round", "share of the cores' time"), profile)
    peaks = {
        "the conventional check, which frees each model in turn": median(run.peak for run, _ in rounds),
        f"this suite, {cores()} cases at a time": median(run.peak for _, run in rounds),
        "this suite under `IS_CI`": in_ci.peak,
    }
    usual = next(iter(peaks.values()))
    rows = [(name, f"{peak:.2f}", f"{peak / usual:.2f}") for name, peak in peaks.items()]
    print_table(("memory", "peak GB", "against the conventional check"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=ZOO.split())
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        compare(arguments.models, arguments.repeats)


if __name__ == "__main__":
    main()
