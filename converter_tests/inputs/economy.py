"""Spares a conditioned zoo model the work that can show nothing more: a large input, and most probes."""

from collections.abc import Iterator
from dataclasses import dataclass

from .. import targets
from ..core.case import Case
from ..core.errors import describe
from ..core.finding import Finding, FindingKind, Severity
from ..model.survey import survey, weightless
from ..sources.built import Built

Shapes = tuple[tuple[int, ...], ...]

_STEP = 64  # pixels. Taking so many off leaves each map odd or even as it was, down to a 32nd of the input
_SMALLEST = 32

# These compare nothing, hold no integer, and divide by nothing that depends on the input. So a tracer has nothing to
# freeze, and zeros, repeats or faint values are input like any other. Only louder input reaches new ground.
_PLAIN = frozenset(
    (
        *("convolution", "native_batch_norm", "addmm", "mm", "add", "mul", "mean", "cat"),
        *("relu", "hardtanh", "leaky_relu", "hardswish", "hardsigmoid", "sigmoid", "silu", "gelu"),
        *("avg_pool2d", "avg_pool3d", "_adaptive_avg_pool2d", "max_pool2d_with_indices", "max_pool3d_with_indices"),
        *("upsample_bilinear2d", "upsample_nearest2d", "constant_pad_nd"),
        *("view", "_unsafe_view", "t", "transpose", "permute", "split", "slice", "select", "squeeze", "unsqueeze"),
        *("clone", "empty", "as_strided"),
    )
)

SMALLER_INPUT = FindingKind(
    "smaller-input",
    Severity.UNCHECKED,
    "its native size of {native}. It was compared at {size}, with the same operators; see --native-size",
)


@dataclass(frozen=True)
class Economy:
    shapes: Shapes  # of the inputs to generate
    is_plain: bool = False  # only louder input is worth a probe
    findings: tuple[Finding, ...] = ()


def economise(case: Case, built: Built) -> Economy:
    """Find the smallest input on which the model calls the same operators as on its own, each configured alike."""
    native = built.hints.shapes
    if not targets.may_shrink(case):
        return Economy(native)
    try:
        model = weightless(built.module)
        wanted = survey(model, native, built.hints.keywords)
    except Exception as error:
        print(f"it keeps its native size, since it cannot be run on shapes alone: {describe(error)}")
        return Economy(native)
    is_plain = all(call.operator in _PLAIN for call in wanted)
    for shapes in _smaller(native):
        try:
            is_alike = survey(model, shapes, built.hints.keywords) == wanted
        except Exception:  # many models take one size only
            continue
        if is_alike:
            return Economy(shapes, is_plain, (SMALLER_INPUT(native=_sides(native), size=_sides(shapes)),))
    return Economy(native, is_plain)


def _smaller(native: Shapes) -> Iterator[Shapes]:
    """Yield the shapes with less height and width, the smallest first."""
    shortest = min(side for shape in native for side in shape[-2:])
    for cut in reversed(range(_STEP, shortest - _SMALLEST + 1, _STEP)):
        yield tuple((*shape[:-2], shape[-2] - cut, shape[-1] - cut) for shape in native)


def _sides(shapes: Shapes) -> str:
    return "x".join(map(str, shapes[0][-2:]))
