"""The zoo suite. The file's name lets ``pytest --pyargs converter_tests`` find it."""

import unittest

from .suite import TestModelMeta


class TestModel(unittest.TestCase, metaclass=TestModelMeta):
    """One test for each torchvision and custom model, unless the ``models`` setting names others."""
