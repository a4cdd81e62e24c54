"""Which of a file's operators the option `keep_float` means. Its names are those of PyTorch's modules."""

import contextlib
import functools
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

from ..core.errors import UsageError, some, suggest
from ..core.trace import Operator

OWN = "forward"  # the operators that a module with children computes itself
_OUTPUT = re.compile(r"serving_default_output_(\d+)_output")
_ONCE_A_CALL = re.compile("CONV|FULLY_CONNECTED")


def layers_of(flat: Any, example: Sequence[Any], operators: Sequence[Operator]) -> list[str]:
    """Return each operator's layer. `flat` is the model in our wrapper."""
    known = dict(flat.model.named_modules())
    layers = []
    for name in _full_names(flat, example, operators):
        while name not in known:
            name = name.rpartition(".")[0]
        has_children = next(known[name].children(), None) is not None
        layers.append(name if name and not has_children else f"{name}.{OWN}".lstrip("."))
    return layers


def kept_in_float(names: Sequence[object], layers: Sequence[str]) -> list[bool]:
    """Return for each operator whether one of the names covers its layer. A module covers all that lies in it."""
    covered: set[str] = set()
    for name in map(str, names):
        inside = {layer for layer in layers if layer == name or layer.startswith(f"{name}.")}
        if not inside:
            hint = suggest(name, layers) or f" Its layers are: {some(dict.fromkeys(layers))}."
            raise UsageError(
                f"keep_float names no layer of the file: {name}.{hint} "
                "A normalisation or an activation is often fused into the layer before it"
            )
        covered |= inside
    if names and covered == set(layers):
        raise UsageError("keep_float covers every layer, so nothing is left to quantize")
    return [layer in covered for layer in layers]


class _ModuleCalls:
    """The order in which the model calls its modules."""

    def __init__(self, flat: Any, example: Sequence[torch.Tensor]) -> None:
        self.turns: list[str] = []  # the module that runs, after each call and each return
        self.turns_of: dict[str, list[int]] = defaultdict(list)  # by its full name and by its short one
        self._running: list[str] = []
        self._makers = WeakIdKeyDictionary()
        with contextlib.ExitStack() as hooks, torch.no_grad(), flat.called():
            for name, module in flat.model.named_modules():
                if name and not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_pre_hook(functools.partial(self._enter, name)))
                    hooks.enter_context(module.register_forward_hook(self._leave))
            outputs = flat(*(tensor.clone() for tensor in example))
        self.makers_of_outputs: list[str] = [self._makers.get(output, "") for output in outputs]

    def _enter(self, name: str, *_: object) -> None:
        self._running.append(name)
        self._note_turn()

    def _leave(self, module: object, arguments: object, result: object) -> None:
        name = self._running.pop()
        given = pytree.tree_leaves(arguments)
        for tensor in pytree.tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and not any(tensor is one for one in given):
                self._makers.setdefault(tensor, name)
        self._note_turn()

    def _note_turn(self) -> None:
        if self._running:
            for name in {self._running[-1], ".".join(one.rpartition(".")[2] for one in self._running)}:
                self.turns_of[name].append(len(self.turns))
            self.turns.append(self._running[-1])


def _full_names(flat: Any, example: Sequence[torch.Tensor], operators: Sequence[Operator]) -> list[str]:
    """Return each operator's module. A name that fits several goes to the one whose turn is next.

    litert-torch leaves out each container that is not itself called, so ``boxes.0`` and ``scores.0`` are both ``0``.
    An operator that writes an output has only that output's name.
    """
    calls = _ModuleCalls(flat, example)
    names = []
    now = 0
    used = set()
    for operator in operators:
        turns = calls.turns_of.get(operator.module)
        if turns:
            is_layer = bool(_ONCE_A_CALL.search(operator.op))
            *_, now = min((is_layer and turn in used, turn < now, abs(turn - now), turn) for turn in turns)
            used |= {now} if is_layer else set()
            names.append(calls.turns[now])
        else:
            output = _OUTPUT.fullmatch(operator.module)
            names.append(calls.makers_of_outputs[int(output[1])] if output else operator.module)
    return names
