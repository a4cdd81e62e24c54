"""Completes the names of modules that a file gives its operators, from the order in which the model calls them.

litert-torch leaves out each container that is not itself called, so ``boxes.0`` and ``scores.0`` are both ``0``.
An operator that writes an output has only that output's name.
"""

import contextlib
import functools
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

from ..core.trace import Operator

_OUTPUT = re.compile(r"serving_default_output_(\d+)_output")
_ONCE_A_CALL = re.compile("CONV|FULLY_CONNECTED")


class _Calls:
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


def full_names(flat: Any, example: Sequence[torch.Tensor], operators: Sequence[Operator]) -> list[str]:
    """Return each operator's module. A name that fits several goes to the one whose turn is next."""
    calls = _Calls(flat, example)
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
