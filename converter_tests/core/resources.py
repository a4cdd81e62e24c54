"""Cores and memory, within a container's limits, and what a case is expected to need."""

import contextlib
import ctypes
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from .files import GIB

CGROUP = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def memory_for(weight_bytes: int) -> int:
    """A worker's peak while it converts a model."""
    return int(1.5 * GIB + 7.5 * weight_bytes)


def with_margin(measured: int) -> int:
    """A worker's peak differs a little from run to run, and with what it converted before."""
    return int(1.15 * measured)


def _groups(controller: str) -> Iterator[Path]:
    """This process's control groups and their ancestors, of both versions: each may set a limit."""
    yield from (CGROUP, CGROUP / controller)
    for line in _read(MEMBERSHIP):
        _, _, rest = line.partition(":")
        controllers, _, own = rest.partition(":")
        if not controllers or controller in controllers.split(","):
            relative = Path(own.lstrip("/"))
            yield from (CGROUP / controllers / part for part in (relative, *relative.parents))


def _read(path: Path) -> list[str]:
    with contextlib.suppress(OSError):
        return path.read_text().split()
    return []


def _numbers(*paths: Path) -> list[int]:
    return [int(word) for path in paths for word in _read(path) if word.isdigit()]


def cores() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _groups("cpu"):
        quota = _numbers(group / "cpu.max", group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        if len(quota) == 2:
            count = min(count, math.ceil(quota[0] / quota[1]))
    return max(count, 1)


@functools.cache
def gpus() -> list[str]:
    """The NVIDIA GPUs that this process may use, as ``CUDA_VISIBLE_DEVICES`` names them."""
    count = ctypes.c_int(0)
    with contextlib.suppress(OSError):
        driver = ctypes.CDLL("libcuda.so.1")
        if driver.cuInit(0) == 0:
            driver.cuDeviceGetCount(ctypes.byref(count))
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    return chosen.split(",")[: count.value] if chosen else list(map(str, range(count.value)))


def _memory_limits() -> Iterator[tuple[int, int]]:
    """Each limit, and how much of it processes hold. File caches do not count, since they give way."""
    for group in _groups("memory"):
        words = _read(group / "memory.stat")
        usage = dict(zip(words[::2], words[1::2], strict=False))
        for limit in _numbers(group / "memory.max", group / "memory.limit_in_bytes"):
            yield limit, int(usage.get("anon", usage.get("total_rss", 0)))


def forget_peak() -> None:
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def peak_memory() -> int | None:
    """The most bytes that this process has held since `forget_peak`, where Linux tells."""
    words = _read(Path("/proc/self/status"))
    return int(words[words.index("VmHWM:") + 1]) * 1024 if "VmHWM:" in words else None


def total_memory() -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _memory_limits())])


def free_memory() -> int:
    return min([psutil.virtual_memory().available, *(limit - used for limit, used in _memory_limits())])
