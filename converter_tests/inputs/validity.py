"""Lets PyTorch say whether an input of our making is one that the model can take."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ..compare import metrics
from ..core.recording import Operation, intercept
from ..model.flat import Flat, Tensors
from ..model.rounding.operators import ORDERING, cast_to_integer, kind_of

_MOST_OPERATORS = 200_000  # of a call with large integers, past which one of them must be counting a loop


class Invalid(Exception):
    """PyTorch's result for this input is undefined, so no file can be held to it."""


class _UndefinedValues:
    """Raises where an undefined value would become an ordinary number, and so not show in the outputs."""

    def __init__(self, not_sizes: Collection[int], undefined: int | None = None) -> None:
        """`undefined` is what a cast gives for a value that its type cannot hold, in place of this CPU's answer."""
        self._not_sizes = not_sizes
        self._undefined = undefined
        self._calls = 0
        self.overflowed: torch.dtype | None = None

    def __call__(self, operation: Operation) -> Any:
        args = operation.args
        if kind_of(operation) in ORDERING and args[0].is_floating_point() and args[0].isnan().any():
            raise Invalid("it ranks NaN")
        dtype = cast_to_integer(operation)
        if dtype and args[0].numel():
            limits = torch.iinfo(dtype)
            if not limits.min - 1 < float(args[0].min()) <= float(args[0].max()) < limits.max + 1:
                self.overflowed = dtype
                if self._undefined is not None:
                    held = (args[0].double() > limits.min - 1.0) & (args[0].double() < limits.max + 1.0)
                    return operation.run().masked_fill(~held, self._undefined)
        self._calls += 1
        self._refuse_sizes(args)
        result = operation.run()
        self._refuse_sizes([result])
        if _lost_a_write(operation, result):
            raise Invalid("it writes two values to one place, and PyTorch does not say which stays")
        return result

    def _refuse_sizes(self, values: Sequence[Any]) -> None:
        if not self._not_sizes:
            return
        if self._calls > _MOST_OPERATORS or any(number in self._not_sizes for number in _numbers(values)):
            raise Invalid("it takes the value for a size")


def _lost_a_write(operation: Operation, result: Any) -> bool:
    """Whether a repeated index made one write replace another. Sums, and repeats of one value, are well defined."""
    name = operation.name
    if name not in ("index_put", "_index_put_impl", "scatter", "index_copy", "put", "max_unpool2d", "max_unpool3d"):
        return False
    given = operation.arguments
    if given.get("accumulate") or given.get("reduce") or "value" in given or not result.numel():
        return False
    if name == "scatter":
        stored = result.gather(given["dim"], given["index"])
        written = given["src"][tuple(map(slice, given["index"].shape[: given["src"].ndim]))]
    elif name == "index_copy":
        stored = result.index_select(given["dim"], given["index"])
        written = given["source"]
    elif name == "put":
        stored = result.take(given["index"])
        written = given["source"].reshape(stored.shape)
    elif name.startswith("max_unpool"):
        first = -int(name[-2])
        stored = result.flatten(first).gather(-1, given["indices"].flatten(first))
        written = given["self"].flatten(first)
    else:
        stored = torch.ops.aten.index(result, given["indices"])
        written = given["values"]
    written = written.to(stored.dtype)
    return bool(((stored != written) & (written == written)).any())


def _numbers(values: Sequence[Any]) -> Iterator[int]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _numbers(value)
        elif isinstance(value, int | float) and math.isfinite(value):
            yield int(value)


def evaluate_if_valid(
    flat: Flat,
    sample: Tensors,
    usual: Sequence[np.ndarray] = (),
    after: Sequence[Tensors] = (),
    not_sizes: Collection[int] = (),
) -> list[np.ndarray]:
    """PyTorch's outputs. It raises Invalid, or whatever the model does.

    `usual` are the outputs on an input that is known to be valid: what is not finite there need not be here, and
    without them only NaN counts. `not_sizes` are values too large to allocate or to loop over.
    """

    def evaluate(handler: _UndefinedValues) -> list[np.ndarray]:
        return flat.evaluate(sample, after, lambda: intercept(handler))

    first = _UndefinedValues(not_sizes)
    outputs = evaluate(first)
    # Such a cast does no harm where its result is thrown away, as log(0) is in T5's relative positions.
    for undefined in (0, 1, 100) if first.overflowed else ():
        again = evaluate(_UndefinedValues(not_sizes, undefined))
        if not all(a.tobytes() == b.tobytes() for a, b in zip(outputs, again, strict=True)):
            raise Invalid(f"it casts values that {first.overflowed} cannot hold")
    for index, output in enumerate(outputs):
        if metrics.is_float(output) and not np.isfinite(output).all():
            for test in (np.isnan, np.isinf) if usual else (np.isnan,):
                if test(output).any() and not (usual and test(usual[index]).any()):
                    raise Invalid(f"{flat.output_names[index]} is not finite")
    return outputs
