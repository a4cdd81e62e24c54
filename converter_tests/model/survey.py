"""What a model asks of a converter at one input size: each operator that it calls, and how that is configured.

The model runs on the meta device, which works out shapes and computes nothing.
"""

import copy
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from .rounding.operators import arguments_of, name_of

_SIZES = ("size", "shape", "output_size", "start", "end", "split_size", "split_sizes", "HxW")  # among arguments


@dataclass(frozen=True)
class Configuration:
    """One call of an operator, without the sizes that make no difference to how it is converted or computed."""

    operator: str
    arguments: tuple[Any, ...]
    results: Any
    geometry: tuple[Any, ...]  # how its windows or samples meet each spatial axis


def weightless(model: nn.Module) -> nn.Module:
    """Return a copy whose tensors have only shapes. Nothing that a call leaves in it reaches the model."""
    empty: dict[int, Any] = {id(buffer): buffer.to("meta") for buffer in model.buffers()}
    empty.update({id(one): nn.Parameter(one.to("meta"), requires_grad=False) for one in model.parameters()})
    return copy.deepcopy(model, empty)


def survey(model: nn.Module, shapes: Sequence[Sequence[int]], keywords: Mapping[str, Any]) -> list[Configuration]:
    """Call a `weightless` model on float inputs. It raises if the model refuses them, or reads a tensor's values."""
    inputs = [torch.empty(shape, device="meta") for shape in shapes]
    with torch.no_grad(), torch.device("meta"), _Recorder() as recorder:
        model(*inputs, **keywords)
    return recorder.calls


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Configuration] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(func)
        given = arguments_of(func, args, kwargs or {})
        # PyTorch works out these shapes in Python, step by step, which would be most of a survey's time.
        result: Any
        if name == "native_batch_norm":
            result = (torch.empty(args[0].shape, dtype=args[0].dtype, device="meta"), args[3], args[4])
        elif torch.Tag.pointwise in func.tags and torch.Tag.inplace in func.tags:
            result = args[0]
        else:
            result = func(*args, **(kwargs or {}))
        arguments = tuple(_outline(value) for key, value in given.items() if key not in _SIZES)
        self.calls.append(Configuration(name, arguments, _outline(result), tuple(_geometry(name, given, result))))
        return result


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
