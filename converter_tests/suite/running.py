"""The cases of one test class, and the run of those that the test runner has selected."""

import contextlib
import os
import unittest
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ..core.case import Job
from ..core.errors import UsageError, some
from ..core.model_settings import Weights
from ..core.result import Key, Result
from ..core.text import printable
from ..reports.messages import pass_summary
from ..reports.progress import ProgressLines, header, say
from ..run.selection import despite_blacklist, is_one_skipped_model
from ..run.session import Session, record_refusal
from ..run.settings import Settings, idle_settings, output_folder

# There is one session for each output folder, so that results.json covers every suite of this process.
_sessions: dict[Path, Session] = {}
_under_way: set[Path] = set()  # the folders in which a suite has started its cases
SUITES: "weakref.WeakSet[Suite]" = weakref.WeakSet()


def has_session(out: Path) -> bool:
    return out in _sessions


def xdist_worker() -> str:
    """Return the name of this worker of pytest-xdist, or nothing outside one."""
    return os.environ.get("PYTEST_XDIST_WORKER", "")


def usual_folder() -> Path:
    """Return this process's output folder, even if its other settings are wrong."""
    return output_folder(None) / xdist_worker()


def refuse(out: Path, culprit: str, reason: str) -> None:
    """Keep the reports from being green, since some of the run's tests cannot start."""
    if out not in _sessions:
        record_refusal(out, reason)
        return
    with contextlib.suppress(UsageError), _sessions[out] as session:
        session.ledger.expect([(culprit, "")], culprit)
        session.ledger.refuse(f"{culprit}: {reason}")


class Suite:
    def __init__(
        self,
        name: str,
        settings: Settings,
        jobs: Mapping[str, Job] | None = None,
        unsharded: Sequence[Job] = (),
        warnings: Sequence[str] = (),
        problem: str = "",
    ) -> None:
        """`jobs` are this shard's, by the names of their tests. A `problem` with the settings leaves none."""
        self.name = name
        self.settings = settings
        self.jobs = dict(jobs or {})
        self.problem = problem
        self._unsharded = unsharded
        self._warnings = list(warnings)
        # unittest makes one instance for each selected test before it runs any: that is how the selection is known.
        self.loaded: weakref.WeakValueDictionary[str, unittest.TestCase] = weakref.WeakValueDictionary()
        self.collected: list[str] | None = None  # the tests that pytest has selected
        self.was_loaded = False
        self.upcoming = True  # until it starts, or is known to be marked for skipping
        self.fail_fast = False
        self._open = contextlib.ExitStack()
        self._started: dict[str, Job] = {}
        self._results: Iterator[Result] = iter(())
        self._ready: dict[Key, Result] = {}
        self._unreported: list[Result] = []
        SUITES.add(self)

    def announce(self) -> None:
        """Replace the last run's reports as soon as one of its tests is selected, since others may run before it."""
        out = self.settings.out
        if out not in _sessions and self.upcoming and ((self.problem and self.was_loaded) or self._selected()):
            _sessions[out] = Session(self.settings)
            with contextlib.suppress(UsageError), _sessions[out]:  # its first test meets that error too, and reports it
                pass

    def result(self, test: unittest.TestCase, name: str) -> Result:
        """Wait for one test's result. The first call starts all the selected cases."""
        key = self.jobs[name].case.key
        try:
            if name in self._started:
                self._progress.mid_line = True
            else:
                self._start(test, name)
            while key not in self._ready:
                result = next(self._results, None)
                if result is None:
                    raise UsageError("the run was stopped before this test's turn")
                self._ready[result.key] = result
                self._unreported.append(result)
                self._progress.finished(result)
        except BaseException:
            self.close()
            raise
        return self._ready[key]

    def _selected(self) -> dict[str, Job]:
        names = list(self.loaded) if self.collected is None else self.collected
        return {name: self.jobs[name] for name in names if name in self.jobs}

    @property
    def _neighbours(self) -> list["Suite"]:
        """The suites that share its output folder, with itself."""
        return [suite for suite in SUITES if suite.settings.out == self.settings.out]

    def _start(self, test: unittest.TestCase, name: str) -> None:
        self.close()
        test.addClassCleanup(self.close)
        selected = {name: self.jobs[name], **self._selected()}
        others = [job for suite in self._neighbours if suite is not self for job in suite._selected().values()]
        everything = [*selected.values(), *others]
        # Tests that have run are no longer loaded, and those of other shards never were.
        is_whole_run = not self.settings.shard and (xdist_worker() or self.settings.out not in _under_way)
        if is_whole_run and is_one_skipped_model(everything):
            selected = {test_name: despite_blacklist(job) for test_name, job in selected.items()}
        session = self._enter_session()
        if xdist_worker():
            if not all(job.skip for job in (*selected.values(), *others)):
                session.ledger.environment["xdist_worker"] = xdist_worker()
            selected = {name: selected[name]}  # xdist hands its workers a few tests at a time
        self._started = selected
        self.upcoming = False
        self._expect_neighbours(session)
        jobs = list(selected.values())
        self._warnings += self.unlisted(besides=jobs)
        self._warnings += [f"{job.case.model.name} is {job.run_despite}" for job in jobs if job.run_despite]
        self._progress = ProgressLines(len(jobs), only_work=True)
        say(f"\n{header([job.case for job in jobs], self.settings.out, self.settings.ci)}")
        self._results = session.run(jobs, self._progress.running, self.fail_fast, self.name)

    def _enter_session(self) -> Session:
        if self.settings.out not in _sessions:
            _sessions[self.settings.out] = Session(self.settings)
        if self.settings.out not in _under_way:
            _under_way.add(self.settings.out)
            cases = [job.case for suite in self._neighbours for job in suite._unsharded]
            self._warnings += idle_settings(self.settings, cases)
        session = _sessions[self.settings.out]
        session.settings = self.settings
        session.share(self._unsharded)
        return self._open.enter_context(session)

    def _expect_neighbours(self, session: Session) -> None:
        """The reports must not be green between two suites."""
        for suite in self._neighbours:
            if suite.problem and suite.was_loaded and suite.upcoming:
                session.ledger.expect([(suite.label, "")], suite.label)
            elif suite.upcoming and not xdist_worker():
                session.ledger.expect((job.case.key for job in suite._selected().values()), suite.name)

    @property
    def label(self) -> str:
        return f"the suite {self.name}"

    def refuse(self, reason: str) -> None:
        refuse(self.settings.out, self.label, reason)

    def end_idle_worker(self) -> None:
        """A worker of pytest-xdist that was handed none of the cases has done its part."""
        out = self.settings.out
        if xdist_worker() and out in _sessions and out not in _under_way:
            with contextlib.suppress(UsageError), _sessions[out] as session:
                session.ledger.environment["xdist_worker"] = xdist_worker()
                session.ledger.expect(())
                session.ledger.save()

    def unlisted(self, besides: Sequence[Job] = ()) -> list[str]:
        """A module that cannot be imported has no tests named after its models, so -k may miss what it meant."""
        problems = {job.case.model.problem for job in self.jobs.values()} - {job.case.model.problem for job in besides}
        return [f"some models have no test, since {problem}" for problem in sorted(filter(None, problems))]

    @property
    def checked_nothing(self) -> bool:
        """Whether all the selected cases that share its output folder have ended as skipped."""
        return _sessions[self.settings.out].ledger.report.checked_nothing

    @property
    def is_green(self) -> bool:
        """Whether all the selected cases that share its output folder have run and passed."""
        session = _sessions.get(self.settings.out)
        return session is None or not any(result.failed for result in session.ledger.report.with_missing().results)

    def close(self) -> None:
        self._started = {}
        self._ready = {}
        self._open.close()
        if self.collected is None:  # pytest would capture this, so it gets a section in its own summary
            for line in self.closing_lines():
                say(line)

    def closing_lines(self) -> list[str]:
        """Return what the results since the last call say beyond pass or fail."""
        own_models = {job.case.model.name for job in self.jobs.values() if not job.case.model.in_catalogue}
        conditioned = [
            result.model
            for result in self._unreported
            if result.model in own_models and (result.weights == Weights.CONDITIONED or result.conditioned_copy)
        ]
        lines = pass_summary(self._unreported)
        if conditioned:
            lines.insert(0, printable(f"compared with conditioned weights: {some(dict.fromkeys(conditioned))}"))
        resumed = sum(result.cached for result in self._unreported)
        if resumed:
            lines.append(f"skipped, since they have passed and nothing has changed: {resumed}. IS_CI=1 runs them again")
        lines += [printable(f"warning: {line}") for line in self._warnings]
        self._unreported = []
        self._warnings = []
        return ["", *lines] if lines else []
