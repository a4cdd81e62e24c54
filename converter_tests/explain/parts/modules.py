"""Submodules as models of their own, fed what they receive inside the whole."""

import contextlib
import copy
import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from ...core.errors import CaseError
from ...model import objects
from ...model.flat import Flat, Tensors, tensors_in
from ...model.source_lines import calling_line
from ...sources.built import Call
from ..part import CallTree, Part

_CALLS = 8  # of one module: a loop over time steps would otherwise repeat it without end


def _copied(value: Any) -> Any:
    return objects.closed(pytree.tree_map_only(torch.Tensor, lambda x: x.detach().clone(), objects.opened(value)))


def call_tree(flat: Flat, sample: Tensors) -> CallTree:
    """By calls rather than by attributes, so that lists of layers and unused ones need no thought."""
    counts: Counter[str] = Counter()
    stack: list[tuple[Part, list[CallTree]]] = [(Part(), [])]

    def enter(name: str, *_: object) -> None:
        stack.append((Part(name, counts[name]), []))
        counts[name] += 1

    def leave(module: nn.Module, *_: object) -> None:
        part, children = stack.pop()
        if part.call < _CALLS and not isinstance(module, nn.Identity | nn.modules.dropout._DropoutNd):
            stack[-1][1].append(CallTree(part, tuple(children)))

    hooks = []
    for name, module in flat.model.named_modules():
        if name and not isinstance(module, torch.jit.ScriptModule):
            hooks += [
                module.register_forward_pre_hook(functools.partial(enter, name)),
                module.register_forward_hook(leave),
            ]
    try:
        flat.evaluate(sample)
    finally:
        for hook in hooks:
            hook.remove()
    return CallTree(Part(), tuple(stack[0][1]))


@dataclass
class Captured:
    call: Call
    caller: str  # the line of the model's code that makes the call
    output: Any = None


class _Enough(BaseException):
    """The rest of the forward pass is not needed."""


def capture(flat: Flat, sample: Tensors, part: Part, after: Sequence[Tensors] = ()) -> Captured:
    """`after` are the calls that a model with state gets first."""
    module = flat.model.get_submodule(part.module)
    seen: list[Captured] = []
    calls = 0

    def enter(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        nonlocal calls
        calls += 1
        if calls - 1 == part.call:
            seen.append(Captured(_copied((args, kwargs)), calling_line(Flat.nested)))

    def leave(_module: nn.Module, _args: object, output: Any) -> None:
        if seen:
            seen[0].output = _copied(output)
            raise _Enough

    @contextlib.contextmanager
    def hooked() -> Iterator[None]:
        with module.register_forward_pre_hook(enter, with_kwargs=True), module.register_forward_hook(leave):
            yield

    try:
        flat.evaluate(sample, after, hooked)
    except _Enough:
        return seen[0]
    raise CaseError(f"{part} is not called for every input")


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
    extended = [
        (*sample, *(leaf for leaf in pytree.tree_leaves(output) if isinstance(leaf, torch.Tensor)))
        for sample, output in zip(samples, outputs, strict=True)
    ]
    return Flat(_Bypass(flat, part, outputs[0]).eval(), (extended[0], {})), extended
