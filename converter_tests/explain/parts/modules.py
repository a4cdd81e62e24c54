"""Submodules as models of their own, fed what they receive inside the whole."""

import copy
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from ...core.errors import CaseError
from ...core.recording import (
    ModuleCall,
    Operation,
    StopRecording,
    calling_line,
    record,
    record_modules,
    submodules,
    tensors_of,
)
from ...model.flat import Flat, Tensors, close_objects, open_objects, tensors_in
from ...sources.built import Call
from ..part import CallTree, Part

_CALLS = 8  # of one module: a loop over time steps would otherwise repeat it without end


def _copied(value: Any) -> Any:
    return close_objects(pytree.tree_map_only(torch.Tensor, lambda x: x.detach().clone(), open_objects(value)))


def call_tree(flat: Flat, sample: Tensors) -> CallTree:
    """By calls rather than by attributes, so that lists of layers and unused ones need no thought."""
    children: dict[ModuleCall | None, list[CallTree]] = defaultdict(list)

    def after(call: ModuleCall, output: Any) -> None:
        tree = CallTree(Part(call.name, call.number), tuple(children.pop(call, ())))
        if call.number < _CALLS and not isinstance(call.module, nn.Identity | nn.modules.dropout._DropoutNd):
            children[call.caller].append(tree)

    with record_modules(submodules(flat.model), after=after):
        flat.evaluate(sample)
    return CallTree(Part(), tuple(children[None]))


@dataclass
class Captured:
    call: Call
    caller: str  # the line of the model's code that makes the call
    output: Any = None


def capture(flat: Flat, sample: Tensors, part: Part, after: Sequence[Tensors] = ()) -> Captured:
    """`after` are the calls that a model with state gets first."""
    modules = [(part.module, flat.model.get_submodule(part.module))]
    seen: list[Captured] = []

    def take_arguments(call: ModuleCall) -> None:
        if call.number == part.call:
            seen.append(Captured(_copied((call.args, call.kwargs)), calling_line(Flat.nested)))

    def take_output(call: ModuleCall, output: Any) -> None:
        if call.number == part.call:
            seen[0].output = _copied(output)
            raise StopRecording

    try:
        flat.evaluate(sample, after, lambda: record_modules(modules, take_arguments, take_output))
    except StopRecording:
        return seen[0]
    raise CaseError(f"{part} is not called for every input")


def first_line_of(flat: Flat, sample: Tensors, operators: Collection[str]) -> str:
    """Return the first line that calls one of these operators, named as in ``aten::sort``. It needs no export."""
    libraries = {words[-1]: words[0] for words in (re.split(r"::|\.", operator) for operator in operators)}
    lines: list[str] = []

    def observe(operation: Operation, result: Any) -> None:
        if operation.name in libraries:
            lines.append(calling_line(Flat.nested, libraries[operation.name]))

    flat.evaluate(sample, mode=lambda: record(observe, functions=True))
    return next(filter(None, lines), "")


def cut_out(flat: Flat, samples: list[Tensors], part: Part) -> tuple[Flat, list[Tensors]]:
    """A copy of the submodule, with its inputs for each sample."""
    if not part.module:
        return copy.deepcopy(flat), samples
    calls = [capture(flat, sample, part, samples[:number]).call for number, sample in enumerate(samples)]
    piece = Flat(copy.deepcopy(flat.model.get_submodule(part.module)), calls[0])
    return piece, [piece.flatten(call) for call in calls]


class _Bypass(nn.Module):
    """The whole model, but one call's result comes in as further inputs, and its arguments go out as outputs."""

    def __init__(self, flat: Flat, part: Part, output: Any) -> None:
        super().__init__()
        self.whole = copy.deepcopy(flat)
        self._part = part
        leaves, self._spec = pytree.tree_flatten(output)
        self._leaves = [... if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]

    def forward(self, *tensors: torch.Tensor) -> Tensors:
        count = len(self.whole.input_names)
        supplied = iter(tensors[count:])
        module: Any = self.whole.model.get_submodule(self._part.module)
        real = module.forward
        calls = 0
        received: list[torch.Tensor] = []

        def stand_in(*args: Any, **kwargs: Any) -> Any:
            nonlocal calls
            calls += 1
            if calls - 1 != self._part.call:
                return real(*args, **kwargs)
            received.extend(tensors_in((args, kwargs)))
            return pytree.tree_unflatten([next(supplied) if leaf is ... else leaf for leaf in self._leaves], self._spec)

        module.forward = stand_in
        try:
            outputs = self.whole(*tensors[:count])
        finally:
            del module.forward
        return tuple(output for output in (*outputs, *received) if not any(output is tensor for tensor in tensors))


def leave_out(flat: Flat, samples: list[Tensors], part: Part) -> tuple[Flat, list[Tensors]]:
    outputs = [capture(flat, sample, part, samples[:number]).output for number, sample in enumerate(samples)]
    extended = [(*sample, *tensors_of(output)) for sample, output in zip(samples, outputs, strict=True)]
    return Flat(_Bypass(flat, part, outputs[0]).eval(), (extended[0], {})), extended
