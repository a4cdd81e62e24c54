"""Loaded by pytest in every run, through an entry point, so it imports nothing of this package."""

from collections.abc import Generator
from typing import Any

import pytest


@pytest.hookimpl(hookwrapper=True)
def pytest_collection_modifyitems(items: list[Any]) -> Generator[None, Any, None]:
    """A suite with a settings error has none of its tests, so nobody can tell whether -k or -m meant them."""
    named = [item for item in items if item.name == "test_settings"]
    errors = [item for item in named if item.name in getattr(getattr(item, "cls", None), "_generated", ())]
    yield
    items += [item for item in errors if item not in items]
