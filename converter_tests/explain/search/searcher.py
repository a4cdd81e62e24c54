"""Asks workers whether parts fail, remembers the answers, and watches the clock."""

import itertools
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from ...core import resources
from ...core.case import Job
from ...core.errors import OutOfTime
from ...core.files import clear
from ...core.result import Result, Stage
from ...reports.messages import outcome as describe_outcome
from ...run.local import result_of, task_for
from ...run.pool import Outcome, Pool, WorkerTask
from ..part import WORKER, Part, PartRequest, fails_alike
from .narrowing import Effort, PartTest


class Searcher:
    def __init__(self, job: Job, pool: Pool, timeout: float, say: Callable[[str], None]) -> None:
        self.job = job
        self.say = say
        self.whole: Result | None = None
        self.deadline = float("inf")
        self.history: dict[Part, list[Result]] = defaultdict(list)
        self.timeout = timeout
        self._pool = pool
        self._flying: Counter[Part] = Counter()
        self._numbers = itertools.count(1)
        self._tries: set[int] = set()
        self._answers: dict[int, Outcome] = {}
        self._tasks = 0

    def _start(self, function: str, part: Part, **fields: Any) -> WorkerTask:
        folder = self.job.folder / "search" / str(next(self._numbers))
        clear(folder)
        request = PartRequest(self.job, part, folder, **fields)
        task = task_for(self.job, self.timeout + request.seconds, function, request)
        return self.submit(replace(task, log=folder / "log.txt"))

    def ask(self, function: str, part: Part, **fields: Any) -> Outcome:
        """Have a worker call that function of `explain.answers` on a request with these fields."""
        return self.wait(self._start(f"{WORKER}:{function}", part, **fields))

    def operators(self, part: Part) -> tuple[str, ...]:
        """Return the names of a module's operators. There are none if it cannot be exported."""
        return self.ask("operators", part).value or ()

    def use_every_core(self) -> None:
        self._pool.threads = resources.cores()

    def submit(self, task: WorkerTask) -> WorkerTask:
        self._tasks += 1
        self._pool.submit(task)
        return task

    def try_part(self, part: Part, blame: bool = False) -> None:
        self._flying[part] += 1
        self._tries.add(id(self._start(f"{WORKER}:test_part", part, blame=blame).argument))

    def step(self) -> None:
        if time.monotonic() > self.deadline:
            raise OutOfTime
        outcome = self._pool.poll()
        if not outcome:
            return
        self._tasks -= 1
        request = outcome.task.argument
        if id(request) not in self._tries:
            self._answers[id(request)] = outcome
            return
        self._tries.remove(id(request))
        result = result_of(replace(self.job, folder=request.folder), outcome) if outcome.failure else outcome.value
        self._flying[request.part] -= 1
        self.history[request.part].append(result)
        if not result.failed:
            clear(request.folder)
        self.say(
            f"  {request.part}: {'cannot be run alone' if result.stage is Stage.BUILD else describe_outcome(result)}"
        )

    def wait(self, task: WorkerTask, meanwhile: Iterable[Part] = ()) -> Outcome:
        """`meanwhile` are parts that idle workers may try, until one of them fails."""
        ahead = iter(meanwhile)
        tried: list[Part] = []
        while id(task.argument) not in self._answers:
            hopeful = not any(result.failed for part in tried for result in self.history[part])
            part = next(ahead, None) if hopeful and self._tasks < self._pool.jobs else None
            if part:
                tried.append(part)
                self.try_part(part)
            else:
                self.step()
        return self._answers.pop(id(task.argument))

    def settle(self, parts: Iterable[Part]) -> None:
        parts = list(parts)
        while any(self._flying[part] for part in parts):
            self.step()

    def failures(self, part: Part) -> list[Result]:
        assert self.whole is not None
        return [result for result in self.history[part] if fails_alike(self.whole, result)]

    @property
    def intermittent(self) -> bool:
        """Whether some part has been seen both to fail and to pass."""
        return any(
            self.failures(part) and not all(r.failed for r in results) for part, results in list(self.history.items())
        )

    def test_with(self, repeats: int) -> PartTest:
        """Return the test that the search is handed."""

        def test(parts: Sequence[Part], effort: Effort) -> Part | None:
            is_repeated = effort is Effort.REPEATEDLY or (effort is Effort.AS_NEEDED and self.intermittent)
            return self.first_failing(parts, repeats if is_repeated else 1)

        return test

    def first_failing(self, parts: Sequence[Part], attempts: int) -> Part | None:
        """All are tried once before any is tried again, so a fault that always shows costs no repeats."""
        for attempt in range(1, attempts + 1):
            while True:
                found = next((part for part in parts if self.failures(part)), None)
                if found:
                    return found
                # A part that fails in another way would do so again.
                open_parts = [
                    p for p in parts if len(self.history[p]) < attempt and not any(map(_settles, self.history[p]))
                ]
                if not open_parts:
                    break
                unstarted = (part for part in open_parts if len(self.history[part]) + self._flying[part] < attempt)
                part = next(unstarted, None)
                if part and self._tasks < self._pool.jobs:
                    self.try_part(part)
                else:
                    self.step()
        return None

    def abandon(self) -> None:
        """Stop whatever is running."""
        self._pool.cancel()
        self._flying.clear()
        self._tries.clear()
        self._tasks = 0


def _settles(result: Result) -> bool:
    return result.failed and result.stage is not Stage.COMPARE
