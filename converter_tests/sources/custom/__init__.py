"""Small models for what the zoo never exercises. Each public class in a submodule is a test.

Sizes are odd and unequal, so that swapped axes or sides show.
"""

import importlib
import sys

from ...core.case import ModelRef
from .. import Listing
from ..built import Built
from ..python_code import instantiate, walk


def list_models(location: str) -> Listing:
    return Listing(tuple(walk(sys.modules[__name__])))


def load(model: ModelRef, seed: int, trained: bool) -> Built:
    return Built(instantiate(importlib.import_module(model.location), model, seed))
