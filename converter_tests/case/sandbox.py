"""A child of a worker that converts for it, so that a crash costs one conversion and not the whole case.

The worker itself converts nothing and uses one thread, so it can always fork another.
"""

import os
import signal
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from typing import Any

import psutil
import torch

from ..core.case import Job
from ..core.errors import Fault, cause_of_death
from ..core.files import GIB
from ..core.result import Result, Stage, Status, not_compared, with_failure
from . import process

_BLOAT = 2 * GIB


@dataclass(frozen=True)
class Death:
    exit_code: int | None  # None for a timeout
    progress: Any  # the last that the child reported
    timeout: float | None = None

    @property
    def was_killed(self) -> bool:
        """As when memory runs out, for which a neighbour may be to blame."""
        return self.exit_code == -signal.SIGKILL

    def as_result(self, job: Job) -> Result:
        stage, result = self.progress or (Stage.BUILD, not_compared(*job.case.key))
        if self.exit_code is None:
            return with_failure(result, stage, Status.TIMEOUT, f"no result within {self.timeout} s")
        return with_failure(result, stage, Status.CRASH, cause_of_death(self.exit_code), Fault(str(self.exit_code)))


class Sandbox:
    """With `is_relayed`, the parent hears the child's progress as the worker's own."""

    def __init__(self, threads: int = 1, is_relayed: bool = False) -> None:
        self._threads = threads
        self._is_relayed = is_relayed
        self._child: tuple[int, Connection] | None = None
        self.calls = 0  # that the present child has answered

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...], timeout: float | None) -> Any:
        """Return what the function does, or a `Death`. A fresh child inherits its call, so that need not pickle."""
        request = function, arguments, process.log()
        if self._child:
            self._child[1].send(request)
        pid, connection = self._child = self._child or _fork(request, self._threads)
        progress = None
        try:
            while connection.poll(timeout):
                kind, content = connection.recv()
                if kind not in ("done", "last"):
                    progress = content if kind == "progress" else progress
                    process.relay(kind, content, connection, self._is_relayed)
                    continue
                self.calls += 1
                if (
                    kind == "last"
                    or psutil.Process(pid).memory_info().rss > psutil.Process().memory_info().rss + _BLOAT
                ):
                    self.stop()
                return content
        except EOFError:
            return Death(self.stop(), progress)
        self.stop()
        return Death(None, progress, timeout)

    def stop(self) -> int:
        """The next call gets a fresh child. Returns this one's exit code."""
        if self._child is None:
            return 0
        (pid, connection) = self._child
        self._child = None
        self.calls = 0
        os.kill(pid, signal.SIGKILL)
        connection.close()
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _fork(request: tuple[Any, ...], threads: int) -> tuple[int, Connection]:
    ours, theirs = Pipe()
    sys.stdout.flush()
    pid = os.fork()
    if pid:
        theirs.close()
        return pid, ours
    try:
        ours.close()
        process.report_to(theirs, threads)
        torch.set_num_threads(threads)
        while True:
            function, arguments, log = request
            process.send_output_to(log)
            answer = function(*arguments)
            sys.stdout.flush()
            theirs.send(("done" if _is_undisturbed() else "last", answer))
            request = theirs.recv()
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)


def _is_undisturbed() -> bool:
    """An exception while tracing can leave torch in a mode of its own."""
    modes = torch._C._len_torch_dispatch_stack() + torch._C._len_torch_function_stack()
    tracing = torch.jit.is_tracing() or torch.compiler.is_compiling() or torch.onnx.is_in_onnx_export()
    return not modes and not tracing and torch.is_grad_enabled()
