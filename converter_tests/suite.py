"""The unittest front end: one real method a case, with the selected cases running in parallel behind them."""

import contextlib
import os
import re
import sys
import unittest
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from .config.blacklist import load_blacklist
from .config.settings import Settings, load_settings
from .core.case import Case, Weights
from .core.errors import UsageError, some
from .core.job import Job
from .core.result import Result, Status
from .reports.messages import failure_text, printable, unchecked_summary
from .reports.progress import Lines, header
from .run.catalogue import Catalogue
from .run.order import shard
from .run.selection import resolve_targets, select
from .run.session import Session
from .targets import DEFAULT

# One session an output folder, so that results.json covers every suite of this process.
_sessions: dict[object, Session] = {}


def test_name(case: Case) -> str:
    source = case.model.source.name if case.model.in_catalogue else "custom"
    typed = case.target.typed.strip()
    target = "simple" if typed.lower() == DEFAULT else typed
    return re.sub(r"\W", "_", f"test_{source}_model_{case.model.short_name}_{target}")


class _Suite:
    """The cases of one class, and the run of those that the test runner has selected."""

    def __init__(self, settings: Settings, jobs: dict[str, Job], unsharded: Sequence[Job] = ()) -> None:
        self.settings, self.jobs, self._unsharded = settings, jobs, unsharded
        # unittest makes one instance for each selected test before it runs any: that is how the selection is known.
        self.loaded: weakref.WeakValueDictionary[str, unittest.TestCase] = weakref.WeakValueDictionary()
        self.collected: list[str] | None = None  # by pytest
        self.fail_fast = False
        self._open = contextlib.ExitStack()
        self._ready: dict[tuple[str, str], Result] = {}
        self._results: Iterator[Result] = iter(())
        self._started: set[str] = set()
        self.finished: list[Result] = []

    def result(self, test: unittest.TestCase, name: str) -> Result:
        job = self.jobs[name]
        key = job.case.key
        try:
            if name not in self._started:
                self._start(test, name)
            else:
                self._progress.mid_line = True
            while key not in self._ready:
                result = next(self._results, None)
                if result is None:
                    raise UsageError("the run was stopped before this test's turn")
                self._ready[result.key] = result
                self.finished.append(result)
                self._progress.finished(result)
        except BaseException:
            self.close()
            raise
        return self._ready[key]

    def _start(self, test: unittest.TestCase, name: str) -> None:
        self.close()
        test.addClassCleanup(self.close)
        names = [name, *(self.loaded if self.collected is None else self.collected)]
        self._started = {one for one in names if one in self.jobs}
        jobs = [self.jobs[one] for one in dict.fromkeys(names) if one in self.jobs]
        session = _sessions.setdefault(self.settings.out, Session(self.settings))
        session.settings = self.settings
        session.share(self._unsharded)
        self._open.enter_context(session)
        self._progress = Lines(len(jobs), sys.stderr, only_work=True)
        print(f"\n{header([job.case for job in jobs], self.settings.out, self.settings.ci)}", file=sys.stderr)
        self._results = session.run(jobs, self._progress.running, in_order=self.fail_fast)

    def close(self) -> None:
        self._started, self._ready = set(), {}
        self._open.close()
        if self.collected is None:  # pytest would capture this, so it gets a section in its own summary
            for line in self.closing_lines():
                print(line, file=sys.stderr)

    def closing_lines(self) -> list[str]:
        """What the results since the last call say beyond pass or fail."""
        results, self.finished = self.finished, []
        conditioned = [
            result.model
            for result in results
            if (result.weights == Weights.CONDITIONED or result.conditioned_copy)
            and not any(
                job.case.model.in_catalogue for job in self.jobs.values() if job.case.model.name == result.model
            )
        ]
        lines = unchecked_summary(results)
        if conditioned:
            lines.insert(0, printable(f"compared with conditioned weights: {some(dict.fromkeys(conditioned))}"))
        return ["", *lines] if lines else []

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for line in self.closing_lines():
            terminalreporter.write_line(line)


def _make_test(suite: _Suite, name: str) -> Callable[[unittest.TestCase], None]:
    def test(self: unittest.TestCase) -> None:
        __tracebackhide__ = True
        try:
            result = suite.result(self, name)
        except UsageError as error:
            raise self.failureException(str(error)) from None
        if result.status is Status.SKIPPED or result.cached:
            self.skipTest("TESTED" if result.cached else result.message)
        if result.failed:
            self.fail(failure_text(result))

    test.__name__ = name
    return test


def _failing(message: str) -> Callable[[unittest.TestCase], None]:
    def test(self: unittest.TestCase) -> None:
        self.fail(message)

    return test


def _words(value: str | Sequence[str]) -> Sequence[str]:
    return [value] if isinstance(value, str) else [str(item) for item in value]


def _plan(cls: type) -> _Suite:
    settings = load_settings()
    if worker := os.environ.get("PYTEST_XDIST_WORKER"):
        settings = replace(settings, out=settings.out / worker)
    if settings.audit_blacklist:
        raise UsageError("the audit has no unittest form; run `converter-tests run --audit-blacklist`")
    models, typed = _words(getattr(cls, "models", settings.models)), _words(getattr(cls, "targets", settings.target))
    if not typed or (not models and hasattr(cls, "models")):
        raise UsageError(f"{cls.__name__} selects nothing: its `models` or `targets` is empty")
    jobs = select(settings, Catalogue(settings.out), models, resolve_targets(typed), load_blacklist(settings.blacklist))
    mine = {job.folder for job in (shard(jobs, *settings.shard) if settings.shard else jobs)}
    named: dict[str, Job] = {}
    for job in jobs:
        other = named.setdefault(test_name(job.case), job)
        if other is not job:
            raise UsageError(
                f"{other.case.model.name} and {job.case.model.name} would both be {test_name(job.case)}: rename one"
            )
    return _Suite(settings, {name: job for name, job in named.items() if job.folder in mine}, jobs)


class TestModelMeta(type):
    """Gives a TestCase class one test for each of its `models` on each of its `targets`.

    Without those attributes the settings decide: by default every torchvision and custom model, on ``tflite``.
    """

    __test__ = False  # to pytest, the name makes this look like a class of tests

    def __init__(cls, name: str, bases: tuple[type, ...], namespace: dict[str, Any]) -> None:
        super().__init__(name, bases, namespace)
        cls.__test__ = namespace.get("__test__", True)
        for inherited in getattr(cls, "_generated", ()):  # a subclass has its own selection
            setattr(cls, inherited, namespace.get(inherited))
        try:
            suite = _plan(cls)
            if clash := suite.jobs.keys() & namespace.keys():
                raise UsageError(f"{name} defines {min(clash)}, which is also the name of a generated test")
            tests = {test: _make_test(suite, test) for test in suite.jobs}
        except UsageError as error:
            suite, tests = _Suite(Settings(), {}), {"test_settings": _failing(str(error))}
            cls._problem = str(error)
        else:
            cls._problem = ""
        tests = tests or {"test_shard": lambda self: self.skipTest("this shard has no cases")}
        if "runTest" not in namespace:  # unittest loads this method when -k leaves the class no other
            tests["runTest"] = _failing(cls._problem or "no test matches -k; `converter-tests list` shows the models")
        for test, function in tests.items():
            setattr(cls, test, function)
        cls._generated, cls._suite = tuple(tests), suite
        if "pytest" in sys.modules:
            cls._selection = _pytest_fixture(suite)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        test = super().__call__(*args, **kwargs)
        suite, name = cls._suite, test._testMethodName
        suite.loaded[name] = test
        plain_run = type(test).run

        def run(result: Any = None) -> Any:
            suite.fail_fast |= bool(getattr(result, "failfast", False))
            if name == "runTest" and name in cls._generated and not cls._problem:
                return _unless_others_run(cls(name), plain_run, result)
            return plain_run(reference(), result)

        reference = weakref.ref(test)  # a strong one would keep a discarded test in `loaded`
        test.run = run
        return test


def _unless_others_run(test: unittest.TestCase, run: Callable[..., Any], result: Any) -> None:
    """unittest would call a run of no tests a success. Whether it is one is only known at its end."""
    stop = result.stopTestRun

    def stop_test_run() -> None:
        if not result.testsRun:
            run(test, result)
        stop()

    result.stopTestRun = stop_test_run


def _pytest_fixture(suite: _Suite) -> Any:
    import pytest

    def selection(self: unittest.TestCase, request: Any) -> None:
        # pytest makes instances of deselected tests too, and xdist hands its workers a few tests at a time.
        items = [] if "PYTEST_XDIST_WORKER" in os.environ else request.session.items
        suite.collected = [item.name for item in items if getattr(item, "cls", None) is type(self)]
        suite.fail_fast = bool(request.config.getoption("maxfail"))
        if not request.config.pluginmanager.is_registered(suite):
            request.config.pluginmanager.register(suite)

    return pytest.fixture(autouse=True)(selection)
