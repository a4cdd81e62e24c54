"""Importing it loads PyTorch's samples of operators, which takes seconds. The tests do so in their fork server."""

from converter_tests.sources.ops import calls

calls.names()
