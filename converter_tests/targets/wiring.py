"""Which of a file's tensors is which of the model's, and in what layout."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from ..core.errors import CaseError, UsageError, some
from ..core.files import natural_key
from ..core.result import TensorInfo
from .backend import Runner
from .layout import NCHW, NHWC, from_file, shape_in, to_file

if TYPE_CHECKING:
    import numpy as np


@dataclass(frozen=True)
class Session:
    """A file in its runtime, on the file's own terms: its order of tensors, and its layouts."""

    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    run: Callable[[Mapping[int, Any]], Sequence[Any]]  # from inputs by position
    order_is_declared: bool = True  # False where converters are known to shuffle it
    reset: Callable[[], None] = lambda: None
    symbols: Mapping[tuple[int, int], str] = field(default_factory=dict)  # of dynamic axes, by input and axis


@dataclass(frozen=True)
class Wire:
    position: int | None  # in the file; None for an input that the converter dropped as unused
    layout: str = ""


def in_order(layouts: Sequence[str]) -> list[Wire]:
    return [Wire(position, layout) for position, layout in enumerate(layouts)]


def by_name(names: Sequence[str], tensors: Sequence[TensorInfo], layouts: Sequence[str]) -> list[Wire]:
    positions = {tensor.name: position for position, tensor in enumerate(tensors)}
    return [Wire(positions.get(name), layout) for name, layout in zip(names, layouts, strict=True)]


def connect(session: Session, inputs: Sequence[Wire], outputs: Sequence[Wire]) -> Runner:
    fed = [wire for wire in inputs if wire.position is not None]
    if sorted(wire.position or 0 for wire in fed) != list(range(len(session.inputs))):
        names = some(tensor.name for tensor in session.inputs)
        raise CaseError(f"the file's inputs ({names}) are not the model's {len(inputs)}")
    if len(outputs) != len(session.outputs):
        outputs = in_order([""] * len(session.outputs))  # the comparison reports the count
    elif any(wire.position is None for wire in outputs):
        raise CaseError(f"the file's outputs have unexpected names: {some(tensor.name for tensor in session.outputs)}")

    def run(arrays: Sequence[np.ndarray]) -> list[Any]:
        pairs = zip(inputs, arrays, strict=True)
        feed = {wire.position: to_file(array, wire.layout) for wire, array in pairs if wire.position is not None}
        results = session.run({place: _as_held(array, session.inputs[place]) for place, array in feed.items()})
        return [from_file(results[wire.position or 0], wire.layout) for wire in outputs]

    return Runner(
        run,
        tuple(replace(session.inputs[wire.position or 0], layout=wire.layout) for wire in fed),
        tuple(replace(session.outputs[wire.position or 0], layout=wire.layout) for wire in outputs),
        session.reset,
        tuple(position for position, wire in enumerate(inputs) if wire.position is None),
    )


def _as_held(array: np.ndarray, tensor: TensorInfo) -> np.ndarray:
    """A format without complex numbers holds them as pairs along one more axis."""
    if array.dtype.kind == "c" and tensor.dtype.startswith("float"):
        return array[..., None].copy().view(array.real.dtype)
    return array


def _fits(shape: Sequence[int], tensor: TensorInfo) -> bool:
    return len(shape) == len(tensor.shape) and all(b in (a, -1) for a, b in zip(shape, tensor.shape, strict=True))


def _layouts(shape: Sequence[int], tensor: TensorInfo) -> list[str]:
    """The layouts in which a tensor of the model could be this one of the file."""
    candidates = [NCHW, NHWC] if len(shape) == 4 else [""]
    fitting = [layout for layout in candidates if _fits(shape_in(layout, shape), tensor)]
    return fitting[:1] if len(shape) == 4 and set(shape[1:]) == {1} else fitting


def _bare(name: str) -> str:
    return re.sub(r"^serving_default_|:0$", "", name)


def infer(
    side: str,
    ours: Sequence[tuple[str, Sequence[int]]],
    theirs: Sequence[TensorInfo],
    order: Sequence[str],
    layout: str,
    order_is_declared: bool,
) -> list[Wire]:
    """Wire up a file from an unknown converter. `side` is input or output. Values are never consulted."""
    if side == "input" and len(theirs) < len(ours) and (kept := kept_inputs(ours, theirs)):
        found = iter(infer(side, [ours[index] for index in kept], theirs, order, layout, order_is_declared))
        return [next(found) if index in kept else Wire(None) for index in range(len(ours))]
    if len(ours) != len(theirs):
        if side == "output":
            return []
        raise UsageError(
            f"the model has {len(ours)} inputs, but the file has {len(theirs)}: {some(t.name for t in theirs)}"
        )
    wires = []
    for (name, shape), position in zip(ours, _pair(side, ours, theirs, order, order_is_declared), strict=True):
        tensor = theirs[position]
        fitting = _layouts(shape, tensor)
        if len(fitting) > 1 and not layout:
            raise UsageError(
                f"{side} {name} of shape {tuple(shape)} fits the file's {tensor.shape} both as NCHW and as NHWC. "
                "Say which with --layout nchw or --layout nhwc (or INPUTS,OUTPUTS where they differ)."
            )
        if not fitting and side == "input":
            raise UsageError(
                f"input {name} has shape {tuple(shape)}, but the file's {tensor.name} takes {tensor.shape}. "
                "Give the size that it was converted at with --input-shape, in PyTorch's layout."
            )
        wires.append(Wire(position, layout if len(fitting) > 1 else "".join(fitting)))
    return wires


def kept_inputs(ours: Sequence[tuple[str, Sequence[int]]], theirs: Sequence[TensorInfo]) -> list[int]:
    """Which of the model's inputs a file with fewer has, where names or shapes leave no doubt."""
    by_name = [[i for i, (name, _) in enumerate(ours) if name == _bare(tensor.name)] for tensor in theirs]
    by_shape = [[i for i, (_, shape) in enumerate(ours) if _layouts(shape, tensor)] for tensor in theirs]
    for candidates in (by_name, by_shape):
        if all(len(one) == 1 for one in candidates) and len({one[0] for one in candidates}) == len(theirs):
            return sorted(one[0] for one in candidates)
    return []


def _pair(
    side: str,
    ours: Sequence[tuple[str, Sequence[int]]],
    theirs: Sequence[TensorInfo],
    order: Sequence[str],
    order_is_declared: bool,
) -> list[int]:
    names = [tensor.name for tensor in theirs]
    declared = list(range(len(theirs)))
    if order:
        wanted = [names.index(word) if word in names else int(word) if word.isdecimal() else -1 for word in order]
        if sorted(wanted) != declared:
            raise UsageError(f"--{side}-order must list each of the file's {side}s once: {', '.join(names)}")
        return wanted
    bare = [_bare(name) for name in names]
    if len(ours) == 1 or sorted(bare) == sorted(name for name, _ in ours):
        return [0] if len(ours) == 1 else [bare.index(name) for name, _ in ours]
    numbers = [re.fullmatch(r"(?:args|inputs?|outputs?)_?(\d+)", name) for name in bare]
    first = min((int(number[1]) for number in numbers if number), default=0)
    if first <= 1 and sorted(int(number[1]) - first for number in numbers if number) == declared:
        return sorted(declared, key=lambda position: natural_key(bare[position]))
    possible = [[position for position in declared if _layouts(shape, theirs[position])] for _, shape in ours]
    if all(len(one) == 1 for one in possible) and sorted(one[0] for one in possible) == declared:
        return [one[0] for one in possible]
    if order_is_declared:
        return declared
    raise UsageError(
        f"neither names nor shapes say which of the file's {side}s is which of the model's "
        f"({', '.join(name for name, _ in ours)}). List the file's in the model's order, by name or position: "
        f"--{side}-order {','.join(map(str, declared))} if that is {', '.join(names)}"
    )
