"""The inside of a worker process: it runs tasks one at a time and sends plain data back."""

import contextlib
import faulthandler
import fcntl
import gc
import importlib
import itertools
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

from ..core.errors import describe

_parent: Connection | None = None
_threads = 1
_pid = 0
_log: Path | None = None
_passes = itertools.count(1)
_Item = TypeVar("_Item")
_COUNT_EVERY = 0.5  # seconds
_COLLECT_AFTER = 5  # seconds of work


def _send(kind: str, content: Any) -> None:
    assert _parent
    if os.getpid() != _pid:
        os._exit(0)  # a child that a model forked has run on into our code. It must not answer for the case
    # A model may have closed these.
    if sys.stdout is None or getattr(sys.stdout, "closed", False):
        sys.stdout = os.fdopen(1, "w", 1, errors="backslashreplace", closefd=False)
    if sys.stderr is None or getattr(sys.stderr, "closed", False):
        sys.stderr = os.fdopen(2, "w", 1, errors="backslashreplace", closefd=False)
    _parent.send((kind, content))


def report(progress: Any) -> None:
    """Tell the parent how far the task has come, in case it never returns."""
    if _parent:
        _send("progress", progress)


def counted(items: Sequence[_Item]) -> Iterator[_Item]:
    """Yield the inputs of a pass, and tell the parent how far it has come."""
    number = next(_passes) if items else 0
    started = told = time.monotonic()
    try:
        for done, item in enumerate(items):
            now = time.monotonic()
            if _parent and done and now - told > _COUNT_EVERY:
                _send("count", (number, done, len(items), (now - started) / done * (len(items) - done)))
                told = now
            yield item
    finally:
        if told != started:
            _send("count", None)


def report_to(connection: Connection, threads: int) -> None:
    """In a worker's own child, whose reports are for that worker."""
    global _parent, _pid, _threads
    _parent = connection
    _pid = os.getpid()
    _threads = threads


def relay(kind: str, content: Any, child: Connection, is_wanted: bool) -> None:
    """Pass on what a worker's own child has sent. A request for memory always goes through."""
    if kind == "reserve":
        reserve(content)
        child.send(None)
    elif _parent and is_wanted:
        _send(kind, content)


def log() -> Path | None:
    """Where this process's output goes."""
    return _log


def reserve(memory: int) -> None:
    """Wait until the running tasks leave this one so many bytes."""
    if _parent:
        _send("reserve", memory)
        _parent.recv()


def extend_time_limit(seconds: float) -> None:
    """For a search, which has a limit of its own."""
    if _parent:
        _send("extend", seconds)


def threads() -> int:
    """This worker's share of the cores."""
    return _threads


def die_with_parent(lifeline: int) -> None:
    """Kill this process group when the pipe's other end closes, however the parent ends."""
    if hasattr(fcntl, "F_SETSIG"):
        # The kernel does it, so it works even while native code holds the interpreter.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, fcntl.fcntl(lifeline, fcntl.F_GETFL) | os.O_ASYNC)
        return

    def watch() -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def send_output_to(log: Path | None) -> None:
    """At the level of descriptors, since much of the chatter comes from C++."""
    global _log
    _log = log
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()
    descriptor = os.open(log or os.devnull, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    os.close(descriptor)


def serve(channel: int, lifeline: int) -> None:
    global _parent, _threads, _pid, _passes
    _pid = os.getpid()
    os.setsid()
    die_with_parent(lifeline)
    os.set_inheritable(channel, False)
    with contextlib.suppress(OSError):
        # When memory runs out, the kernel should take a case rather than the run.
        Path("/proc/self/oom_score_adj").write_text("1000")
    faulthandler.enable()
    importlib.invalidate_caches()
    # Tracing allocates millions of objects that live on; at the default threshold they are scanned again and again.
    gc.set_threshold(50_000, 20, 20)
    gc.enable()
    _parent = Connection(channel)
    directory = os.getcwd()
    collected = 0.0
    while True:
        function, argument, log, _threads = _parent.recv()
        _passes = itertools.count(1)
        try:
            os.chdir(directory)
            send_output_to(log)
            if "torch" in sys.modules:
                sys.modules["torch"].set_num_threads(_threads)
            module, _, name = function.partition(":")
            answer = ("done", getattr(importlib.import_module(module), name)(argument))
        except BaseException as error:  # sys.exit() in a model included
            with contextlib.suppress(OSError, ValueError):
                traceback.print_exc()
            answer = ("raised", describe(error))
        send_output_to(None)
        _send(*answer)
        if time.process_time() - collected > _COLLECT_AFTER:  # a collection costs a tiny case a tenth of its time
            gc.collect()
            collected = time.process_time()
