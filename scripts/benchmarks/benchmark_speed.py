"""The conventional serial check, the bare conversions and this suite, side by side on the same models.

    .venv/bin/python scripts/benchmarks/benchmark_speed.py [custom] [zoo] [memory] [--repeats 3]
    .venv/bin/python scripts/benchmarks/benchmark_speed.py --peak MODEL...    # only the peak of one run under IS_CI

Each is a process of its own, timed from start to exit. Memory is the peak PSS of its whole process tree.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Mapping, Sequence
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
LARGEST = "vgg11"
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


def _suite(models: Sequence[str]) -> list[str]:
    return ["-m", "converter_tests", "run", *models, "--target", "litert", "--force"]


def _convertible(patterns: Sequence[str]) -> list[str]:
    """The models that the shipped blacklist leaves in, so that all three do the same work."""
    command = [sys.executable, "-m", "converter_tests", "list", *patterns, "--target", "litert"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    return [line for line in lines if " " not in line]


def _side_by_side(
    title: str, commands: Mapping[str, Sequence[str]], repeats: int, ci: bool = False
) -> dict[str, list[Run]]:
    """In rounds, so that a slow spell of the machine falls on all alike."""
    rounds = [{name: measure(command, ci) for name, command in commands.items()} for _ in range(repeats)]
    runs = {name: [one[name] for one in rounds] for name in commands}
    rows = [
        (
            name,
            f"{_seconds(each):.1f} ({', '.join(f'{run.seconds:.1f}' for run in each)})",
            f"{_peak(each):.2f} ({', '.join(f'{run.peak:.2f}' for run in each)})",
        )
        for name, each in runs.items()
    ]
    print_table((title, "seconds: median (each)", "peak GB: median (each)"), rows)
    return runs


def _seconds(runs: Sequence[Run]) -> float:
    return median(run.seconds for run in runs)


def _peak(runs: Sequence[Run]) -> float:
    return median(run.peak for run in runs)


def compare_speed(patterns: Sequence[str], repeats: int) -> list[Run]:
    """Returns the conventional check's runs."""
    models = _convertible(patterns)
    commands = {
        "conventional": [CONVENTIONAL, *models],
        "bare": [CONVENTIONAL, "--bare", *models],
        "suite": _suite(models),
    }
    conventional, bare, suite = _side_by_side(f"{len(models)} models", commands, repeats).values()
    calls = median(json.loads(run.last_line)["converting"] for run in bare)
    print(f"speed: {_seconds(conventional) / _seconds(suite):.2f} times the conventional check's")
    print(f"time: {_seconds(suite) / (_seconds(bare) / cores()):.2f} times the floor (bare / {cores()} cores)")
    print(f"time: {_seconds(suite) / (calls / cores()):.2f} times the converter's calls alone ({calls:.1f} s / cores)")
    print(f"memory: {_peak(suite) / _peak(conventional):.2f} times the conventional check's")
    print(f"the conventional check gave up on: {json.loads(conventional[-1].last_line)['raised'] or 'nothing'}")
    _print_profile(suite[-1])
    return conventional


def _print_profile(run: Run) -> None:
    """Where the cores' time went in the suite's last run."""
    results = store.load(Path("out")).results
    stages: Counter[str] = Counter()
    for result in results:
        stages.update(result.stage_seconds)
    total = run.seconds * cores()
    shares = {
        **stages,
        "between stages": sum(result.seconds for result in results) - sum(stages.values()),
        "imports, and cores idle at the start and the end": total - sum(result.seconds for result in results),
    }
    print("profile:", ", ".join(f"{name} {seconds / total:.1%}" for name, seconds in shares.items()), "\n")


def compare_memory(conventional: Sequence[Run], repeats: int) -> None:
    zoo = ZOO.split()
    many = [*_convertible(["custom/*"])[: 50 - len(zoo)], *zoo]
    conventional = conventional or [measure([CONVENTIONAL, *zoo]) for _ in range(repeats)]
    commands = {f"{LARGEST} alone": _suite([LARGEST]), f"{len(many)} cases, the 12 among them": _suite(many)}
    alone, together = map(_peak, _side_by_side("under IS_CI", commands, repeats, ci=True).values())
    print(f"memory: {together / _peak(conventional):.2f} times the conventional check's on the 12 models")
    print(f"memory: {together / alone:.2f} times the largest case's alone")


def main() -> None:
    parts = ("custom", "zoo", "memory")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=parts)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peak", nargs="+", metavar="MODEL")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"{min(unknown)} is not one of {', '.join(parts)}")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        if arguments.peak:
            print(f"peak: {measure(_suite(arguments.peak), ci=True).peak:.2f} GB")
            return
        if "custom" in arguments.parts:
            compare_speed(["custom/*"], arguments.repeats)
        conventional = compare_speed(ZOO.split(), arguments.repeats) if "zoo" in arguments.parts else []
        if "memory" in arguments.parts:
            compare_memory(conventional, arguments.repeats)


if __name__ == "__main__":
    main()
