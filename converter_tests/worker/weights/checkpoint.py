"""Loads users' weights without running any code from the file."""

import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...core.errors import UsageError, describe, some
from ...core.files import refuse_lfs_pointer, shown

_NESTS = ("state_dict", "model_state_dict", "model", "net", "module")
_WRAPPERS = ("module", "_orig_mod")


def load_checkpoint(module: nn.Module, path: Path) -> None:
    wanted = module.state_dict()
    state = _state_dict(_read(path), path)
    # Wrappers can sit at any depth, and a model may itself have a child called `module`.
    by_bare_key = {_bare(key): key for key in wanted}
    state = {key if key in wanted else by_bare_key.get(_bare(key), key): value for key, value in state.items()}
    # safetensors stores tied weights once, and old checkpoints have no batch counters.
    present = {wanted[key].data_ptr() for key in state if isinstance(wanted.get(key), torch.Tensor)}
    missing = [
        key
        for key, value in wanted.items()
        if key not in state
        and not key.endswith("num_batches_tracked")
        and not (isinstance(value, torch.Tensor) and value.data_ptr() in present)
    ]
    problems = {
        "missing keys": missing,
        "unexpected keys": [key for key in state if key not in wanted],
        "wrong shapes": [
            f"{key} {tuple(value.shape)} instead of {tuple(wanted[key].shape)}"
            for key, value in state.items()
            if isinstance(value, torch.Tensor) and key in wanted and value.shape != wanted[key].shape
        ],
    }
    if any(problems.values()):
        listed = "; ".join(f"{kind}: {some(keys, 20)}" for kind, keys in problems.items() if keys)
        raise UsageError(f"{shown(path)} does not fit the model: {listed}")
    module.load_state_dict(state, strict=False)


def _bare(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)


def _read(path: Path) -> Any:
    refuse_lfs_pointer(path)
    with path.open("rb") as file:
        head = file.read(9)
    try:
        if head[8:] == b"{":
            from safetensors.torch import load_file

            return load_file(path)
        with path.open("rb") as file:
            return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        held = re.search(r"GLOBAL (\S+)", str(error))
        raise UsageError(
            f"{shown(path)} {f'holds a pickled {held[1]}' if held else 'is not a plain checkpoint'}, and loading "
            "such a file could run code. Save the weights alone: torch.save(model.state_dict(), FILE)"
        ) from None
    except Exception as error:
        raise UsageError(f"{shown(path)} is not a readable checkpoint; is it truncated? {describe(error)}") from None


def _state_dict(data: Any, path: Path) -> dict[str, Any]:
    for _ in range(4):
        nested = [key for key in _NESTS if isinstance(data, Mapping) and isinstance(data.get(key), Mapping)]
        if nested:
            data = data[nested[0]]
    if not isinstance(data, Mapping) or not any(isinstance(value, torch.Tensor) for value in data.values()):
        found = f"its keys are {some(data)}" if isinstance(data, Mapping) else f"it holds a {type(data).__name__}"
        raise UsageError(f"{shown(path)} has no state dict at its top or under {some(_NESTS)}: {found}")
    return {str(key): value for key, value in data.items()}
