"""Takes fixed costs out of PyTorch's exporters, which are half of a tiny model's conversion. No result changes.

Importing it applies them. The tests do so in their own process and in the fork server that they share.
"""

import abc
import collections.abc
import functools
import sys

import torch
import torchvision  # noqa: F401 (each worker that needs it would import it again)
from torch._export import utils
from torch.onnx._internal.exporter._registration import ONNXRegistry

# Each decomposition lists all operators again for every namespace of them. Only an import brings new ones.
_list_operators = utils._materialize_cpp_cia_ops
_list_once = functools.cache(lambda modules: _list_operators())
utils._materialize_cpp_cia_ops = lambda: _list_once(len(sys.modules))


class _Callable(abc.ABC):  # noqa: B024
    """Each decomposition also evaluates the annotation `Callable[...]` thousands of times."""

    def __class_getitem__(cls, arguments):
        return cls


_Callable.register(collections.abc.Callable)
torch._ops.Callable = _Callable

# Each ONNX export parses the source of all its translations again. No test adds one of its own to the registry.
ONNXRegistry.from_torchlib = staticmethod(functools.cache(ONNXRegistry.from_torchlib))
