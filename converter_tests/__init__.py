"""Checks that a converted model computes what its PyTorch model computes.

The names in ``__all__`` are the public API. Every submodule is internal.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import unittest

    from .api import assert_converts, check, convert, verify
    from .core.result import Culprit, OutputResult, Result, Stage, Status
    from .suite import TestModelMeta
    from .targets.converters.user import Target
    from .test_models import TestModel

__all__ = [
    "Culprit",
    "OutputResult",
    "Result",
    "Stage",
    "Status",
    "Target",
    "TestModel",
    "TestModelMeta",
    "assert_converts",
    "check",
    "convert",
    "verify",
]

# Loaded on first use, so that `--help` does not pay for listing the zoo.
_HOMES = {
    "Target": "targets.converters.user",
    "TestModel": "test_models",
    "TestModelMeta": "suite",
    "assert_converts": "api",
    "check": "api",
    "convert": "api",
    "verify": "api",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES.get(name, 'core.result')}", __name__), name)


def load_tests(loader: unittest.TestLoader, tests: unittest.TestSuite, pattern: str | None) -> unittest.TestSuite:
    """The hook through which ``python -m unittest converter_tests`` finds the generated tests."""
    from .test_models import TestModel

    return loader.loadTestsFromTestCase(TestModel)
