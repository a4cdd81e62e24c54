"""The unittest front end. `TestModelMeta` gives a test class one method for each of its cases.

`planning` names the cases, `running` runs the selected ones in parallel, and `guards` keeps a runner from ending green
when they did not run.
"""

import unittest
from collections.abc import Callable
from typing import Any

from ..core.errors import UsageError
from ..core.result import Status
from ..core.store import ALL_SKIPPED
from ..reports.messages import failure_text
from . import guards
from .planning import plan
from .running import Suite

Test = Callable[[unittest.TestCase], None]


class TestModelMeta(type):
    """Gives a TestCase class one test for each of its `models` on each of its `targets`.

    Without those attributes the settings decide: by default every torchvision and custom model, on ``tflite``.
    """

    __test__ = False  # to pytest, the name makes this look like a class of tests

    def __init__(cls, name: str, bases: tuple[type, ...], namespace: dict[str, Any]) -> None:
        super().__init__(name, bases, namespace)
        cls.__test__ = namespace.get("__test__", True)  # its classes would otherwise inherit that
        for inherited in getattr(cls, "_generated", ()):  # a subclass has its own selection, so these become None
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
        guards.guard_class(cls)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return guards.guard_test(super().__call__(*args, **kwargs))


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
        if result.status is Status.SKIPPED or result.cached:  # TESTED: it passed in an earlier run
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
