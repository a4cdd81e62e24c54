"""Completes the names of modules that a file gives its operators, from the order in which the model calls them.

litert-torch leaves out each container that is not itself called, so ``boxes.0`` and ``scores.0`` are both ``0``.
It also joins each name to that of its class, and a part of that may stay with it.
An operator that writes an output has only that output's name.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ..core.recording import ModuleCall, record_modules, submodules, tensors_of
from ..core.trace import Operator
from .scopes import attribute_in

_OUTPUT = re.compile(r"serving_default_output_(\d+)_output")
_ONCE_A_CALL = re.compile("CONV|FULLY_CONNECTED")


class _Calls:
    def __init__(self, flat: Any, example: Sequence[torch.Tensor]) -> None:
        self.turns: list[str] = []  # the module that runs, after each call and each return
        self.turns_of: dict[str, list[int]] = defaultdict(list)  # by its full name, and as litert-torch's file has it
        self._running: list[ModuleCall] = []
        self._makers = WeakIdKeyDictionary()
        with record_modules(submodules(flat.model), self._enter, self._leave), torch.no_grad(), flat.called():
            outputs = flat(*(tensor.clone() for tensor in example))
        self.makers_of_outputs: list[str] = [self._makers.get(output, "") for output in outputs]

    def _enter(self, call: ModuleCall) -> None:
        self._running.append(call)
        self._note_turn()

    def _leave(self, call: ModuleCall, result: object) -> None:
        self._running.pop()
        given = set(map(id, tensors_of(call.args)))
        for tensor in tensors_of(result):
            if id(tensor) not in given:
                self._makers.setdefault(tensor, call.name)
        self._note_turn()

    def _note_turn(self) -> None:
        if self._running:
            for name in {self._running[-1].name, ".".join(map(_name_in_file, self._running))}:
                self.turns_of[name].append(len(self.turns))
            self.turns.append(self._running[-1].name)


def _name_in_file(call: ModuleCall) -> str:
    kind = type(call.module)
    return attribute_in(f"{kind.__module__}.{kind.__qualname__}_{call.name.rpartition('.')[2]}")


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
