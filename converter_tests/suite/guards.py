"""Keeps unittest and pytest from ending green, or leaving green reports, when the selected cases have not passed."""

import contextlib
import sys
import traceback
import unittest
import weakref
from typing import Any

from ..core.errors import UsageError, describe
from .running import SUITES, Suite, has_session, refuse, usual_folder


def guard_class(cls: Any) -> None:
    if "pytest" in sys.modules:
        import pytest

        def selection(self: unittest.TestCase, request: Any) -> None:
            PytestGuard.watch(request.session)  # our plugin has done so already, unless plugins are switched off

        cls._selection = pytest.fixture(autouse=True)(selection)


def guard_test(test: Any) -> Any:
    """unittest makes one instance for each selected test before it runs any: that is how the selection is known."""
    suite = test._suite
    suite.loaded[test._testMethodName] = test
    suite.was_loaded = True
    suite.upcoming &= not getattr(test, "__unittest_skip__", False)
    if _unittest_program():  # an editor loads tests only to list them
        suite.announce()
    test.run = GuardedRun(test)
    return test


def record_failed_import(reason: str) -> None:
    """Nothing tells which suites a module would have had."""
    with contextlib.suppress(UsageError):
        refuse(usual_folder(), "the tests that could not be loaded", reason)


def _unittest_program() -> Any:
    """Return the call of ``unittest.main`` or ``python -m unittest`` that is under way, if there is one."""
    methods = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name == "__init__")
    owners = (frame.f_locals.get("self") for frame in methods)
    return next((owner for owner in owners if isinstance(owner, unittest.TestProgram)), None)


class GuardedRun:
    """Takes the place of a test's `run` method."""

    def __init__(self, test: unittest.TestCase) -> None:
        self._test = weakref.ref(test)  # a strong reference would keep a discarded test among those that are loaded

    def __call__(self, result: Any = None) -> Any:
        test: Any = self._test()
        suite: Suite = test._suite
        suite.fail_fast |= bool(getattr(result, "failfast", False))
        if test._testMethodName == "runTest" and "runTest" in test._generated and not suite.problem:
            return self._run_unless_others_do(test, result)
        result = type(test).run(test, result)
        # After Ctrl-C under -c, unittest would call the tests that it came to a success.
        if getattr(result, "shouldStop", False) and result.wasSuccessful() and not suite.is_green:
            unittest.FunctionTestCase(_stopped).run(result)
        return result

    @staticmethod
    def _run_unless_others_do(test: unittest.TestCase, result: Any) -> None:
        """unittest would call a run of no tests a success. Whether it is one is only known at its end."""
        stop = result.stopTestRun

        def stop_test_run() -> None:
            if not result.testsRun:
                type(test).run(test, result)
            stop()

        result.stopTestRun = stop_test_run


def _stopped() -> None:
    raise AssertionError("the run was stopped before all selected cases had passed")


class UnittestGuard:
    """Sees the start of a run, or the error that keeps it from starting. unittest has no hooks for either."""

    def __init__(self) -> None:
        self._has_started = False

    def install(self) -> None:
        start_test_run = unittest.TestResult.startTestRun
        excepthook = sys.excepthook

        def starting(result: unittest.TestResult) -> None:
            self._run_starts()
            start_test_run(result)

        def dying(kind: type[BaseException], error: BaseException, frames: Any) -> None:
            excepthook(kind, error, frames)
            self._program_dies(error)

        unittest.TestResult.startTestRun = starting  # type: ignore[method-assign, assignment]
        sys.excepthook = dying

    def _run_starts(self) -> None:
        self._has_started = True
        for suite in SUITES:
            suite.announce()
        program = _unittest_program()
        if program and program.testLoader.errors:
            record_failed_import(program.testLoader.errors[0].partition("\n")[0])

    def _program_dies(self, error: BaseException) -> None:
        is_interactive = hasattr(sys, "ps1")
        if not (self._has_started or is_interactive or any(has_session(suite.settings.out) for suite in SUITES)):
            record_failed_import(describe(error))


class PytestGuard:
    """A plugin that tells the suites what pytest has selected, since it makes instances of the other tests too."""

    NAME = "converter-tests-guard"

    def __init__(self, suites: list[Suite]) -> None:
        self._suites = suites

    @classmethod
    def watch(cls, session: Any) -> None:
        if session.config.pluginmanager.has_plugin(cls.NAME):
            return
        suites = list(SUITES)
        session.config.pluginmanager.register(cls(suites), cls.NAME)
        for suite in suites:
            own = [item for item in session.items if getattr(getattr(item, "cls", None), "_suite", None) is suite]
            suite.collected = [item.name for item in own]
            suite.upcoming &= bool(own) and not any(_skips(mark) for item in own for mark in item.iter_markers())
            suite.fail_fast = bool(session.config.getoption("maxfail"))
            suite.announce()

    def pytest_sessionfinish(self, session: Any) -> None:
        if not (session.testsfailed or session.shouldstop or session.exitstatus):
            for suite in self._suites:
                suite.end_idle_worker()

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for line in (line for suite in self._suites for line in suite.closing_lines()):
            terminalreporter.write_line(line)


def _skips(mark: Any) -> bool:
    return mark.name == "skip" or (mark.name == "skipif" and any(mark.args or [mark.kwargs.get("condition", True)]))


UnittestGuard().install()
