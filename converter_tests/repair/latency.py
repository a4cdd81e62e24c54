"""How long a file takes against PyTorch, each on one thread. A rewrite must not leave a file too slow to use."""

import statistics
import time
from collections.abc import Callable
from dataclasses import replace

import torch

from ..core.finding import FindingKind, Severity
from ..core.result import Latency
from ..targets.wiring import connect
from ..verdict import run_checks
from ..verdict.evidence import Evidence

_SLOW = 3  # times PyTorch's time
_WORTH_SAYING = 1.0  # milliseconds, below which the overhead of a call decides
_CALLS = 15
_SECONDS = 0.5  # after which it stops at two calls

SLOW_FILE = FindingKind(
    "slow-file", Severity.NOTE, "the file takes {times:.1f} times as long as PyTorch, each on one thread"
)


def run_checks_and_time(evidence: Evidence) -> None:
    run_checks(evidence)
    if evidence.has_fault:
        return
    subject = evidence.subject
    artifact = evidence.file.artifact
    arrays = subject.arrays(0)
    with replace(evidence.file.tools.on_cpu, threads=1).open(artifact) as file:
        runner = connect(file, artifact)
        file_ms = _milliseconds(lambda: runner.run(arrays))
    model = subject.model.get()
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with model.called():
        latency = Latency(file_ms, _milliseconds(lambda: model.call(subject.samples[0].inputs)))
    torch.set_num_threads(threads)
    evidence.figures = replace(evidence.figures, latency=latency)
    if file_ms > max(_SLOW * latency.pytorch_ms, _WORTH_SAYING):
        evidence.findings.append(SLOW_FILE(times=file_ms / latency.pytorch_ms))


def _milliseconds(call: Callable[[], object]) -> float:
    """Return the median after a first call, in the processor's time, which a busy machine hardly changes."""
    call()
    times: list[float] = []
    while len(times) < 2 or (len(times) < _CALLS and sum(times) < _SECONDS):
        started = time.process_time()
        call()
        times.append(time.process_time() - started)
    return float(f"{1000 * statistics.median(times):.3g}")
