"""Runs a file on a subject's samples, and keeps what it returned."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..core.artifact import Artifact
from ..core.errors import CannotHold, Reworded, UsageError, describe
from ..model.subject import Subject
from ..targets.toolchain import Toolchain
from ..targets.wiring import Runner, connect

_TIMED_CALLS = 3


@dataclass(frozen=True)
class FileRun:
    tools: Toolchain
    artifact: Artifact
    outputs: Sequence[list[np.ndarray] | None]  # for each sample. None stands for a probe that it was not run on
    lacks: tuple[int, ...] = ()  # the model's inputs that the file does not have
    error: tuple[int, Exception] | None = None  # the probe on which it raised, and what
    latency_ms: float | None = None

    @property
    def ran(self) -> list[list[np.ndarray]]:
        return [outputs for outputs in self.outputs if outputs is not None]


def run_file(
    tools: Toolchain, artifact: Artifact, runner: Runner, subject: Subject, probes: bool = True, timed: bool = False
) -> FileRun:
    """A file that raises on an ordinary input raises here. One that does so on a probe is still judged on the rest."""
    outputs: list[list[np.ndarray] | None] = [None] * len(subject.samples)
    for place, sample in enumerate(subject.samples if probes else subject.ordinary):
        print(f"running the file {sample.words}", flush=True)  # a crash is reported with its last output
        if not (subject.state and place):
            runner.reset()
        try:
            outputs[place] = list(runner.run(subject.arrays(place)))
        except CannotHold:
            if not sample.is_probe:
                raise
            if subject.state:  # the later calls would follow another history than PyTorch's
                break
        except Exception as error:
            if sample.is_probe:
                return FileRun(tools, artifact, outputs, runner.lacks, error=(place, error))
            if not place or isinstance(error, UsageError):
                raise
            raise Reworded(f"{describe(error)} [{sample.words}]") from error
    latency = _latency(runner, subject.arrays(0)) if timed else None
    return FileRun(tools, artifact, outputs, runner.lacks, latency_ms=latency)


def open_and_run(
    tools: Toolchain, artifact: Artifact, subject: Subject, probes: bool = True, timed: bool = False
) -> FileRun:
    with tools.open(artifact) as file:
        return run_file(tools, artifact, connect(file, artifact), subject, probes, timed)


def _latency(runner: Runner, arrays: Sequence[np.ndarray]) -> float:
    """Return the median time of a call, in milliseconds. The runner is already warm."""
    times = []
    for _ in range(_TIMED_CALLS):
        started = time.perf_counter()
        runner.run(arrays)
        times.append(time.perf_counter() - started)
    return round(1000 * statistics.median(times), 2)
