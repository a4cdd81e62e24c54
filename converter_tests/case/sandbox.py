"""A child of a worker that converts for it, so that a crash costs one sample and not the whole operator.

The worker itself converts nothing and uses one thread, so it can always fork another.
"""

import os
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from typing import Any

import psutil
import torch

from ..core.files import GIB
from . import process

_BLOAT = 2 * GIB


@dataclass(frozen=True)
class Death:
    exit_code: int | None  # None for a timeout
    progress: Any  # the last that the child reported


class Sandbox:
    def __init__(self) -> None:
        self._child: tuple[int, Connection] | None = None
        self.calls = 0  # that the present child has answered

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...], timeout: float) -> Any:
        """What the function returns, or a `Death`."""
        pid, connection = self._child = self._child or _fork()
        connection.send((function, arguments, process.log()))
        progress = None
        try:
            while connection.poll(timeout):
                kind, content = connection.recv()
                if kind == "progress":
                    progress = content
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
        return Death(None, progress)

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


def _fork() -> tuple[int, Connection]:
    ours, theirs = Pipe()
    sys.stdout.flush()
    pid = os.fork()
    if pid:
        theirs.close()
        return pid, ours
    try:
        ours.close()
        process.report_to(theirs)
        while True:
            function, arguments, log = theirs.recv()
            process.send_output_to(log)
            answer = function(*arguments)
            sys.stdout.flush()
            theirs.send(("done" if _is_undisturbed() else "last", answer))
    finally:
        os._exit(1)


def _is_undisturbed() -> bool:
    """An exception while tracing can leave torch in a mode of its own."""
    modes = torch._C._len_torch_dispatch_stack() + torch._C._len_torch_function_stack()
    tracing = torch.jit.is_tracing() or torch.compiler.is_compiling() or torch.onnx.is_in_onnx_export()
    return not modes and not tracing and torch.is_grad_enabled()
