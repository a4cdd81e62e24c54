"""A digest of a built model. An earlier pass holds only while it stays the same."""

import enum
import hashlib
import itertools
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from .flat import to_numpy
from .state import is_plain_object
from .subject import Subject

_DEPTH = 8


def weights_of(model: nn.Module) -> Iterator[np.ndarray]:
    return (to_numpy(value) for value in model.state_dict().values() if isinstance(value, torch.Tensor))


def digest_of(arrays: Iterable[np.ndarray], text: str = "") -> str:
    hasher = hashlib.sha256(text.encode())
    for array in arrays:
        hasher.update(f"{array.shape}{array.dtype}".encode())
        hasher.update(array.tobytes())
    return hasher.hexdigest()[:24]


def _plain_values(value: Any, seen: set[int], depth: int = 0) -> Iterator[str]:
    """Yield the numbers and the text inside a value."""
    if value is None or isinstance(value, bool | int | float | str | enum.Enum):
        yield repr(value)
        return
    if id(value) in seen or depth >= _DEPTH or isinstance(value, nn.Module | ModuleType):
        return
    seen.add(id(value))
    if not isinstance(value, dict | list | tuple):
        value = vars(value) if is_plain_object(value) else ()
    for item in [*value, *value.values()] if isinstance(value, dict) else value:
        yield from _plain_values(item, seen, depth + 1)


def _configuration(model: nn.Module) -> list[str]:
    """Return the modules' attributes. A downloaded configuration may steer a branch that only an export takes."""
    seen: set[int] = set()
    return [text for module in model.modules() for text in _plain_values(vars(module), seen)]


def fingerprint(subject: Subject) -> str:
    """Return a digest of the weights, the configuration, the rule, the inputs and PyTorch's outputs."""
    model = subject.model.get()
    # The files of the other inputs are among the stamps that the parent compares.
    calls = [*(sample.inputs for sample in subject.samples), *(one.load() for one in subject.calibration[:1])]
    inputs = (to_numpy(tensor) for call in calls for tensor in call)
    outputs = (array for sample in subject.samples for array in sample.expected)
    labels = [task.labels.digest for task in subject.evaluation.tasks if task.labels] if subject.evaluation else []
    text = f"{subject.rule}{subject.weights.replaced}{labels}{_configuration(model)}"
    return digest_of(itertools.chain(weights_of(model), inputs, outputs), text)
