"""A user's own post-processing, which `--decode` applies to PyTorch's outputs and to the file's alike."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..core.errors import UsageError, describe, suggest
from ..core.files import shown
from ..sources import user_code
from .flat import named_leaves, to_numpy


class Decoder:
    def __init__(self, file: Path, name: str) -> None:
        self._words = f"--decode {shown(file)}:{name}"
        try:
            module = user_code.import_file(file)
        except Exception as error:
            raise UsageError(f"{self._words}: the file cannot be imported: {describe(error)}") from error
        function = getattr(module, name, None)
        if not callable(function):
            raise UsageError(f"{self._words}: the file has no such function.{suggest(name, vars(module))}")
        self._function: Callable[..., Any] = function
        self.names: tuple[str, ...] = ()  # of what it returns, once it has been called

    @torch.no_grad()
    def __call__(self, outputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        try:
            result = self._function(*(torch.from_numpy(np.array(output)) for output in outputs))
        except Exception as error:
            raise UsageError(f"{self._words} raises, given each output as a tensor: {describe(error)}") from error
        leaves = [(name, leaf) for name, leaf in named_leaves(result) if isinstance(leaf, torch.Tensor | np.ndarray)]
        names = tuple(f"output_{name}" if name[:1].isdigit() else name or "output" for name, _ in leaves)
        if not names or names != (self.names or names):
            raise UsageError(f"{self._words} must return the same number of tensors for each input, and at least one")
        self.names = names
        return [to_numpy(leaf) if isinstance(leaf, torch.Tensor) else leaf for _, leaf in leaves]
