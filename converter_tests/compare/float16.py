"""Where a file leaves the range of float16, from its tensors in float32 and in float16 on one input."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from ..core.trace import Operator, Trace
from . import metrics

LARGEST = float(np.finfo(np.float16).max)
SMALLEST = float(np.finfo(np.float16).tiny)
_GROSS = 0.1  # of a tensor's largest value
_INSIDE = 16  # times its result, at most, is a partial sum inside an operator
_REACH = 12  # operators between the cause and its first gross effect; a decomposed normalisation has fewer
# In TFLite's words and in ONNX's. These give the right answer for an infinity, as a mask relies on.
_SATURATING = {"SOFTMAX", "LOG_SOFTMAX", "EXP", "LOGISTIC", "TANH", "Softmax", "LogSoftmax", "Exp", "Sigmoid", "Tanh"}
# These turn a small last input into a large effect.
_STEEP = {"RSQRT", "SQRT", "DIV", "LOG", "Sqrt", "Div", "Log", "Reciprocal"}


class RangeFault(Enum):
    """What leaves the range of float16 in an operator."""

    CONSTANT = auto()
    RESULT = auto()
    SUM = auto()  # inside a mean
    INSIDE = auto()  # some other partial result
    UNDERFLOW = auto()


@dataclass(frozen=True)
class OutOfRange:
    loss: RangeFault
    operator: Operator
    value: float  # as float32 has it


@dataclass(frozen=True, order=True)
class Peak:
    value: float = 0.0
    layer: str = ""


def wrong_layers(wide: Trace, narrow: Trace) -> list[Operator]:
    """Those whose result is grossly wrong, in the order in which they run.

    One that is wrong alone, between right ones, does not count: a GPU never writes a tensor that it has fused away.
    """
    wrong = [one for one in wide.operators if is_wrong(wide, narrow, one)]
    given, made = ({key for one in wrong for key in getattr(one, side)} for side in ("inputs", "outputs"))
    return [one for one in wrong if (set(one.outputs) - (wide.read - given)) or made.intersection(one.inputs)]


def is_wrong(wide: Trace, narrow: Trace, operator: Operator) -> bool:
    return any(_is_gross(wide, narrow, key, key in wide.read) for key in operator.outputs)


def last_of(wrong: Sequence[Operator]) -> list[Operator]:
    """Those that no other of them reads."""
    given = {key for operator in wrong for key in operator.inputs}
    return [operator for operator in wrong if given.isdisjoint(operator.outputs)]


def is_absorbed(wide: Trace, end: Operator) -> bool:
    """Whether only saturating operators read a layer that no wrong one reads, as the tanh in a GELU reads a cube."""
    readers = [operator for operator in wide.operators if not set(end.outputs).isdisjoint(operator.inputs)]
    return bool(readers) and wide.outputs.isdisjoint(end.outputs) and all(one.op in _SATURATING for one in readers)


def leading_to(ends: Sequence[Operator], wrong: Sequence[Operator]) -> list[Operator]:
    """Those of the wrong layers that reach one of the ends through others that are wrong, and the ends."""
    found = []
    needed = set[Hashable]()
    for operator in reversed(wrong):
        if operator in ends or not needed.isdisjoint(operator.outputs):
            found.append(operator)
            needed.update(operator.inputs)
    return found[::-1]


def first_loss(wide: Trace, narrow: Trace, wrong: Sequence[Operator]) -> OutOfRange | None:
    """Return the first overflow or underflow that makes one of those layers wrong, if there is one."""
    makers = {key: operator for operator in wide.operators for key in operator.outputs}
    places = {operator: place for place, operator in enumerate(wide.operators)}
    steep = _steep_inputs(wide)
    seen: set[Operator] = set()
    for operator in wrong:
        for cause in sorted(set(_before(operator, makers)) - seen, key=places.__getitem__):
            seen.add(cause)
            found = _overflow(cause, wide, narrow) or _underflow(cause, wide, narrow, steep)
            if found:
                return found
    return None


def is_at_risk(wide: Trace) -> bool:
    """Whether float16 could overflow or underflow on this input at all."""
    steep = _steep_inputs(wide)
    summed = {one.outputs[0]: one.inputs[0] for one in wide.operators if one.op == "MEAN"}
    for key, values in wide.values.items():
        if values.dtype.kind != "f" or not values.size:
            continue
        peak = max(float(values.max()), -float(values.min()))
        terms = wide.values.get(summed.get(key), values).size / values.size
        if not peak * terms <= LARGEST or (0 < peak < SMALLEST and key not in wide.constants):
            return True
        if key in steep and ((values != 0) & (np.abs(values) < SMALLEST)).any():
            return True
    return False


def _steep_inputs(wide: Trace) -> set[Hashable]:
    return {operator.inputs[-1] for operator in wide.operators if operator.op in _STEEP}


def _before(operator: Operator, makers: dict[Hashable, Operator]) -> Iterator[Operator]:
    """The operator, and those shortly before it whose trouble can reach it."""
    level = {operator}
    for _ in range(_REACH):
        yield from level
        open_to_it = (one for one in level if one is operator or one.op not in _SATURATING)
        level = {makers[key] for one in open_to_it for key in one.inputs if key in makers}


def _pair(wide: Trace, narrow: Trace, key: Hashable) -> tuple[np.ndarray, np.ndarray] | None:
    expected = wide.values.get(key)
    actual = narrow.values.get(key)
    if expected is None or actual is None or key in wide.constants or expected.shape != actual.shape:
        return None
    return (expected, actual) if expected.size and metrics.kind(expected) in ("float", "int", "bool") else None


def _peak(values: np.ndarray) -> float:
    """The finite value that is farthest from zero."""
    finite = values[np.isfinite(values)]
    return float(finite[np.argmax(np.abs(finite))]) if finite.size else 0.0


def _is_gross(wide: Trace, narrow: Trace, key: Hashable, read: bool) -> bool:
    pair = _pair(wide, narrow, key)
    if not pair:
        return False
    expected, actual = pair
    # An infinity is the right rounding of a huge value. Whether it does harm shows in the operators after it,
    # unless there are none.
    in_range = (np.abs(metrics.wide(expected)) <= LARGEST) | np.isnan(actual) | (not read)
    if not read and expected.dtype.kind == "f":
        in_range &= ~metrics.still_masked(expected, actual)
    errors = metrics.errors(expected[in_range], actual[in_range])
    return bool(errors.max(initial=0) > _GROSS * max(abs(_peak(expected[in_range] * 1.0)), SMALLEST * read))


def _overflow(operator: Operator, wide: Trace, narrow: Trace) -> OutOfRange | None:
    for key in operator.inputs:
        constant = wide.values.get(key) if key in wide.constants else None
        if constant is not None and constant.dtype.kind == "f" and abs(_peak(constant)) > LARGEST:
            return OutOfRange(RangeFault.CONSTANT, operator, _peak(constant))
    for expected, actual in filter(None, (_pair(wide, narrow, key) for key in operator.outputs)):
        if expected.dtype.kind != "f":
            continue
        peak = _peak(expected)
        if abs(peak) > LARGEST:
            return OutOfRange(RangeFault.RESULT, operator, peak)
        total = peak * wide.values.get(operator.inputs[0], expected).size / expected.size
        is_gross = metrics.errors(expected, actual).max() > _GROSS * abs(peak)
        if operator.op == "MEAN" and abs(total) > LARGEST and is_gross:
            return OutOfRange(RangeFault.SUM, operator, total)
        given = (narrow.values[key] for key in operator.inputs if key in narrow.values)
        appears = (np.isinf(actual) & np.isfinite(expected)).any() and all(np.isfinite(one).all() for one in given)
        if appears and abs(peak) * _INSIDE > LARGEST:
            return OutOfRange(RangeFault.INSIDE, operator, peak)
    return None


def _underflow(operator: Operator, wide: Trace, narrow: Trace, steep: set[Hashable]) -> OutOfRange | None:
    for key in operator.outputs:
        pair = _pair(wide, narrow, key)
        if pair is None or pair[0].dtype.kind != "f":
            continue
        size = np.abs(pair[0])
        lost = (size > 0) & (size < SMALLEST) & (metrics.errors(*pair) > _GROSS * size)
        if lost.any() and (key in steep or (size.max() < SMALLEST and 2 * lost.sum() > np.count_nonzero(size))):
            return OutOfRange(RangeFault.UNDERFLOW, operator, float(np.median(size[lost])))
    return None


def largest_value(wide: Trace) -> Peak:
    """Return the largest magnitude that any layer computes, masks aside."""
    found = Peak()
    for operator in wide.operators:
        results = [wide.values[key] for key in operator.outputs if key in wide.values and key not in wide.constants]
        for values in results:
            if values.dtype.kind == "f" and values.size and not max(values.max(), -values.min()) <= found.value:
                peak = _peak(metrics.unmasked(values) if values.min() < -LARGEST / 8 else values)
                found = max(found, Peak(abs(peak), str(operator)))
    return found


def by_arithmetic(wide: Trace, narrow: Trace) -> tuple[int, Counter[str]]:
    """How many operators show that they computed in float16, and the kinds of those that show that they did not."""
    rounded = 0
    others = Counter[str]()
    for operator in wide.operators:
        pair = _pair(wide, narrow, operator.outputs[0])
        if pair and pair[0].dtype == np.float32 and operator.op not in ("QUANTIZE", "DEQUANTIZE"):
            with np.errstate(over="ignore"):
                was, now = (np.array_equal(one.astype(np.float16), one, equal_nan=True) for one in pair)
            rounded += now and not was
            others[operator.op] += not now
    return rounded, +others
