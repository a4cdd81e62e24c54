"""Takes fixed costs out of PyTorch's exporters, which are half of a tiny model's conversion. No result changes.

Importing it applies them. The tests do so in their own process and in the fork server that they share.
"""

import functools
import sys

# Each worker that needs one of these would import it again.
import numpy.ma  # noqa: F401
import scipy.optimize
import scipy.special  # noqa: F401
import torch
import torchvision  # noqa: F401
from torch._export import utils

# Each decomposition lists all operators again for every namespace of them. Only an import brings new ones.
_list_operators = utils._materialize_cpp_cia_ops
_list_once = functools.cache(lambda modules: _list_operators())
utils._materialize_cpp_cia_ops = lambda: _list_once(len(sys.modules))

_py_impl = torch._ops.OperatorBase.py_impl


def _register_quickly(operator, key):
    """Each decomposition also registers 6,000 kernels, and most of that time goes into checking the keys."""
    if type(key) is not torch.DispatchKey:
        return _py_impl(operator, key)

    def register(kernel):
        operator.py_kernels[key] = kernel
        operator._dispatch_cache.clear()
        return kernel

    return register


torch._ops.OperatorBase.py_impl = _register_quickly
