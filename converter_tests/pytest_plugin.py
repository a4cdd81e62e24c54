"""Loaded by pytest in every run, through an entry point, so it imports nothing more until a run has a suite."""

import sys
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

_UNCOLLECTED = pytest.StashKey[list[Path]]()


@pytest.hookimpl(hookwrapper=True)
def pytest_collection_modifyitems(items: list[Any]) -> Generator[None, Any, None]:
    """A suite with a settings error has none of its tests, so nobody can tell whether -k or -m meant them."""
    named = [item for item in items if item.name == "test_settings"]
    errors = [item for item in named if item.name in getattr(getattr(item, "cls", None), "_generated", ())]
    yield
    items += [item for item in errors if item not in items]


def pytest_exception_interact(node: Any, report: Any) -> None:
    if report.when == "collect":
        node.config.stash.setdefault(_UNCOLLECTED, []).append(node.path)


def pytest_collection_finish(session: Any) -> None:
    """From here on the run may be killed in any test, and not only in ours."""
    broken = session.config.stash.get(_UNCOLLECTED, [])
    # A module that fails to import may not even have come to import us.
    names_us = any(path.is_file() and b"converter_tests" in path.read_bytes() for path in broken)
    if (names_us or "converter_tests.suite" in sys.modules) and not session.config.getoption("collectonly"):
        from .suite.guards import PytestGuard, record_failed_import

        PytestGuard.watch(session)
        if broken:
            record_failed_import(f"pytest cannot collect {broken[0].name}")
