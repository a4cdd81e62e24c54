"""A digest of a built model. An earlier pass holds only while it stays the same."""

import enum
import hashlib
import itertools
import sys
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from ..core.errors import is_users
from ..core.files import sha256
from ..sources import user_code
from .flat import Flat, Tensors, to_numpy
from .state import is_plain_object

_DEPTH = 8


def weights_of(model: nn.Module) -> Iterator[np.ndarray]:
    return (to_numpy(value) for value in model.state_dict().values() if isinstance(value, torch.Tensor))


def digest_of(arrays: Iterable[np.ndarray], text: str = "") -> str:
    hasher = hashlib.sha256(text.encode())
    for array in arrays:
        hasher.update(f"{array.shape}{array.dtype}".encode())
        hasher.update(array.tobytes())
    return hasher.hexdigest()[:24]


class _Operators(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[object] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves = pytree.tree_leaves((args, kwargs))
        self.calls.append((str(func), [x.stride() if isinstance(x, torch.Tensor) else x for x in leaves]))
        return func(*args, **(kwargs or {}))


def _how_it_computes(model: Flat, sample: Tensors) -> str:
    """Other code can give the same outputs and still convert differently, however it came to be loaded."""
    operators, files, profiler = _Operators(), set(user_code.loaded_files()), sys.getprofile()
    sys.setprofile(lambda frame, event, argument: files.add(frame.f_code.co_filename))
    try:
        model.evaluate(sample, mode=lambda: operators)
    except Exception:
        return uuid.uuid4().hex  # what cannot be watched cannot be shown to be unchanged
    finally:
        sys.setprofile(profiler)
    return repr((operators.calls, sorted(sha256(Path(file)) for file in files if is_users(file))))


def _plain_values(value: Any, seen: set[int], depth: int = 0) -> Iterator[str]:
    """The numbers and text inside a value. They may steer a branch that only an export takes."""
    if value is None or isinstance(value, bool | int | float | str | enum.Enum):
        yield repr(value)
    elif id(value) not in seen and depth < _DEPTH and not isinstance(value, nn.Module | ModuleType):
        seen.add(id(value))
        inside = value if isinstance(value, dict | list | tuple) else vars(value) if is_plain_object(value) else ()
        for item in [*inside, *inside.values()] if isinstance(inside, dict) else inside:
            yield from _plain_values(item, seen, depth + 1)


def _configuration(model: nn.Module) -> list[str]:
    """The modules' attributes, and the globals of the user's code."""
    files, seen = user_code.loaded_files(), set[int]()
    code = [one for one in list(sys.modules.values()) if isinstance(one, ModuleType)]
    owners = [*model.modules(), *(one for one in code if vars(one).get("__file__") in files)]
    named = (item for owner in owners for item in vars(owner).items() if not item[0].startswith("__"))
    return [text for _, value in named for text in _plain_values(value, seen)]


def fingerprint(model: Flat, samples: list[Tensors], expected: list[list[np.ndarray]], more: object) -> str:
    """Of the weights, the inputs, PyTorch's outputs, the operators that it calls, the user's code and its options."""
    inputs = (to_numpy(tensor) for sample in samples for tensor in sample)
    text = f"{more}{_configuration(model)}{_how_it_computes(model, samples[0])}"
    return digest_of(itertools.chain(weights_of(model), inputs, *expected), text)
