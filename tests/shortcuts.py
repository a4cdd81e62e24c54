"""Takes two fixed costs out of torch.export, which are a third of a tiny model's conversion. No result changes.

Importing it applies them. The tests do so in their own process and in the fork server that they share.
"""

import functools
import sys
import typing

import torch
from torch._export import utils

# Each decomposition lists all operators again for every namespace of them. Only an import brings new ones.
_list_operators = utils._materialize_cpp_cia_ops
_list_once = functools.cache(lambda modules: _list_operators())
utils._materialize_cpp_cia_ops = lambda: _list_once(len(sys.modules))

# It also evaluates one annotation thousands of times, which typing's own Callable remembers.
torch._ops.Callable = typing.Callable
