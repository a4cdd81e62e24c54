"""Reads a checkpoint without running any code from it, finds the sets of weights that fit a model, and loads one."""

import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..core.errors import UsageError, describe, some
from ..core.files import refuse_lfs_pointer, shown
from ..core.finding import Finding, FindingKind, Severity

_USUAL = ("state_dict", "model_state_dict", "model", "net", "module")  # in the order of preference
_WRAPPERS = ("module", "_orig_mod")
_DEPTH = 4  # of dicts in dicts
_SAVE_WEIGHTS = "Save the weights alone: torch.save(model.state_dict(), FILE)"


def _choice_words(subject: str, file: str, unfit: dict[str, str], others: list[str], unused: list[str]) -> str:
    words = f"the weights are `{subject}` of {file}"
    for name, problems in unfit.items():
        words += f", since `{name}` does not fit the model ({problems})"
    if others:
        words += f"; it also has {some(f'`{name}`' for name in others)}, which --checkpoint-key chooses"
    if unused:
        words += f"; not used: {some(unused, 4)}"
    return words


CHECKPOINT_CHOICE = FindingKind("checkpoint-choice", Severity.NOTE, _choice_words)


@dataclass(frozen=True, eq=False)
class _WeightSet:
    """The tensors of one dict in the file, or those of them whose keys share a prefix."""

    nest: tuple[str, ...]  # the keys that lead to the dict
    prefix: str
    state: dict[str, Any]  # by the model's own keys, where they have one
    beside: tuple[str, ...] = ()  # the dict's keys outside the prefix

    @property
    def name(self) -> str:
        return ".".join([*self.nest, *filter(None, [self.prefix])]) or "top"

    @property
    def rank(self) -> tuple[object, ...]:
        """The usual places come first, and the model's own weights before their moving average."""
        places = [_USUAL.index(key) if key in _USUAL else len(_USUAL) for key in (*self.nest, *self.prefix.split("."))]
        return "ema" in self.name.lower(), bool(self.prefix), places


def load_checkpoint(module: nn.Module, path: Path, key: str = "") -> list[Finding]:
    """`key` chooses among several sets of weights. Return a finding on the choice, if there was one to make."""
    wanted = module.state_dict()
    sets = _weight_sets(path, wanted)
    problems = {weights: _problems(weights.state, wanted) for weights in sets}
    shared = {weights: len(weights.state.keys() & wanted) for weights in sets}
    fitting = [weights for weights in sets if not problems[weights]]
    named = [weights for weights in sets if weights.name == key]
    named = named or [weights for weights in sets if f".{key}." in f".{weights.name}."]
    if key and not named:
        names = some(weights.name for weights in fitting or sets)
        raise UsageError(f"{shown(path)} has no weights under {key!r}; --checkpoint-key can be: {names}")
    # Of sets that do not fit, the nearest one makes the most useful message.
    used = max(named or sets, key=lambda weights: shared[weights] if problems[weights] else len(wanted) + 1)
    if problems[used]:
        raise UsageError(f"{shown(path)} does not fit the model: {problems[used]}")
    module.load_state_dict(used.state, strict=False)

    others = [weights for weights in fitting if weights is not used]
    preferred = [] if key else sets[: sets.index(used)]
    unfit = [weights for weights in preferred if problems[weights] and 2 * shared[weights] > len(wanted)]
    if not (others or unfit or used.prefix or set(used.nest) - set(_USUAL)):
        return []
    prefixes = tuple(f"{weights.prefix}." for weights in others)
    finding = CHECKPOINT_CHOICE(
        used.name,
        file=shown(path),
        unfit={weights.name: problems[weights] for weights in unfit[:1]},
        others=[weights.name for weights in others],
        unused=[name for name in used.beside if not name.startswith(prefixes)],
    )
    return [finding]


def _weight_sets(path: Path, wanted: Mapping[str, Any]) -> list[_WeightSet]:
    """Return all that a checkpoint holds, in the order of preference. It raises if there is none."""
    data, passed_over = _read_checkpoint(path)
    sets = [weights for nest, state in _dicts(data) for weights in _sets(nest, state, wanted)]
    if not sets and passed_over:
        raise UsageError(
            f"{shown(path)} holds no state dict, but a pickled {some(passed_over, 3)}, and loading that could run "
            f"code. {_SAVE_WEIGHTS}"
        )
    if not sets:
        held = f"its keys are {some(data)}" if isinstance(data, dict) else f"it holds a {type(data).__name__}"
        raise UsageError(f"{shown(path)} has no state dict: {held}")
    return sorted(sets, key=lambda weights: weights.rank)


def _dicts(data: Any, nest: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], dict[str, Any]]]:
    """Those that hold tensors."""
    if not isinstance(data, dict) or len(nest) > _DEPTH:
        return
    items = {str(key): value for key, value in dict.items(data)}  # a passed-over object may have its own `items`
    if any(isinstance(value, torch.Tensor) for value in items.values()):
        yield nest, items
    for key, value in items.items():
        yield from _dicts(value, (*nest, key))


def _sets(nest: tuple[str, ...], state: dict[str, Any], wanted: Mapping[str, Any]) -> Iterator[_WeightSet]:
    """The whole dict, and its part under each prefix that stands before one of the model's keys."""
    by_bare_key = {_bare(key): key for key in wanted}

    def renamed(tensors: Mapping[str, Any]) -> dict[str, Any]:
        return {key if key in wanted else by_bare_key.get(_bare(key), key): value for key, value in tensors.items()}

    whole = renamed(state)
    prefixes = dict[str, None]()
    for parts in (key.split(".") for key in whole if key not in wanted):
        cuts = [cut for cut in range(1, len(parts)) if _bare(".".join(parts[cut:])) in by_bare_key]
        cuts = [cut for cut in cuts if parts[cut] not in _WRAPPERS]
        if cuts:
            prefixes[".".join(parts[: cuts[0]])] = None
    for prefix in prefixes:
        inside = {key[len(prefix) + 1 :]: value for key, value in state.items() if key.startswith(f"{prefix}.")}
        beside = tuple(key for key in state if not key.startswith(f"{prefix}."))
        if not _problems(renamed(inside), wanted):  # it is a set of its own, and no stray part of the whole
            whole = {key: value for key, value in whole.items() if key in wanted or key in beside}
        yield _WeightSet(nest, prefix, renamed(inside), beside)
    if whole:
        yield _WeightSet(nest, "", whole)


def _bare(key: str) -> str:
    """Wrappers can sit at any depth, and a model may itself have a child called `module`."""
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)


def _problems(state: Mapping[str, Any], wanted: Mapping[str, Any]) -> str:
    sized = {key: x for key, x in wanted.items() if isinstance(x, torch.Tensor) and not nn.parameter.is_lazy(x)}
    # safetensors stores tied weights once, and old checkpoints have no batch counters.
    present = {sized[key].data_ptr() for key in state if key in sized}
    missing = [
        key
        for key in wanted
        if key not in state
        and not key.endswith("num_batches_tracked")
        and not (key in sized and sized[key].data_ptr() in present)
    ]
    problems = {
        "missing keys": missing,
        "unexpected keys": [key for key in state if key not in wanted],
        "wrong shapes": [
            f"{key} {tuple(value.shape)} instead of {tuple(sized[key].shape)}"
            for key, value in state.items()
            if isinstance(value, torch.Tensor) and key in sized and value.shape != sized[key].shape
        ],
        "no tensors": [key for key, value in state.items() if key in sized and not isinstance(value, torch.Tensor)],
    }
    return "; ".join(f"{kind}: {some(keys, 20)}" for kind, keys in problems.items() if keys)


class _AnyObject:
    """Stands in for a class or a function that the file names. torch's safe reader fills nothing but plain dicts."""

    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()


class _Deque:
    """The same for a deque, which is filled as a list is."""

    def __new__(cls, *arguments: object) -> Any:
        return []


class _NumpyObject:
    """The same for numpy's arrays and types, whose state is a tuple."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def _stand_in(name: str) -> type:
    return _NumpyObject if name.startswith("numpy.") else _Deque if name == "collections.deque" else _AnyObject


def _read_checkpoint(path: Path) -> tuple[Any, list[str]]:
    """Its content, and the names of the classes and functions that were passed over and never imported."""
    refuse_lfs_pointer(path)
    with path.open("rb") as file:
        head = file.read(9)
    try:
        if head[8:] == b"{":
            from safetensors.torch import load_file

            return load_file(path), []
        names = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path)) if zipfile.is_zipfile(path) else []
        stand_ins: list[Any] = [(_stand_in(name), name) for name in names]
        with path.open("rb") as file, torch.serialization.safe_globals(stand_ins):
            return torch.load(file, map_location="cpu", weights_only=True), names
    except pickle.UnpicklingError as error:
        held = re.search(r"GLOBAL (\S+)", str(error))
        raise UsageError(
            f"{shown(path)} {f'holds a pickled {held[1]}' if held else 'is not a plain checkpoint'}, and loading "
            f"such a file could run code. {_SAVE_WEIGHTS}"
        ) from None
    except Exception as error:
        if "torchscript" in str(error).lower():
            raise UsageError(f"{shown(path)} is a TorchScript program; give it as MODEL, not as a checkpoint") from None
        raise UsageError(f"{shown(path)} is not a readable checkpoint; is it truncated? {describe(error)}") from None
