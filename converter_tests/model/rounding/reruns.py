"""Which reruns are made for an input that fails, and in what order."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from ...compare import metrics
from ...compare.leeway import Rerun, RerunKind
from ...compare.strict import Outputs
from ...core.errors import CaseError, describe
from ...core.files import MIB
from ...core.sample import Sample
from ...targets.fast_path import without_fast_path
from ..flat import Flat
from . import ties
from .arithmetic import Double, Shaken
from .empty_rows import FilledRows
from .operators import SOFTMAXES
from .steps import Jittered

_NOISE_DRAWS = 12  # a value's largest move in this many is rarely under a quarter of its next one
_STEP_DRAWS = 8
_CONVOLUTION_DRAWS = 2  # the slowest kind
_FILLINGS = 4  # of undefined rows. An undefined label is seldom the same in so many
_ROTATIONS = 64  # of ties. Larger ties get random orders, which excuse more than they would
_SHUFFLES = 16  # of ties. What so many random orders have in common is seldom chance
_ROTATED_BYTES = 256 * MIB  # of the outputs of all those


def reruns(flat: Flat, sample: Sample, before: Sequence[Sample], actual: Outputs) -> Iterator[Rerun]:
    """Yield PyTorch's other answers, cheap and telling ones first, since the caller stops once the file is excused.

    `flat` is a fresh build of the model, `before` are the calls before this one, and `actual` is what the file gave.
    It raises CaseError at the end if some kind of rerun could not be made.
    """
    call = _Call(flat, sample, before if flat.state else ())
    first = Shaken(0)
    yield from call.rerun(first)
    if not SOFTMAXES.isdisjoint(first.operators):
        yield from _undefined_rows(call)
    survey = ties.TieSurvey()
    surveyed = None if first.operators.isdisjoint(("sort", "topk")) else call.outputs(survey)
    chosen = survey.chosen_by_file(surveyed, actual) if surveyed else {}
    if survey.leaves_order_free:
        yield from _other_orders(call, survey.largest_tie, chosen)
    yield from call.rerun(Double())
    yield from call.rerun(Shaken(1, products_in_order=True))
    has_indices = first.uses_pool_indices or not all(map(metrics.is_float, sample.expected))
    if first.saturates or Jittered.applies_to(first.operators, has_indices):
        for draw in range(_STEP_DRAWS):
            order = ties.TieOrder(ties.at_random(draw), chosen)
            jittered = Jittered(draw, first, order, pool_indices=has_indices, break_ties=sample.is_probe)
            yield from call.rerun(jittered, Double(), kind=RerunKind.STEPS)
    for draw in range(2, _NOISE_DRAWS):
        yield from call.rerun(Shaken(draw, products_in_order=draw < 4), optional=True)
    if "convolution" in first.operators:
        for draw in range(_CONVOLUTION_DRAWS):
            yield from call.rerun(Shaken(draw, products_in_order=True, convolutions_in_order=True), optional=True)
    if call.problems:
        raise CaseError(call.problems[0])


def _undefined_rows(call: "_Call") -> Iterator[Rerun]:
    """Fillings are set against one another, since only they agree to the bit in what is defined."""
    filled = FilledRows(seed=0)
    baseline = call.outputs(filled)
    if baseline is None or not filled.found_any:
        return
    for seed in range(1, _FILLINGS):
        yield from call.rerun(FilledRows(seed), kind=RerunKind.UNDEFINED, baseline=baseline)
    if call.sample.is_probe:  # on the user's own inputs, a defined value that the file loses is a fault
        yield from call.rerun(FilledRows(), kind=RerunKind.UNDEFINED_AS_NAN, baseline=baseline)


def _other_orders(call: "_Call", largest_tie: int, chosen: Mapping[int, torch.Tensor]) -> Iterator[Rerun]:
    size = sum(array.nbytes for array in call.sample.expected)
    room = _ROTATED_BYTES // max(size, 1)
    count = min(largest_tie, _ROTATIONS, room)
    rotations = map(ties.rotated, range(1, count))
    shuffles = map(ties.at_random, range(min(_SHUFFLES, room)))
    for order in (ties.rotated(0), ties.last_first, *rotations, *shuffles):
        yield from call.rerun(ties.TieOrder(order, chosen), kind=RerunKind.TIE_ORDER)


class _Call:
    """One call of a model, to be made again and again."""

    def __init__(self, flat: Flat, sample: Sample, before: Sequence[Sample]) -> None:
        self.sample = sample
        self.problems: list[str] = []
        self._flat = flat
        self._calls = [one.inputs for one in (*before, sample)]
        self._plain = flat.evaluate_calls(self._calls)[-1]

    def outputs(self, *modes: TorchDispatchMode) -> list[np.ndarray] | None:
        """Return the outputs within these modes, or None if the model fails. The last sees each operator first."""

        @contextlib.contextmanager
        def entered() -> Iterator[None]:
            with contextlib.ExitStack() as stack:
                for mode in modes:
                    stack.enter_context(mode)
                yield

        calls = self._calls
        try:
            with contextlib.ExitStack() as stack:
                if isinstance(modes[-1], Double):
                    stack.enter_context(_double_weights(self._flat))
                    calls = [tuple(x.double() if x.is_floating_point() else x for x in call) for call in calls]
                stack.enter_context(without_fast_path())
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
                return self._flat.evaluate_calls(calls, entered)[-1]
        except Exception as error:
            self.problems.append(describe(error))
            return None

    def rerun(
        self,
        *modes: TorchDispatchMode,
        kind: RerunKind = RerunKind.ROUNDING,
        optional: bool = False,
        baseline: Outputs | None = None,
    ) -> Iterator[Rerun]:
        """Yield the rerun, unless it fails. What counts is how far it is from `baseline`, or else from a plain call."""
        outputs = self.outputs(*modes)
        if outputs is not None:
            moved = map(_moved, self.sample.expected, baseline or self._plain, outputs)
            yield Rerun(list(moved), kind, optional)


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
