"""How much of the file the GPU ran. What it refuses falls back to the CPU, where the GPU is not being tested."""

from ..core.finding import FindingKind, Severity
from .evidence import Evidence, Observations

NOT_ON_GPU = FindingKind("not-on-gpu", Severity.BLIND, "this shows nothing about a GPU: all of the file ran on the CPU")
PARTLY_ON_CPU = FindingKind(
    "partly-on-cpu", Severity.UNCHECKED, "the GPU for {count} of {total} operators, which ran on the CPU in float32"
)


def check_gpu_share(evidence: Evidence) -> Observations:
    gpu = evidence.runner.gpu
    if gpu is None:
        return
    if not gpu.on_gpu:
        yield NOT_ON_GPU()
    elif gpu.on_gpu < gpu.operators:
        yield PARTLY_ON_CPU(count=gpu.operators - gpu.on_gpu, total=gpu.operators)
