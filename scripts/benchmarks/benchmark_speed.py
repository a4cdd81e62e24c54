"""The conventional serial check and `python -m unittest converter_tests`, side by side on the same models.

    .venv/bin/python scripts/benchmarks/benchmark_speed.py [CONVERTER...] [--models MODEL...] [--rounds 3] [--memory]

Without a CONVERTER it takes each one that is installed. Each run is a process of its own in an empty folder, timed from
start to exit. With --memory it gives the peak PSS of each mode's process tree instead. Watching that takes a tenth of a
core, which would slow only the run that fills the cores.
"""

import argparse
import contextlib
import itertools
import os
import shutil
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
from converter_tests.core.environment import package_folder
from converter_tests.core.resources import cores

PACKAGES = {"tinynn": "tinynn", "litert": "litert_torch", "onnx": "onnxruntime"}
MODELS = "resnet18 resnet50 mobilenet_v2 densenet121 efficientnet_b4 inception_v3 fcn_resnet50 vgg11"
CONVENTIONAL = str(Path(__file__).absolute().with_name("conventional.py"))
SUITE = ("-m", "unittest", "converter_tests")


@dataclass(frozen=True)
class Run:
    seconds: float
    peak: float  # GB


@dataclass(frozen=True)
class Round:
    conventional: Run
    suite: Run
    stages: Counter[str]  # the suite's seconds, over all its workers


def measure(command: Sequence[str], ci: bool = False, watch: bool = True) -> Run:
    started = time.perf_counter()
    with tempfile.TemporaryFile("w+") as output:
        environ = {**os.environ, "IS_CI": str(int(ci)), "CI": "0", "ORT_DISABLE_TELEMETRY": "1"}
        process = psutil.Popen([sys.executable, *command], env=environ, stdout=output, stderr=output)
        peak = _peak_until_exit(process) if watch else 0
        process.wait()
        seconds = time.perf_counter() - started
        output.seek(0)
        if process.returncode:
            sys.exit(f"{command} failed:\n{output.read()[-4000:]}")
    print(f"{seconds:.1f} s, {peak / 1e9:.2f} GB: {' '.join(command)[-70:]}", file=sys.stderr)
    return Run(seconds, peak / 1e9)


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


def start_afresh(converter: str, models: Sequence[str]) -> None:
    Path("setup.cfg").write_text(f"[converter_tests]\ntarget = {converter}\nmodels = {' '.join(models)}\n")
    shutil.rmtree("out", ignore_errors=True)


def one_round(converter: str, models: Sequence[str]) -> Round:
    start_afresh(converter, models)
    conventional = measure([CONVENTIONAL, converter, *models], watch=False)
    suite = measure(SUITE, watch=False)
    results = store.load(Path("out")).results
    if sum(map(bool, results)) != len(models):
        sys.exit(f"not every model passed on {converter}, so the two checks did not do the same work")
    return Round(conventional, suite, sum((Counter(result.stage_seconds) for result in results), Counter()))


def speed_row(label: str, rounds: Sequence[Round]) -> tuple[str, ...]:
    ratios = [one.conventional.seconds / one.suite.seconds for one in rounds]
    converting = [one.stages["convert"] / (one.suite.seconds * cores()) for one in rounds]
    return (
        label,
        f"{median(one.conventional.seconds for one in rounds):.0f} s",
        f"{median(one.suite.seconds for one in rounds):.0f} s",
        f"**{median(ratios):.2f}**",
        ", ".join(f"{ratio:.2f}" for ratio in ratios),
        f"{median(converting):.0%}",
    )


def print_modes(converter: str, models: Sequence[str]) -> None:
    start_afresh(converter, models)
    runs = {"the conventional check": measure([CONVENTIONAL, converter, *models])}
    runs["this suite"] = measure(SUITE)
    runs["under `IS_CI`"] = measure(SUITE, ci=True)
    rows = [(name, f"{run.seconds:.0f}", f"{run.peak:.2f}") for name, run in runs.items()]
    print_table((f"{len(models)} models on `{converter}`", "seconds", "peak GB"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("converters", nargs="*", metavar="CONVERTER", help=", ".join(PACKAGES))
    parser.add_argument("--models", nargs="+", default=MODELS.split())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--memory", action="store_true")
    arguments = parser.parse_args()
    converters = arguments.converters or [name for name, package in PACKAGES.items() if package_folder(package)]
    if set(converters) - PACKAGES.keys():
        parser.error(f"a converter is one of {', '.join(PACKAGES)}")
    work = [(converter, arguments.models) for converter in converters]
    rows: list[tuple[str, ...]] = []
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        if arguments.memory:
            print_modes(*work[0])
            return
        for converter, models in work:
            label = f"{len(models)} models on `{converter}`"
            # In rounds, so that a slow spell of the machine falls on both alike.
            rounds = [one_round(converter, models) for _ in range(arguments.rounds)]
            rows.append(speed_row(label, rounds))
    print_table(("work", "conventional", "this suite", "speed", "each round", "the converter's share"), rows)


if __name__ == "__main__":
    main()
