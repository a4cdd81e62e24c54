"""Which reruns are made for an input that fails, and in what order."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...compare import metrics
from ...compare.tolerance import Reach, Rerun, RerunKind
from ...core.errors import CaseError, describe
from ...core.files import MIB
from ...core.recording import Handler, Operation, intercept
from ...core.sample import Outputs, Sample
from ...targets.fast_path import without_fast_path
from ..flat import Flat, Tensors
from . import ties
from .arithmetic import RoundingNoise, in_float64
from .operators import SOFTMAXES

# The first draw of noise shows how far the model amplifies rounding, and has widened the tolerance by that.
_OF_SMOOTH_ROUNDING = (Reach(300, share=0.1), Reach(30, share=0.5))
_OF_MORE_DRAWS = Reach(30)
_NOISE_DRAWS = 12  # a value's largest move in this many is rarely under a quarter of its next one
_STEP_DRAWS = 8
_CONVOLUTION_DRAWS = 2  # the slowest kind
_FILLINGS = 4  # of undefined rows. An undefined label is seldom the same in so many
_MASKED = -1e8  # a score this low is a mask, and float32 has lost whatever was added to it
_LOUD = 10  # the deviation of the weights that fill a row, so that even an argmax after it moves
_ROTATIONS = 64  # of ties. Larger ties get random orders, which excuse more than they would
_SHUFFLES = 16  # of ties. What so many random orders have in common is seldom chance
_ROTATED_BYTES = 256 * MIB  # of the outputs of all those


def reruns(flat: Flat, sample: Sample, before: Sequence[Sample], actual: Outputs) -> Iterator[Rerun | Reach]:
    """Yield PyTorch's other answers, cheap and telling ones first, since the caller stops once the file is excused.

    `flat` is a fresh build of the model, `before` are the calls before this one, and `actual` is what the file gave.
    It raises CaseError at the end if some kind of rerun could not be made.
    """
    call = _RepeatedCall(flat, sample, before if flat.state else ())
    use = ties.OperatorUse()
    noise = RoundingNoise(0)
    yield from call.rerun(use, noise)
    if not SOFTMAXES.isdisjoint(use.names):
        yield from _undefined_rows(call)
    sorts = ties.Sorts()
    sorted_outputs = None if use.names.isdisjoint(("sort", "topk")) else call.outputs(sorts)
    chosen = sorts.chosen_by_file(sorted_outputs, actual) if sorted_outputs else {}
    if sorts.leaves_order_free:
        yield from _other_orders(call, sorts.largest_tie, chosen)
    has_indices = use.reads_pool_indices or not all(map(metrics.is_float, sample.expected))
    has_steps = use.has_near_ties(has_indices)
    if not has_steps:
        yield from _OF_SMOOTH_ROUNDING
    yield from call.rerun(in_float64)
    yield from call.rerun(RoundingNoise(1, products_in_order=True))
    if has_steps:
        for draw in range(_STEP_DRAWS):
            order = ties.TieOrder(ties.at_random(draw), chosen)
            near_ties = ties.NearTies(draw, use, noise.resolution, order, has_indices, break_ties=sample.is_probe)
            yield from call.rerun(in_float64, near_ties, kind=RerunKind.STEPS)
    for draw in range(2, _NOISE_DRAWS):
        yield from call.rerun(RoundingNoise(draw, products_in_order=draw < 4))
        yield _OF_MORE_DRAWS
    if "convolution" in use.names:
        for draw in range(_CONVOLUTION_DRAWS):
            yield from call.rerun(RoundingNoise(draw, products_in_order=True, convolutions_in_order=True))
    if call.problems:
        raise CaseError(call.problems[0])


class _FilledRows:
    """Fills the rows of attention that have nothing to attend to, whose result is undefined.

    Padding a causal model's mask on the left makes such rows. PyTorch's kernels give zeros or an even average there,
    and converters give NaN or another average.
    """

    def __init__(self, seed: int | None = None) -> None:
        """With a seed the rows get random weights, and without one NaN."""
        self.found_any = False
        self._generator = None if seed is None else torch.Generator().manual_seed(seed)

    def __call__(self, operation: Operation) -> Any:
        result = operation.run()
        if operation.name not in SOFTMAXES or not result.numel():
            return result
        scores, axis = operation.args[:2]
        # Where PyTorch itself gives NaN, a model that gets by has replaced it, and so defines the result.
        empty = (scores.amax(axis, keepdim=True) <= _MASKED) & ~result.isnan()
        if not empty.any():
            return result
        self.found_any = True
        if self._generator is None:
            return result.masked_fill(empty, math.nan)
        weights = _LOUD * torch.randn(result.shape, generator=self._generator)
        return torch.where(empty, weights.to(result.dtype), result)


def with_undefined_rows_as_nan(flat: Flat, calls: Sequence[Tensors]) -> list[np.ndarray]:
    """Return the outputs of the last of these calls, if attention gave NaN where it has nothing to attend to."""
    with without_fast_path(), sdpa_kernel(SDPBackend.MATH):
        return flat.evaluate_calls(calls, lambda: intercept(_FilledRows()))[-1]


def _undefined_rows(call: "_RepeatedCall") -> Iterator[Rerun]:
    """Fillings are set against one another, since only they agree to the bit in what is defined."""
    filled = _FilledRows(seed=0)
    baseline = call.outputs(filled)
    if baseline is None or not filled.found_any:
        return
    for seed in range(1, _FILLINGS):
        yield from call.rerun(_FilledRows(seed), kind=RerunKind.UNDEFINED, baseline=baseline)
    if call.sample.is_probe:  # on the user's own inputs, a defined value that the file loses is a fault
        yield from call.rerun(_FilledRows(), kind=RerunKind.UNDEFINED_AS_NAN, baseline=baseline)


def _other_orders(call: "_RepeatedCall", largest_tie: int, chosen: Mapping[int, torch.Tensor]) -> Iterator[Rerun]:
    size = sum(array.nbytes for array in call.sample.expected)
    room = _ROTATED_BYTES // max(size, 1)
    count = min(largest_tie, _ROTATIONS, room)
    rotations = map(ties.rotated, range(max(count, 1)))
    shuffles = map(ties.at_random, range(min(_SHUFFLES, room)))
    for order in (*rotations, *shuffles):
        yield from call.rerun(ties.TieOrder(order, chosen), kind=RerunKind.TIE_ORDER)


class _RepeatedCall:
    """One call of a model, to be made again and again."""

    def __init__(self, flat: Flat, sample: Sample, before: Sequence[Sample]) -> None:
        self.sample = sample
        self.problems: list[str] = []
        self._flat = flat
        self._calls = [call.inputs for call in (*before, sample)]
        self._plain = flat.evaluate_calls(self._calls)[-1]

    def outputs(self, *handlers: Handler) -> list[np.ndarray] | None:
        """Return the outputs with these handlers, or None if the model fails."""
        calls = self._calls
        try:
            with contextlib.ExitStack() as stack:
                if in_float64 in handlers:
                    stack.enter_context(_double_weights(self._flat))
                    calls = [tuple(x.double() if x.is_floating_point() else x for x in call) for call in calls]
                stack.enter_context(without_fast_path())
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
                return self._flat.evaluate_calls(calls, lambda: intercept(*handlers))[-1]
        except Exception as error:
            self.problems.append(describe(error))
            return None

    def rerun(
        self,
        *handlers: Handler,
        kind: RerunKind = RerunKind.ROUNDING,
        baseline: Outputs | None = None,
    ) -> Iterator[Rerun]:
        """Yield the rerun, unless it fails. What counts is how far it is from `baseline`, or else from a plain call."""
        outputs = self.outputs(*handlers)
        if outputs is not None:
            moved = map(_moved, self.sample.expected, baseline or self._plain, outputs)
            yield Rerun(list(moved), kind)


def _moved(expected: np.ndarray, plain: np.ndarray, again: np.ndarray) -> np.ndarray:
    """Return `expected`, moved as the rerun has moved `plain`. A difference between two builds excuses no file."""
    if not expected.shape == plain.shape == again.shape or np.array_equal(expected, plain):
        return again
    if not metrics.is_float(expected):
        return np.where(again == plain, expected, again)
    with np.errstate(invalid="ignore"):
        return np.where(np.isfinite(plain) & np.isfinite(expected), expected + (metrics.wide(again) - plain), again)


@contextlib.contextmanager
def _double_weights(flat: Flat) -> Iterator[None]:
    """Some layers compare their input's type with their weights' before any operator runs."""
    floats = [(t, t.dtype) for t in (*flat.parameters(), *flat.buffers()) if t.is_floating_point()]
    try:
        for tensor, _ in floats:
            tensor.data = tensor.data.to(torch.float64)
        yield
    finally:
        for tensor, dtype in floats:
            tensor.data = tensor.data.to(dtype)
