"""Keeps a case's log within a limit, while its worker is still writing."""

import contextlib
import os
import signal
from pathlib import Path

from ..core.files import MIB

MAX_BYTES = 8 * MIB
_END = 2 * MIB  # what is kept of each end


def cap_log(log: Path | None, writer: int | None = None) -> None:
    """`writer` is the process group that appends to it. It is paused meanwhile, so that its last words are not lost."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        if log is None or log.stat().st_size <= MAX_BYTES:
            return
        if writer:
            os.killpg(writer, signal.SIGSTOP)
            stack.callback(os.killpg, writer, signal.SIGCONT)
        file = stack.enter_context(log.open("a+b"))
        file.seek(-_END, os.SEEK_END)
        tail = file.read()
        file.truncate(_END)
        file.write(f"\n[the middle is left out, since a log is limited to {MAX_BYTES // MIB} MiB]\n".encode() + tail)
