"""Spares a conditioned zoo model the work that can show nothing more: a large input, and most probes.

The model is run on the meta device, which works out shapes and computes nothing.
"""

import copy
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .. import targets
from ..core.case import Case
from ..core.errors import describe
from ..core.finding import Finding, FindingKind, Severity
from ..core.recording import Operation, intercept
from ..sources.built import Built

Shapes = tuple[tuple[int, ...], ...]

_STEP = 64  # pixels. Taking so many off leaves each map odd or even as it was, down to a 32nd of the input
_SMALLEST = 32
_SIZES = ("size", "shape", "output_size", "start", "end", "split_size", "split_sizes", "HxW")  # among arguments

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
class InputSize:
    shapes: Shapes  # of the inputs to generate
    is_plain: bool = False  # only louder input is worth a probe
    findings: tuple[Finding, ...] = ()


def choose_input_size(case: Case, built: Built) -> InputSize:
    """Find the smallest input on which the model calls the same operators as on its own, each configured alike."""
    native = built.hints.shapes
    if not targets.may_shrink(case):
        return InputSize(native)
    try:
        model = _on_meta_device(built.module)
        wanted = _configurations(model, native, built.hints.keywords)
    except Exception as error:
        print(f"it keeps its native size, since it cannot be run on shapes alone: {describe(error)}")
        return InputSize(native)
    # A rewrite may put any operator in the place of a plain one.
    is_plain = all(call.operator in _PLAIN for call in wanted) and not case.target.rewrites
    for shapes in _smaller(native):
        try:
            is_alike = _configurations(model, shapes, built.hints.keywords) == wanted
        except Exception:  # many models take one size only
            continue
        if is_alike:
            return InputSize(shapes, is_plain, (SMALLER_INPUT(native=_sides(native), size=_sides(shapes)),))
    return InputSize(native, is_plain)


def _smaller(native: Shapes) -> Iterator[Shapes]:
    """Yield the shapes with less height and width, the smallest first."""
    shortest = min(side for shape in native for side in shape[-2:])
    for cut in reversed(range(_STEP, shortest - _SMALLEST + 1, _STEP)):
        yield tuple((*shape[:-2], shape[-2] - cut, shape[-1] - cut) for shape in native)


def _sides(shapes: Shapes) -> str:
    return "x".join(map(str, shapes[0][-2:]))


@dataclass(frozen=True)
class _Configuration:
    """One call of an operator, without the sizes that make no difference to how it is converted or computed."""

    operator: str
    arguments: tuple[Any, ...]
    results: Any
    geometry: tuple[Any, ...]  # how its windows or samples meet each spatial axis


def _on_meta_device(model: nn.Module) -> nn.Module:
    """Return a copy whose tensors have only shapes. Nothing that a call leaves in it reaches the model."""
    empty: dict[int, Any] = {id(buffer): buffer.to("meta") for buffer in model.buffers()}
    empty.update({id(weight): nn.Parameter(weight.to("meta"), requires_grad=False) for weight in model.parameters()})
    return copy.deepcopy(model, empty)


def _configurations(
    model: nn.Module, shapes: Sequence[Sequence[int]], keywords: Mapping[str, Any]
) -> list[_Configuration]:
    """Call a model on the meta device, on float inputs. It raises if the model refuses them, or reads their values."""
    configurations = []

    def handle(operation: Operation) -> Any:
        name, args, tags = operation.name, operation.args, operation.func.tags
        # PyTorch works out these shapes in Python, step by step, which would take most of the time.
        result: Any
        if name == "native_batch_norm":
            result = (torch.empty(args[0].shape, dtype=args[0].dtype, device="meta"), args[3], args[4])
        elif torch.Tag.pointwise in tags and torch.Tag.inplace in tags:
            result = args[0]
        else:
            result = operation.run()
        given = operation.arguments
        arguments = tuple(_outline(value) for key, value in given.items() if key not in _SIZES)
        configurations.append(_Configuration(name, arguments, _outline(result), tuple(_geometry(name, given, result))))
        return result

    inputs = [torch.empty(shape, device="meta") for shape in shapes]
    with torch.no_grad(), torch.device("meta"), intercept(handle):
        model(*inputs, **keywords)
    return configurations


def _outline(value: Any) -> Any:
    """Of a tensor, only its type counts, and whether each axis is empty, single, odd or even."""
    if isinstance(value, torch.Tensor):
        return value.dtype, tuple((min(size, 2), size % 2) for size in value.shape)
    if isinstance(value, list | tuple):
        return tuple(map(_outline, value))
    return value


def _geometry(name: str, given: Mapping[str, Any], result: Any) -> Iterator[Any]:
    is_resampling = name.startswith(("upsample", "_upsample", "adaptive", "_adaptive"))
    if not (is_resampling or name == "convolution" or "kernel_size" in given):
        return
    before = next(iter(given.values())).shape[2:]
    after = (result[0] if isinstance(result, tuple) else result).shape[2:]
    for axis, (size, new_size) in enumerate(zip(before, after, strict=False)):
        if "adaptive" in name:
            yield new_size, (size == new_size) if size % new_size == 0 else f"uneven from {size}"
        elif is_resampling and size == 1:
            yield "one value is repeated"
        elif is_resampling:
            small, large = sorted((size, new_size))
            factor = round(large / small)
            yield size < new_size, factor, large - factor * small
        else:
            yield _windows(given, axis, size, new_size)


def _windows(given: Mapping[str, Any], axis: int, size: int, count: int) -> tuple[Any, ...]:
    """Return whether the kernel fits the axis, what the last window leaves over, and the taps that meet data."""

    def along(values: Any) -> int:
        return int(values if isinstance(values, int) else values[min(axis, len(values) - 1)])

    kernel = along(given["weight"].shape[2:] if "weight" in given else given["kernel_size"])
    if given.get("transposed"):
        return (size >= kernel,)
    stride = along(given["stride"] or kernel)
    padding = along(given["padding"])
    dilation = along(given.get("dilation", 1))
    left_over = (size + 2 * padding - dilation * (kernel - 1) - 1) % stride
    starts = range(-padding, count * stride - padding, stride)
    taps = {tap for tap, start in itertools.product(range(kernel), starts) if 0 <= start + tap * dilation < size}
    return size >= kernel, left_over, taps
