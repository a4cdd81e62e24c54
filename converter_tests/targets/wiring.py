"""Calls an open file as the model is called: with PyTorch's order, layouts and types, and with real numbers."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ..core.artifact import NCHW, NHWC, Artifact, Port, TensorInfo
from ..core.errors import CannotHold, CaseError, some
from .interface import OpenFile

if TYPE_CHECKING:
    from ..core.artifact import GpuUse, Saturating

# The ranks that may be channels last. Shapes are matched with the first, and then with the second.
LAYOUT_RANKS = ((4,), (3, 4, 5))


class TooManyRows(CaseError):
    """A file of fixed sizes says that an input exceeds them."""

    def __init__(self, needed: int, outputs: list[np.ndarray]) -> None:
        super().__init__(f"an input has more rows than the file has room for: give the option max_rows={needed}")
        self.needed = needed
        self.outputs = outputs  # as an app would read them, with no rows


@dataclass(frozen=True)
class Runner:
    run: Callable[[Any], Any]  # from a list of the model's inputs to a list of its outputs
    inputs: tuple[TensorInfo, ...] = ()
    outputs: tuple[TensorInfo, ...] = ()
    reset: Callable[[], None] = lambda: None
    lacks: tuple[int, ...] = ()  # the positions of the model's inputs that the file does not have
    as_held: Callable[[Any], dict[str, np.ndarray]] = lambda arrays: {}  # the inputs as the file takes them
    gpu: "GpuUse | None" = None
    saturating: "Saturating | None" = None
    read: Callable[[Mapping[str, Any]], list[np.ndarray]] = lambda results: []  # the model's outputs, from the file's


def connect(file: OpenFile, artifact: Artifact) -> Runner:
    if not file.outputs:
        return _connect_in_order(file, artifact)
    inputs = _find(artifact.inputs, file.inputs, artifact.in_order)
    if inputs is None:
        names = some(tensor.name for tensor in file.inputs)
        raise CaseError(f"the file's inputs ({names}) are not the model's {len(artifact.inputs)}")
    outputs = tuple(tensor for tensor in file.outputs if tensor.name not in artifact.spare_outputs)
    if len(outputs) == len(artifact.outputs):  # if their number is wrong, the comparison says so
        found = _find(artifact.outputs, outputs, artifact.in_order)
        if found is None:
            raise CaseError(f"the file's outputs have unexpected names: {some(tensor.name for tensor in outputs)}")
        outputs = _with_counts(artifact.outputs, tuple(filter(None, found)))

    def as_held(arrays: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        return {tensor.name: as_in_file(array, tensor) for tensor, array in zip(inputs, arrays, strict=True) if tensor}

    def read(results: Mapping[str, Any]) -> list[np.ndarray]:
        return _trimmed([as_in_model(np.asarray(results[one.name]), one) for one in outputs], artifact.outputs)

    def run(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        return read(file.run(as_held(arrays)))

    lacks = tuple(position for position, tensor in enumerate(inputs) if tensor is None)
    held = tuple(filter(None, inputs))
    return Runner(run, held, outputs, file.reset, lacks, as_held, file.gpu, file.saturating, read)


def _connect_in_order(file: OpenFile, artifact: Artifact) -> Runner:
    def run(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        pairs = zip(artifact.inputs, arrays, strict=True)
        results = list(file.run({port.name: to_file(array, port.layout) for port, array in pairs}).values())
        if len(results) != len(artifact.outputs):
            return results
        outputs = [from_file(array, port.layout) for port, array in zip(artifact.outputs, results, strict=True)]
        return _trimmed(outputs, artifact.outputs)

    return Runner(run, reset=file.reset)


def _with_counts(ports: Sequence[Port], tensors: Sequence[TensorInfo]) -> tuple[TensorInfo, ...]:
    """Return the file's outputs with what an app must know to leave out their padding."""
    names = {port.name: tensor.name for port, tensor in zip(ports, tensors, strict=True)}
    described = []
    for port, tensor in zip(ports, tensors, strict=True):
        if port.is_count:
            tensor = replace(tensor, is_count=True, model_name="", model_dtype="")
        elif port.count:
            axis = shape_in(port.layout, range(len(port.shape))).index(port.row_axis)
            tensor = replace(tensor, count=names[port.count], row_axis=axis)
        described.append(tensor)
    return tuple(described)


def _trimmed(arrays: list[np.ndarray], ports: Sequence[Port]) -> list[np.ndarray]:
    """Return the model's own outputs, each with as many rows as its count says."""
    if len(arrays) != len(ports):
        return arrays
    pairs = list(zip(ports, arrays, strict=True))
    counts = {port.name: int(array.item()) for port, array in pairs if port.is_count}
    outputs = []
    for port, array in pairs:
        if port.count:
            if counts[port.count] > array.shape[port.row_axis]:
                raise CaseError(f"the file counts {counts[port.count]} rows in {port.name}, of shape {array.shape}")
            array = array.take(range(counts[port.count]), port.row_axis)
        if not port.is_count:
            outputs.append(array)
    if min(counts.values(), default=0) < 0:
        raise TooManyRows(-min(counts.values()), outputs)
    return outputs


def _find(ports: Sequence[Port], tensors: Sequence[TensorInfo], in_order: bool) -> list[TensorInfo | None] | None:
    """For each port, the file's tensor if it has one. None if they cannot be paired."""
    by_name = {tensor.name: tensor for tensor in tensors}
    if by_name.keys() <= {port.name_in_file for port in ports}:
        found = [by_name.get(port.name_in_file) for port in ports]
    elif in_order and (kept := kept_ports(ports, tensors)):
        found = [tensors[kept.index(position)] if position in kept else None for position in range(len(ports))]
    else:
        return None
    return [tensor and _standing_for(port, tensor) for tensor, port in zip(found, ports, strict=True)]


def _standing_for(port: Port, tensor: TensorInfo) -> TensorInfo:
    other_type = port.dtype if tensor.dtype and tensor.dtype != port.dtype else ""
    return replace(tensor, layout=port.layout, model_name=port.name, model_dtype=other_type)


def kept_ports(ports: Sequence[Port], tensors: Sequence[TensorInfo]) -> list[int]:
    """The positions of the ports that a file has. If it has fewer, names or shapes must leave no doubt."""
    if len(tensors) >= len(ports):
        return list(range(len(ports))) if len(tensors) == len(ports) else []
    by_name = [[i for i, port in enumerate(ports) if port.name == bare_name(tensor)] for tensor in tensors]
    by_shape = [
        [[i for i, port in enumerate(ports) if fitting_layouts(port, tensor, ranks)] for tensor in tensors]
        for ranks in LAYOUT_RANKS
    ]
    for candidates in (by_name, *by_shape):
        if all(len(one) == 1 for one in candidates) and len({one[0] for one in candidates}) == len(tensors):
            return sorted(one[0] for one in candidates)
    return []


def bare_name(tensor: TensorInfo) -> str:
    return re.sub(r"^serving_default_|:0$", "", tensor.name)


def fitting_layouts(port: Port, tensor: TensorInfo, ranks: Sequence[int] = LAYOUT_RANKS[-1]) -> list[str]:
    """The layouts in which the port could be this tensor of the file. Only tensors of `ranks` may be channels last."""
    if len(port.shape) != len(tensor.shape):
        return []
    fitting = [
        layout
        for layout in [NCHW if len(port.shape) == 4 else "", *([NHWC] if len(port.shape) in ranks else [])]
        if takes_shape(tensor, shape_in(layout, port.shape))
    ]
    return fitting[:1] if set(port.shape[1:]) == {1} else fitting


def takes_shape(tensor: TensorInfo, shape: Sequence[int]) -> bool:
    pairs = zip(shape, tensor.shape, strict=False)
    fits = all(size <= held if tensor.is_bounded else held in (size, -1) for size, held in pairs)
    return fits and len(shape) == len(tensor.shape)


def shape_in(layout: str, shape: Sequence[int]) -> tuple[int, ...]:
    return (shape[0], *shape[2:], shape[1]) if layout == NHWC and len(shape) > 2 else tuple(shape)


def to_file(array: np.ndarray, layout: str) -> np.ndarray:
    return np.moveaxis(array, 1, -1).copy() if layout == NHWC and array.ndim > 2 else array


def from_file(array: np.ndarray, layout: str) -> np.ndarray:
    return np.moveaxis(array, -1, 1) if layout == NHWC and array.ndim > 2 else array


def as_in_model(array: np.ndarray, tensor: TensorInfo) -> np.ndarray:
    # Integers of the model's own are compared as they are. An output without a port has no type in the model.
    if tensor.scale is not None and ("float" in tensor.model_dtype or not tensor.model_name):
        array = np.asarray((array.astype(np.float32) - (tensor.zero_point or 0)) * np.float32(tensor.scale))
    return from_file(array, tensor.layout)


def as_in_file(array: np.ndarray, tensor: TensorInfo) -> np.ndarray:
    array = to_file(array, tensor.layout)
    if array.dtype.kind == "c" and tensor.dtype.startswith("float"):
        # A format without complex numbers holds them as pairs along one more axis.
        array = array[..., None].copy().view(array.real.dtype)
    if tensor.dtype in ("", "bfloat16"):
        return array  # the runtime itself applies a type that numpy lacks
    if tensor.scale is not None and array.dtype.kind == "f":
        limits = np.iinfo(tensor.dtype)
        steps = np.rint(array / tensor.scale) + (tensor.zero_point or 0)
        return np.asarray(steps.clip(limits.min, limits.max).astype(tensor.dtype))
    # Converters narrow 64-bit inputs. That is fine as long as the values survive.
    cast = array.astype(tensor.dtype, copy=False)
    if cast.dtype.kind not in "fc" and not np.array_equal(cast, array):
        problem = f"the file's input {tensor.name} is {tensor.dtype}, too narrow for these {array.dtype} values"
        if array.dtype.kind == "f":
            problem += (
                ", and has no scale. If the file scales it with operators of its own, wrap the model in a module that "
                f"takes {tensor.dtype} too"
            )
        raise CannotHold(problem)
    return cast
