"""Runs tasks in worker processes, as many at once as cores and memory allow. A dead worker costs only its task."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from multiprocessing.connection import Pipe, wait
from pathlib import Path
from typing import Any

import psutil

from ..core import resources
from ..core.case import Count
from ..core.errors import UsageError, cause_of_death
from ..core.files import GIB, MIB
from ..core.result import Status
from . import server

# Keeps a case's log within a limit, while its worker is still writing.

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


_TICK = 0.25
_BLOAT = GIB  # a worker that has grown by this much is replaced


@dataclass(frozen=True)
class WorkerTask:
    function: str  # module:name, imported in the worker
    argument: Any
    timeout: float
    log: Path | None = None
    memory: int = resources.memory_for(0)
    # Users' code can change a process for good, so a worker serves only tasks that load the same.
    user_code: str = ""
    alone: bool = False
    # Tasks in one group share an export, so they do not run at the same time while there is other work.
    group: object = None
    unwanted: tuple[str, ...] = ()  # modules that its worker should start without
    gpu: bool = False  # it gets one to itself, in a worker of its own
    memory_is_known: bool = False  # `memory` was measured, so it counts for more than the worker's own estimate


@dataclass(frozen=True)
class Outcome:
    task: WorkerTask
    value: Any = None
    failure: Status | None = None  # when the task returned nothing: ERROR, CRASH or TIMEOUT
    detail: str = ""
    progress: Any = None  # the last that the task reported
    seconds: float = 0.0
    exit_code: int | None = None  # of a crash; negative for a signal


class _Worker:
    def __init__(self, preload: Sequence[str], user_code: str, gpu: str | None) -> None:
        self.user_code = user_code
        self.gpu = gpu
        environ = {"CUDA_VISIBLE_DEVICES": gpu} if gpu else {}
        self.connection, childs_end = Pipe()
        lifeline, self._lifeline = os.pipe()
        try:
            try:
                self._server = server.shared()
                self.pid = self._server.fork(preload, environ, childs_end.fileno(), lifeline)
            except (OSError, EOFError):
                # An import killed the server. Without preloading it kills a worker, whose log shows why.
                self._server = server.shared()
                self.pid = self._server.fork((), environ, childs_end.fileno(), lifeline)
        except (OSError, EOFError) as error:
            raise UsageError(f"cannot start a worker process: {error!r}") from None
        finally:
            childs_end.close()
            os.close(lifeline)
        self.size_at_start = psutil.Process(self._server.pid).memory_info().rss

    def size(self) -> int:
        """Resident bytes: 0 once it is dead."""
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self.pid)
            if process.status() != psutil.STATUS_ZOMBIE:
                return max(process.memory_info().rss, 1)
        return 0

    def stop(self) -> int | None:
        code = self._server.reap(self.pid)
        self.connection.close()
        os.close(self._lifeline)
        return code


@dataclass
class _Running:
    task: WorkerTask
    started: float
    memory: int
    wants: int = 0  # more memory, for which it is waiting
    waiting_since: float = 0.0
    progress: Any = None
    count: Count = None
    had_company: bool = False


class Pool:
    """Submit tasks, then iterate for their outcomes in the order in which they end."""

    def __init__(
        self,
        preload: Sequence[str] = (),
        jobs: int | None = None,
        memory_gib: float | None = None,
        reuse: Callable[[Outcome], bool] = lambda outcome: True,
        on_tick: Callable[[Sequence[tuple[WorkerTask, Any, Count]]], None] = lambda running: None,
        on_start: Callable[[WorkerTask], None] = lambda task: None,
    ) -> None:
        self.jobs = jobs or resources.cores()
        self._preload = preload
        self._reuse = reuse
        self._on_tick = on_tick
        self._on_start = on_start
        self._memory = memory_gib * GIB if memory_gib else resources.free_memory()
        self._pending: deque[WorkerTask] = deque()
        self._running: dict[_Worker, _Running] = {}
        self._idle: list[_Worker] = []
        self.threads = max(resources.cores() // self.jobs, 1)

    def __enter__(self) -> Pool:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()
        while self._idle:
            self._idle.pop().stop()

    def submit(self, task: WorkerTask) -> None:
        self._pending.append(task)

    def cancel(self) -> None:
        """Drop what is waiting, and kill what is running."""
        self._pending.clear()
        while self._running:
            self._running.popitem()[0].stop()

    def __iter__(self) -> Iterator[Outcome]:
        while self._pending or self._running:
            outcome = self.poll()
            if outcome:
                yield outcome

    def poll(self) -> Outcome | None:
        """Start what fits, and wait a moment for something to end."""
        self._grant()
        while self._pending and len(self._running) < self.jobs and (task := self._next_that_fits()):
            self._start(task)
        self._on_tick([(state.task, state.progress, state.count) for state in self._running.values()])
        wait([worker.connection for worker in self._running], _TICK)
        for worker in list(self._running):
            outcome = self._look_at(worker)
            if outcome:
                return outcome
        return None

    def _reserved(self) -> int:
        return sum(state.memory for state in self._running.values())

    def _grant(self) -> None:
        for worker, state in self._running.items():
            # When all are waiting, one must go ahead whatever it needs.
            stuck = all(other.wants for other in self._running.values())
            if state.wants and (stuck or self._reserved() - state.memory + state.wants <= self._memory):
                state.memory = state.wants
                state.wants = 0
                state.started += time.monotonic() - state.waiting_since
                with contextlib.suppress(OSError):
                    worker.connection.send(None)

    def _next_that_fits(self) -> WorkerTask | None:
        if not self._running:
            return self._pending.popleft()
        if self._pending[0].alone or any(state.wants or state.task.alone for state in self._running.values()):
            return None
        room = self._memory - self._reserved()
        busy = {state.task.group for state in self._running.values()} - {None}
        gpus_taken = any(worker.gpu is not None for worker in self._running) and not self._free_gpus()
        ready = (i for i, task in enumerate(self._pending) if task.group not in busy and not (task.gpu and gpus_taken))
        # Large tasks come first, so the last one is the likeliest to fit beside them.
        for index in (next(ready, 0), -1):
            task = self._pending[index]
            if task.memory <= room and not task.alone and not (task.gpu and gpus_taken):
                del self._pending[index]
                return task
        return None

    def _free_gpus(self) -> list[str]:
        """With no GPU at all, tasks take turns on a nameless one, and fail by themselves."""
        taken = {worker.gpu for worker in self._running}
        return [gpu for gpu in resources.gpus() or [""] if gpu not in taken]

    def _start(self, task: WorkerTask) -> None:
        self._on_start(task)
        worker = None
        while self._idle and worker is None and not task.gpu:
            worker = self._idle.pop()
            if worker.user_code != task.user_code or not worker.size():
                worker.stop()
                worker = None
        preload = [name for name in self._preload if name not in task.unwanted]
        worker = worker or _Worker(preload, task.user_code, self._free_gpus()[0] if task.gpu else None)
        self._running[worker] = _Running(task, time.monotonic(), task.memory)
        for state in self._running.values():
            state.had_company |= len(self._running) > 1
        with contextlib.suppress(OSError):  # a worker that has just died is noticed as a crash
            worker.connection.send((task.function, task.argument, task.log, self.threads))

    def _look_at(self, worker: _Worker) -> Outcome | None:
        state = self._running[worker]
        cap_log(state.task.log, worker.pid)
        alive = worker.size() > 0  # asked first, so that a last message is still read
        try:
            while worker.connection.poll():
                kind, content = worker.connection.recv()
                if kind == "progress":
                    state.progress = content
                elif kind == "count":
                    state.count = content
                elif kind == "extend":
                    state.task = replace(state.task, timeout=state.task.timeout + content)
                elif kind == "reserve":
                    state.wants = state.memory if state.task.memory_is_known else max(content, state.memory)
                    state.waiting_since = time.monotonic()
                elif kind == "done":
                    return self._finish(worker, value=content)
                else:
                    return self._finish(worker, failure=Status.ERROR, detail=content)
        except (EOFError, OSError):
            alive = False
        if not alive:
            return self._bury(worker)
        if not state.wants and time.monotonic() - state.started > state.task.timeout:
            detail = f"no result within {state.task.timeout:g} s; --timeout sets the limit"
            return self._finish(worker, failure=Status.TIMEOUT, detail=detail)
        return None

    def _outcome(self, state: _Running, **fields: Any) -> Outcome:
        cap_log(state.task.log)
        return Outcome(state.task, progress=state.progress, seconds=time.monotonic() - state.started, **fields)

    def _finish(self, worker: _Worker, **fields: Any) -> Outcome:
        outcome = self._outcome(self._running.pop(worker), **fields)
        sound = outcome.failure is None and not outcome.task.gpu and self._reuse(outcome)
        if sound and worker.size() < worker.size_at_start + _BLOAT:
            self._idle.append(worker)
        else:
            worker.stop()
        return outcome

    def _bury(self, worker: _Worker) -> Outcome | None:
        state = self._running.pop(worker)
        code = worker.stop()
        if code == -signal.SIGKILL and state.had_company and not state.task.alone:
            # A neighbour may have taken the memory: the verdict comes from a second try, alone.
            self._pending.appendleft(replace(state.task, alone=True))
            return None
        return self._outcome(state, failure=Status.CRASH, detail=cause_of_death(code), exit_code=code)
