"""One step with the values that reach it, which is all that it takes to try it, and to prove another form of it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ...core.files import digest
from .building import traced
from .program import Program, Step, Value, Values

# A form computes one operator, so it is held to a tenth of what the strict rule allows a whole model.
_RELATIVE = 1e-4
_OF_THE_LARGEST = 1e-5
_LOUDNESS = (1.0, 30.0)  # of the random operands
_SMALL = 64  # values, in a constant of integers that tells two calls apart

Formula = Callable[..., Any]  # it takes an operator's arguments, and returns its results


@dataclass(frozen=True, eq=False)
class StepCall:
    step: Step
    operands: Sequence[Values]  # what it reads, in each example
    results: Sequence[Values]

    @classmethod
    def of(cls, step: Step, examples: Sequence[Values]) -> StepCall:
        operands = [{value: values[value] for value in step.reads} for values in examples]
        return cls(step, operands, [step.run(values) for values in operands])

    @functools.cached_property
    def args(self) -> tuple[Any, ...]:
        """Those of the first example."""
        return self.step.arguments(self.operands[0])[0]

    @property
    def result(self) -> Tensor:
        """The first one that is read, in the first example."""
        return next(iter(self.results[0].values()))

    @property
    def tensors(self) -> list[Value]:
        return [value for value in self.step.reads if value.dtype]

    @functools.cached_property
    def bytes(self) -> int:
        return sum(getattr(one, "nbytes", 0) for values in (*self.operands, *self.results) for one in values.values())

    @property
    def sizes_vary(self) -> bool:
        return len({repr([getattr(one, "shape", one) for one in values.values()]) for values in self.operands}) > 1

    @functools.cached_property
    def configuration(self) -> str:
        """Equal for calls that differ only in their floats."""
        return self._key(lambda size: size)

    @functools.cached_property
    def kind(self) -> str:
        """Equal for calls that differ only in their floats and their sizes."""
        return self._key(lambda size: max(min(size, 4), -4))

    @functools.cached_property
    def identity(self) -> tuple[object, ...]:
        """Equal for calls that one program can stand for. It holds the constants, so that their ids stay theirs."""
        leaves = pytree.tree_leaves((self.step.args, dict(self.step.kwargs)))
        reads = [self.step.reads.index(leaf) for leaf in leaves if isinstance(leaf, Value)]
        varying = [value.shape for value in self.step.reads]
        return self.configuration, *reads, *varying, *(_Held(leaf) for leaf in leaves if isinstance(leaf, Tensor))

    def _key(self, coarse: Callable[[int], int]) -> str:
        def describe(leaf: Any) -> Any:
            value = self.operands[0][leaf] if isinstance(leaf, Value) else leaf
            if not isinstance(value, Tensor):
                return coarse(value) if type(value) is int else value
            is_index = value is leaf and not value.is_floating_point() and value.numel() <= _SMALL
            numbers = [coarse(int(one.real)) for one in value.flatten().tolist()] if is_index else ()
            return isinstance(leaf, Value), value.dtype, [coarse(size) for size in value.shape], numbers

        step = self.step
        arguments = pytree.tree_map(describe, (step.args, dict(step.kwargs)))
        return f"{step.op} {digest(arguments, [value is None for value in step.results])}"

    def as_program(self, form: Formula) -> Program:
        """Return a form as a program from this call's tensors to the results that are read."""

        def function(*tensors: Tensor) -> list[Any]:
            args, kwargs = self.step.arguments({**self.operands[0], **dict(zip(self.tensors, tensors, strict=True))})
            return list(self.step.named(form(*args, **kwargs)).values())

        examples = [[values[value] for value in self.tensors] for values in self.operands]
        return traced(function, examples[0], examples[1:] if self.sizes_vary else ())

    def equals(self, program: Program, examples: slice = slice(None)) -> bool:
        """Whether a program gives PyTorch's results, on the model's own values and on random ones."""
        cases = [*zip(self.operands[examples], self.results[examples], strict=True), *self._random_cases]
        for place, (operands, expected) in enumerate(cases):
            try:
                actual = program.run([operands[value] for value in self.tensors])
            except (RuntimeError, IndexError):
                return False
            is_real = place < len(self.operands[examples])
            if len(actual) != len(expected) or not all(
                map(_is_close, expected.values(), actual, [is_real] * len(actual))
            ):
                return False
        return True

    @functools.cached_property
    def _random_cases(self) -> list[tuple[Values, Values]]:
        """The model's own values may all be positive, or small, and a form must hold for any."""
        generator = torch.Generator().manual_seed(0)
        floats = [
            value for value in self.tensors if value.dtype and (value.dtype.is_floating_point or value.dtype.is_complex)
        ]
        cases: list[tuple[Values, Values]] = []
        if getattr(self.step.op, "namespace", "") != "aten":  # other kernels take floats for indices, and check none
            return cases
        for loudness in _LOUDNESS if floats else ():
            operands = dict(self.operands[0])
            for value in floats:
                operands[value] = loudness * torch.randn(operands[value].shape, dtype=value.dtype, generator=generator)
            try:
                cases.append((operands, self.step.run(operands)))
            except (RuntimeError, IndexError):
                continue  # it refuses such values
        return cases


class _Held:
    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Held) and other._tensor is self._tensor

    def __hash__(self) -> int:
        return id(self._tensor)


def _is_close(expected: Tensor, actual: Tensor, is_real: bool) -> bool:
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        return False
    if not (expected.is_floating_point() or expected.is_complex()) or not expected.numel():
        return torch.equal(expected, actual)
    if (actual - expected).abs().max() <= _OF_THE_LARGEST * expected.abs().max() < torch.inf:  # which is quicker
        return True
    finite = expected.isfinite()
    largest = float(expected.abs().where(finite, 0).max())
    close = torch.isclose(actual, expected, _RELATIVE, _OF_THE_LARGEST * largest, equal_nan=True)
    return bool((close if is_real else close | ~finite).all())
