"""The conventional serial check, the bare conversions and this suite, side by side on the same models.

    .venv/bin/python scripts/benchmark_speed.py [zoo] [custom] [memory] [--repeats 3]

Each is a process of its own, timed from start to exit. Memory is the peak PSS of its whole process tree.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from benchmarking import cases_for, print_table

from converter_tests.runners.resources import cores

ZOO = (
    "alexnet googlenet mnasnet0_5 mobilenet_v2 mobilenet_v3_small regnet_x_400mf resnet18 resnet34 "
    "shufflenet_v2_x0_5 squeezenet1_0 squeezenet1_1 vgg11"
)


def serial(models: list[str], compare: bool) -> None:
    """One model after another as initialised, each freed before the next. Without `compare`, it only converts."""
    import importlib

    import litert_torch
    import numpy as np
    import torch
    import torchvision

    for case in cases_for(models, ["litert"], Path("out")):
        name, home = case.model.attribute, case.model.location
        model = (getattr(importlib.import_module(home), name)() if home else torchvision.models.get_model(name)).eval()
        if hasattr(model, "example_inputs"):
            example = model.example_inputs()
            inputs = tuple(example.values()) if isinstance(example, dict) else example
        else:
            shapes = getattr(model, "custom_input_shape", (1, 3, 224, 224))
            inputs = tuple(map(torch.ones, shapes if isinstance(shapes[0], tuple) else [shapes]))
        with contextlib.suppress(Exception), torch.no_grad():
            images = [index for index, tensor in enumerate(inputs) if tensor.ndim == 4]
            last = tuple(t.permute(0, 2, 3, 1).contiguous() if t.ndim == 4 else t for t in inputs)
            wrapped = litert_torch.to_channel_last_io(model, args=images) if images else model
            litert_torch.convert(wrapped.eval(), last).export("model.tflite")
            if compare:
                import tensorflow as tf

                wanted = torch.utils._pytree.tree_leaves(model(*inputs))
                run = tf.lite.Interpreter("model.tflite").get_signature_runner()
                got = run(**{f"args_{index}": tensor.numpy() for index, tensor in enumerate(last)})
                print(name, all(np.allclose(got[f"output_{i}"], w, rtol=1e-2, atol=1e-5) for i, w in enumerate(wanted)))
        model = wrapped = run = None
        gc.collect()


def measure(command: list[str], folder: str, ci: bool = False) -> tuple[float, float]:
    """Seconds, and peak GB."""
    started, peak = time.perf_counter(), 0
    environ = {**os.environ, "IS_CI": str(int(ci))}
    with tempfile.TemporaryFile() as log:
        process = psutil.Popen([sys.executable, *command], cwd=folder, env=environ, stdout=log, stderr=log)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(p.memory_full_info().pss for p in (process, *process.children(recursive=True))))
            with contextlib.suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                process.wait(0.2 if ci else 0.5)
        log.seek(0)
        if process.returncode:
            sys.exit(f"{command} failed:\n{log.read().decode()[-2000:]}")
    return time.perf_counter() - started, peak / 1e9


def _suite(models: list[str]) -> list[str]:
    return ["-m", "converter_tests", "run", *models, "--target", "litert", "--force"]


def _convertible(patterns: list[str], folder: str) -> list[str]:
    """The models that the shipped blacklist leaves in, so that all three do the same work."""
    command = [sys.executable, "-m", "converter_tests", "list", *patterns, "--target", "litert"]
    lines = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout.splitlines()
    return [line for line in lines if " " not in line]


def compare_speed(patterns: list[str], repeats: int, folder: str) -> None:
    models = _convertible(patterns, folder)
    commands = {
        "conventional": [__file__, "--serial", "compare", *models],
        "bare": [__file__, "--serial", "convert", *models],
        "suite": _suite(models),
    }
    runs = [{name: measure(command, folder) for name, command in commands.items()} for _ in range(repeats)]
    seconds, peaks = ({name: statistics.median(run[name][i] for run in runs) for name in commands} for i in (0, 1))
    rows = [
        (name, f"{seconds[name]:.1f}", ", ".join(f"{run[name][0]:.1f}" for run in runs), f"{peaks[name]:.2f}")
        for name in commands
    ]
    print_table((f"{len(models)} models", "median seconds", "each run", "peak GB"), rows)
    print(f"speed: {seconds['conventional'] / seconds['suite']:.2f} times the conventional check's")
    print(f"time: {seconds['suite'] / (seconds['bare'] / cores()):.2f} times the floor (bare / {cores()} cores)")
    print(f"memory: {peaks['suite'] / peaks['conventional']:.2f} times the conventional check's\n", flush=True)


def compare_memory(folder: str) -> None:
    """Under IS_CI. VGG-11 is the largest of the 50 cases."""
    zoo = ZOO.split()
    many = [*_convertible(["custom/*"], folder)[: 50 - len(zoo)], *zoo]
    rows = [
        (name, *(f"{figure:.2f}" for figure in measure(_suite(models), folder, ci=True)))
        for name, models in (("vgg11 alone", ["vgg11"]), ("50 cases, the 12 among them", many))
    ]
    print_table(("under IS_CI", "seconds", "peak GB"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["zoo", "custom", "memory"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--serial", choices=("compare", "convert"), help=argparse.SUPPRESS)
    arguments = parser.parse_intermixed_args()
    if arguments.serial:
        return serial(arguments.parts, arguments.serial == "compare")
    with tempfile.TemporaryDirectory() as folder:
        for part in arguments.parts:
            if part == "memory":
                compare_memory(folder)
            else:
                compare_speed({"zoo": ZOO.split(), "custom": ["custom/*"]}[part], arguments.repeats, folder)


if __name__ == "__main__":
    main()
