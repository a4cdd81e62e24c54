"""The unittest front end: one real method a case, with the selected cases running in parallel behind them."""

import contextlib
import difflib
import os
import re
import sys
import unittest
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from .config.blacklist import load_blacklist
from .config.idle import idle_settings
from .config.options import OPTIONS
from .config.settings import Settings, load_settings
from .core import store
from .core.case import Case, Weights
from .core.errors import UsageError, some
from .core.job import Job
from .core.result import Result, Status
from .reports.messages import failure_text, printable, unchecked_summary
from .reports.progress import Lines, header, say
from .run.catalogue import Catalogue
from .run.order import shard
from .run.selection import resolve_targets, select
from .run.session import Session
from .sources import OPS
from .targets import DEFAULT

# One session an output folder, so that results.json covers every suite of this process.
_sessions: dict[object, Session] = {}
_suites: "weakref.WeakSet[_Suite]" = weakref.WeakSet()


def test_name(case: Case) -> str:
    source = case.model.source.name if case.model.in_catalogue else "custom"
    typed = case.target.typed.strip()
    target = "simple" if typed.lower() == DEFAULT else typed
    kind = "operator" if case.model.source == OPS else f"{source}_model"
    return re.sub(r"\W", "_", f"test_{kind}_{case.model.short_name}_{target}")


def _idle_attributes(cls: type) -> Iterator[str]:
    for name in sorted(OPTIONS.keys() - {"models"}):
        if isinstance(getattr(cls, name, None), str | float | int | list | tuple | os.PathLike):
            yield f"{cls.__name__}.{name} does not apply to the generated tests. Put that setting in setup.cfg"


class _Suite:
    """The cases of one class, and the run of those that the test runner has selected."""

    def __init__(self, cls: type, settings: Settings, jobs: dict[str, Job], unsharded: Sequence[Job] = ()) -> None:
        self.name = f"{cls.__module__}.{cls.__qualname__}"
        self.settings, self.jobs, self._unsharded = settings, jobs, unsharded
        self.upcoming = True  # until it starts, or is known to be marked for skipping
        self.problem = ""  # with its settings, which leaves it no cases
        self.was_loaded = False
        self._warnings = list(_idle_attributes(cls))
        _suites.add(self)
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
        selected = {name: self.jobs[name], **self._selected()}
        self._started, self.upcoming, jobs = set(selected), False, list(selected.values())
        neighbours = [suite for suite in _suites if suite.settings.out == self.settings.out]
        if self.settings.out not in _sessions:
            _sessions[self.settings.out] = Session(self.settings)
            cases = [job.case for suite in neighbours for job in suite._unsharded]
            self._warnings += [*self.settings.warnings, *idle_settings(self.settings, cases)]
        session = _sessions[self.settings.out]
        session.settings = self.settings
        session.share(self._unsharded)
        self._open.enter_context(session)
        for suite in neighbours:  # the reports must not be green between two suites
            if suite.problem and suite.was_loaded and suite.upcoming:
                session.ledger.expect([(f"the suite {suite.name}", "")], suite.name)
            elif suite.upcoming:
                session.ledger.expect((job.case.key for job in suite._selected().values()), suite.name)
        self._warnings += self.unlisted(besides=jobs)
        self._progress = Lines(len(jobs), only_work=True)
        say(f"\n{header([job.case for job in jobs], self.settings.out, self.settings.ci)}")
        self._results = session.run(jobs, self._progress.running, self.fail_fast, self.name)

    def _selected(self) -> dict[str, Job]:
        names = list(self.loaded) if self.collected is None else self.collected
        return {name: self.jobs[name] for name in names if name in self.jobs}

    def unlisted(self, besides: Sequence[Job] = ()) -> list[str]:
        """A module that cannot be imported has no tests named after its models, so -k may miss what it meant."""
        problems = {job.case.model.problem for job in self.jobs.values()} - {job.case.model.problem for job in besides}
        return [f"some models have no test, since {problem}" for problem in sorted(filter(None, problems))]

    @property
    def is_green(self) -> bool:
        """Whether all the selected cases that share its output folder have run and passed."""
        session = _sessions.get(self.settings.out)
        return not (session and any(result.failed for result in session.ledger.report.with_missing().results))

    def close(self) -> None:
        self._started, self._ready = set(), {}
        self._open.close()
        if self.collected is None:  # pytest would capture this, so it gets a section in its own summary
            for line in self.closing_lines():
                say(line)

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
        lines += [printable(f"warning: {line}") for line in self._warnings]
        self._warnings = []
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


def _refuse_typos(cls: type) -> None:
    """A misspelt `models` would select the whole zoo."""
    for name in dir(cls):
        for meant in difflib.get_close_matches(name.lower(), ("models", "targets"), cutoff=0.8):
            value = getattr(cls, name)
            texts = isinstance(value, list | tuple) and all(isinstance(item, str | os.PathLike) for item in value)
            if not hasattr(cls, meant) and (texts or isinstance(value, str)):
                raise UsageError(f"{cls.__name__} has `{name}`, which selects nothing. Did you mean `{meant}`?")


@contextlib.contextmanager
def _while_selecting(settings: Settings) -> Iterator[None]:
    """Listing models takes seconds. A run that is killed meanwhile must not leave the last run's reports."""
    only_collecting = {"--collect-only", "--co"} & set(sys.argv)
    with contextlib.ExitStack() as stack:
        if (settings.out / store.NAME).is_file() and settings.out not in _sessions and not only_collecting:
            with contextlib.suppress(UsageError):  # the first test meets it too, and reports it
                stack.enter_context(Session(settings))
        yield


def _settings() -> Settings:
    settings, worker = load_settings(), os.environ.get("PYTEST_XDIST_WORKER")
    return replace(settings, out=settings.out / worker) if worker else settings


def _plan(cls: type, settings: Settings) -> _Suite:
    _refuse_typos(cls)
    if settings.audit_blacklist:
        raise UsageError("the audit has no unittest form; run `converter-tests run --audit-blacklist`")
    models, typed = _words(getattr(cls, "models", settings.models)), _words(getattr(cls, "targets", settings.target))
    if not typed or (not models and hasattr(cls, "models")):
        raise UsageError(f"{cls.__name__} selects nothing: its `models` or `targets` is empty")
    with _while_selecting(settings):
        jobs = select(settings, Catalogue(settings), models, resolve_targets(typed), load_blacklist(settings.blacklist))
    mine = {job.folder for job in (shard(jobs, *settings.shard) if settings.shard else jobs)}
    named: dict[str, Job] = {}
    for job in jobs:
        other = named.setdefault(test_name(job.case), job)
        if other is not job:
            raise UsageError(
                f"{other.case.model.name} and {job.case.model.name} would both be {test_name(job.case)}: rename one"
            )
    return _Suite(cls, settings, {name: job for name, job in named.items() if job.folder in mine}, jobs)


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
        settings = Settings()
        try:
            suite = _plan(cls, settings := _settings())
            if clash := suite.jobs.keys() & namespace.keys():
                raise UsageError(f"{name} defines {min(clash)}, which is also the name of a generated test")
            tests = {test: _make_test(suite, test) for test in suite.jobs}
        except UsageError as error:
            suite, tests = _Suite(cls, settings, {}), {"test_settings": _failing(str(error))}
            suite.problem = str(error)
        tests = tests or {"test_shard": lambda self: self.skipTest("this shard has no cases")}
        if "runTest" not in namespace:  # unittest loads this method when -k leaves the class no other
            nothing = "\n".join(["no test matches -k; `converter-tests list` shows the models", *suite.unlisted()])
            tests["runTest"] = _failing(suite.problem or nothing)
        for test, function in tests.items():
            setattr(cls, test, function)
        cls._generated, cls._suite = tuple(tests), suite
        if "pytest" in sys.modules:
            cls._selection = _pytest_fixture(suite)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        test = super().__call__(*args, **kwargs)
        suite, name = cls._suite, test._testMethodName
        suite.loaded[name], suite.was_loaded = test, True
        suite.upcoming &= not getattr(cls, "__unittest_skip__", False)
        plain_run = type(test).run

        def run(result: Any = None) -> Any:
            suite.fail_fast |= bool(getattr(result, "failfast", False))
            if name == "runTest" and name in cls._generated and not suite.problem:
                return _unless_others_run(cls(name), plain_run, result)
            result = plain_run(reference(), result)
            # After Ctrl-C under -c, unittest would call the tests that it came to a success.
            if getattr(result, "shouldStop", False) and result.wasSuccessful() and not suite.is_green:
                stopped = _failing("the run was stopped before all selected cases had passed")
                type("Run", (unittest.TestCase,), {"test_stopped": stopped})("test_stopped").run(result)
            return result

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
        for one in _suites:
            if one.collected is None:
                own = [item for item in items if getattr(getattr(item, "cls", None), "_suite", None) is one]
                one.collected = [item.name for item in own]
                one.upcoming &= not any(mark.name in ("skip", "skipif") for i in own for mark in i.iter_markers())
        suite.fail_fast = bool(request.config.getoption("maxfail"))
        if not request.config.pluginmanager.is_registered(suite):
            request.config.pluginmanager.register(suite)

    return pytest.fixture(autouse=True)(selection)
