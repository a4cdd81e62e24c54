"""Gives a test class its methods, and keeps the test runners from calling a run that checked nothing a success."""

import sys
import unittest
import weakref
from collections.abc import Callable
from typing import Any

from ..core.errors import UsageError
from ..core.result import Status
from ..core.store import ALL_SKIPPED
from ..reports.messages import failure_text
from .planning import plan
from .running import SUITES, Suite

Test = Callable[[unittest.TestCase], None]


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
        suite = plan(cls)
        tests = _tests_of(suite)
        if "runTest" not in namespace:  # unittest loads this method when -k leaves the class no other
            nothing = "\n".join(["no test matches -k; `converter-tests list` shows the models", *suite.unlisted()])
            tests["runTest"] = _refusing(suite, suite.problem or nothing)
        for test, function in tests.items():
            setattr(cls, test, function)
        cls._generated = tuple(tests)
        cls._suite = suite
        if "pytest" in sys.modules:
            cls._selection = _pytest_fixture(suite)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        test = super().__call__(*args, **kwargs)
        suite = cls._suite
        name = test._testMethodName
        suite.loaded[name] = test
        suite.was_loaded = True
        suite.upcoming &= not getattr(cls, "__unittest_skip__", False)
        plain_run = type(test).run
        reference = weakref.ref(test)  # a strong one would keep a discarded test in `loaded`

        def run(result: Any = None) -> Any:
            suite.fail_fast |= bool(getattr(result, "failfast", False))
            if name == "runTest" and name in cls._generated and not suite.problem:
                return _unless_others_run(cls(name), plain_run, result)
            result = plain_run(reference(), result)
            # After Ctrl-C under -c, unittest would call the tests that it came to a success.
            if getattr(result, "shouldStop", False) and result.wasSuccessful() and not suite.is_green:
                stopped = _refusing(suite, "the run was stopped before all selected cases had passed")
                type("Run", (unittest.TestCase,), {"test_stopped": stopped})("test_stopped").run(result)
            return result

        test.run = run
        return test


def _tests_of(suite: Suite) -> dict[str, Test]:
    if suite.problem:
        return {"test_settings": _refusing(suite, suite.problem)}
    if not suite.jobs:
        return {"test_shard": lambda self: self.skipTest("this shard has no cases")}
    return {name: _case_test(suite, name) for name in suite.jobs}


def _case_test(suite: Suite, name: str) -> Test:
    def test(self: unittest.TestCase) -> None:
        __tracebackhide__ = True
        try:
            result = suite.result(self, name)
        except UsageError as error:
            raise self.failureException(str(error)) from None
        if result.status is Status.SKIPPED and suite.checked_nothing:
            self.fail(f"{ALL_SKIPPED}\n{failure_text(result)}")
        if result.status is Status.SKIPPED or result.cached:
            self.skipTest("TESTED" if result.cached else result.message)
        if result.failed:
            self.fail(failure_text(result))

    test.__name__ = name
    return test


def _refusing(suite: Suite, message: str) -> Test:
    def test(self: unittest.TestCase) -> None:
        suite.refuse(message)
        self.fail(message)

    return test


def _unless_others_run(test: unittest.TestCase, run: Callable[..., Any], result: Any) -> None:
    """unittest would call a run of no tests a success. Whether it is one is only known at its end."""
    stop = result.stopTestRun

    def stop_test_run() -> None:
        if not result.testsRun:
            run(test, result)
        stop()

    result.stopTestRun = stop_test_run


def _pytest_fixture(suite: Suite) -> Any:
    """Return a fixture that tells the suites what pytest has selected. It makes instances of the other tests too."""
    import pytest

    def selection(self: unittest.TestCase, request: Any) -> None:
        for one in SUITES:
            if one.collected is None:
                items = request.session.items
                own = [item for item in items if getattr(getattr(item, "cls", None), "_suite", None) is one]
                marks = {mark.name for item in own for mark in item.iter_markers()}
                one.collected = [item.name for item in own]
                one.upcoming &= marks.isdisjoint(("skip", "skipif"))
        suite.fail_fast = bool(request.config.getoption("maxfail"))
        if not request.config.pluginmanager.is_registered(suite):
            request.config.pluginmanager.register(suite)

    return pytest.fixture(autouse=True)(selection)
