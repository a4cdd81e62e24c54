"""Which reruns are made for an input that fails, and in what order."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...compare import metrics
from ...compare.leeway import Rerun
from ...core.errors import CaseError, describe
from ...targets.fast_path import without_fast_path
from ..flat import Flat, Tensors
from .arithmetic import Double, Shaken
from .steps import Jittered

_NOISE_DRAWS = 12  # a value's largest move in this many is rarely under a quarter of its next one
_STEP_DRAWS = 8
_CONVOLUTION_DRAWS = 2  # the slowest kind


def reruns(
    flat: Flat, sample: Tensors, after: Sequence[Tensors], expected: Sequence[np.ndarray], probe: bool
) -> Iterator[Rerun]:
    """Cheap and telling ones first, since the caller stops as soon as the file is excused.

    `flat` is a fresh build of the model, and `after` the calls before this one. It raises CaseError at the end if
    some kind of rerun could not be made.
    """
    problems = []

    def attempt(run: Callable[[], list[np.ndarray]], steps: bool = False, optional: bool = False) -> Iterator[Rerun]:
        try:
            with without_fast_path(), sdpa_kernel(SDPBackend.MATH):
                outputs = run()
        except Exception as error:
            problems.append(describe(error))
        else:
            yield Rerun(list(map(_moved, expected, plain, outputs)), steps, optional)

    def shaken(mode: Shaken) -> Callable[[], list[np.ndarray]]:
        return lambda: flat.evaluate_calls([*after, sample], lambda: mode)[-1]

    def in_double(*inner: Jittered) -> Callable[[], list[np.ndarray]]:
        @contextlib.contextmanager
        def modes() -> Iterator[None]:
            with contextlib.ExitStack() as stack:
                for mode in (*inner, Double()):  # the last one entered sees each operator first
                    stack.enter_context(mode)
                yield

        def run() -> list[np.ndarray]:
            calls = [tuple(t.double() if t.is_floating_point() else t for t in one) for one in (*after, sample)]
            with _double_weights(flat):
                return flat.evaluate_calls(calls, modes)[-1]

        return run

    after = after if flat.state else ()
    plain = flat.evaluate(sample, after)
    first = Shaken(0)
    yield from attempt(shaken(first))
    yield from attempt(in_double())
    yield from attempt(shaken(Shaken(1, products_in_order=True)))
    indices = first.unpools or not all(map(metrics.is_float, expected))
    if Jittered.applies_to(first.operators, indices):
        for draw in range(_STEP_DRAWS):
            yield from attempt(in_double(Jittered(draw, first.resolution, indices, break_ties=probe)), steps=True)
    for draw in range(2, _NOISE_DRAWS):
        yield from attempt(shaken(Shaken(draw, products_in_order=draw < 4)), optional=True)
    for draw in range(_CONVOLUTION_DRAWS if "convolution" in first.operators else 0):
        yield from attempt(shaken(Shaken(draw, products_in_order=True, convolutions_in_order=True)), optional=True)
    if problems:
        raise CaseError(problems[0])


def _moved(expected: np.ndarray, plain: np.ndarray, again: np.ndarray) -> np.ndarray:
    """`expected`, moved as the rerun has moved `plain`: a difference between two builds is no excuse for a file."""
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
