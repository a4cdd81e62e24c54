"""A digest of a built model. An earlier pass holds only while it stays the same."""

import hashlib
import itertools
import sys
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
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


def fingerprint(model: Flat, samples: list[Tensors], expected: list[list[np.ndarray]], more: object) -> str:
    """Of the weights, the inputs, PyTorch's outputs, the operators that it calls and the user's code."""
    inputs = (to_numpy(tensor) for sample in samples for tensor in sample)
    text = f"{more}{_how_it_computes(model, samples[0])}"
    return digest_of(itertools.chain(weights_of(model), inputs, *expected), text)
