"""The fork server: it imports the heavy packages once, and each worker starts as a copy of it.

multiprocessing's own is one per program and shared with the user's code, fixes its imports at its first start, and
runs the user's main script again in every child. ``case/forking.py`` is the code that it runs.
"""

import atexit
import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from multiprocessing.reduction import sendfds
from typing import Any

from ..core.errors import PACKAGE

_BOOT = "import sys; sys.path[:] = sys.argv[3:]; from converter_tests.case.forking import serve; serve()"
# The environment of the server and its workers is the caller's, plus these.
_DEFAULTS = {
    # Workers run side by side and set their own thread counts; a pool started at import would only compete.
    "OPENBLAS_NUM_THREADS": "1",
    # A thread that spins while it waits takes the core from the one that it waits for, wherever the machine is busy.
    "OMP_WAIT_POLICY": "PASSIVE",
    # Huge pages for large allocations. Page faults are otherwise a quarter of a large model's time.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
    "TOKENIZERS_PARALLELISM": "false",
    "TF_CPP_MIN_LOG_LEVEL": "2",
    # CUDA does not survive a fork. torchao and TVM ask torch about it as they are imported, which would start it.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    "JAX_PLATFORMS": "cpu",
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def _search_path() -> list[str]:
    path = [os.path.abspath(entry) for entry in sys.path]
    return path if str(PACKAGE.parent) in path else [*path, str(PACKAGE.parent)]


class Server:
    """The caller's handle on a fork server."""

    def __init__(self) -> None:
        # Where a standard stream is closed, a socket would get its number, and then be replaced in the child.
        while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
            pass
        os.close(spare)
        self._socket, childs_end = socket.socketpair()
        lifeline, self._lifeline = os.pipe()
        self._connection = Connection(os.dup(self._socket.fileno()))
        self._lock = threading.Lock()
        self._owner = os.getpid()
        self._process = subprocess.Popen(
            [sys.executable, "-c", _BOOT, str(childs_end.fileno()), str(lifeline), *_search_path()],
            pass_fds=(childs_end.fileno(), lifeline),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={**_DEFAULTS, **os.environ},
            start_new_session=True,
        )
        childs_end.close()
        os.close(lifeline)
        self.pid = self._process.pid
        atexit.register(self.stop)

    @property
    def usable(self) -> bool:
        return self._owner == os.getpid() and self._process.poll() is None

    def _ask(self, request: tuple[Any, ...], descriptors: Sequence[int] = ()) -> int:
        with self._lock:
            try:
                self._connection.send(request)
                if descriptors:
                    sendfds(self._socket, list(descriptors))
                return int(self._connection.recv())
            except BaseException:
                self.stop()  # its answer would otherwise reach the next question
                raise

    def start_importing(self, name: str) -> None:
        """Return at once, so that the caller's own start takes place meanwhile."""
        with self._lock:
            self._connection.send(("import", name))

    def fork(self, preload: Sequence[str], environ: Mapping[str, str], channel: int, lifeline: int) -> int:
        """Start a worker on the two descriptors, and return its process id."""
        request = "fork", preload, _search_path(), {**_DEFAULTS, **os.environ, **environ}, os.getcwd()
        return self._ask(request, (channel, lifeline))

    def reap(self, pid: int) -> int | None:
        """Kill a worker and all that it started, and return its exit code: negative for a signal."""
        for kill in (os.killpg, os.kill):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                kill(pid, signal.SIGKILL)
        try:
            return self._ask(("reap", pid))
        except (OSError, EOFError):
            return None

    def stop(self) -> None:
        if self.usable:
            self._process.kill()
            self._process.wait()


_shared: Server | None = None


def shared() -> Server:
    """The server of this process, kept between runs so that only the first pays for the imports."""
    global _shared
    if _shared is None or not _shared.usable:
        _shared = Server()
    return _shared
