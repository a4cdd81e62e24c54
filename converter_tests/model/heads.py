"""A detector's raw heads: what its last layers give, before anchors, a grid or NMS make boxes of it.

Published files often end there, and leave the decoding to the app. `survey` lists the places at which a file could end,
`end_at` makes the model end at some of them, and `Decoding` is the rest of the model.
"""

import contextlib
import copy
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ..core.case import Head, ResultPlace
from ..core.errors import CaseError
from ..core.recording import CodeLine, Marks, Operation, dense_tensors, record, running_line
from .evaluation import Decoder
from .flat import Flat, Tensors, to_numpy

_WITH_WEIGHTS = ("convolution", "addmm", "mm", "bmm", "native_batch_norm")  # even if those are held as buffers
_ARITHMETIC = ("add", "sub", "rsub", "mul", "div", "addcmul")
_PER_CHANNEL = 4  # the most values of a constant for the colours of a picture, or the sides of a box
_INPUT = -1  # marks beside those of the layers, which are their numbers
_DECODED = -2


def _watch(see: Callable[[ResultPlace, torch.Tensor], object], wanted: Collection[ResultPlace] = ()) -> Any:
    """Return a mode that shows the results at these places, or else all results.

    It watches torch functions, whose results have gradients, and which stay the same when a check runs other kernels.
    """
    names = {place.operator for place in wanted}
    counts: Counter[tuple[CodeLine | None, str]] = Counter()

    def observe(operation: Operation, result: Any) -> None:
        if (wanted and operation.name not in names) or not dense_tensors(result):
            return
        key = running_line(Flat.nested), operation.name
        counts[key] += 1
        for item, tensor in enumerate(dense_tensors(result)):
            place = ResultPlace(*key, counts[key], item)
            if place in wanted or not wanted:
                see(place, tensor)

    return record(observe, functions=True)


class _Ended(BaseException):
    """The model has all its heads. Unlike `StopRecording`, no check that is watching raises it too."""


@dataclass
class Survey:
    last_layers: dict[int, int] = field(default_factory=dict)  # those that feed no other, with their results' sizes
    raw: dict[ResultPlace, frozenset[int]] = field(default_factory=dict)  # each undecoded result, with its last layers
    decoding: list[CodeLine | None] = field(default_factory=list)  # the lines that apply anchors or NMS to those


def survey(flat: Flat, inputs: Tensors) -> Survey:
    found = Survey()
    numbers = itertools.count()
    sources = Marks[int]()  # the latest layers that a tensor comes from
    learned = Marks[str]()
    learned.put([weight for weight in flat.parameters() if _has_fractions(weight)], ["learned"])
    decoding: list[tuple[CodeLine | None, frozenset[int]]] = []

    def observe(operation: Operation, result: Any) -> None:
        results = dense_tensors(result)
        marks = sources.of(operation.operands)
        constants = [tensor for tensor in operation.operands if not sources.of(tensor)]
        if not (marks and results):
            learned.propagate(operation, result)
            return
        if learned.of(constants) or (operation.name in _WITH_WEIGHTS and any(map(_has_fractions, constants))):
            found.last_layers = {layer: size for layer, size in found.last_layers.items() if layer not in marks}
            number = next(numbers)
            marks = frozenset([number])
            found.last_layers[number] = results[0].numel()
        elif operation.name == "nms" or (operation.name in _ARITHMETIC and any(map(_varies_by_position, constants))):
            marks |= {_DECODED}
            decoding.append((running_line(Flat.nested), marks))
        sources.put(result, marks)

    def note(place: ResultPlace, tensor: torch.Tensor) -> None:
        found.raw[place] = sources.of(tensor)

    copies = [tensor.clone() for tensor in inputs]
    sources.put(copies, [_INPUT])
    with torch.no_grad(), flat.called(), record(observe), _watch(note):
        flat.nested(*copies)
    last = frozenset(found.last_layers)
    found.raw = {place: marks & last for place, marks in found.raw.items() if marks & last and _DECODED not in marks}
    found.decoding = [line for line, marks in decoding if marks & last]
    return found


def _varies_by_position(constant: torch.Tensor) -> bool:
    """Anchors and grids do. A mask has only two values."""
    return constant.numel() > _PER_CHANNEL and len(constant.unique()) > 2


def _has_fractions(tensor: torch.Tensor) -> bool:
    """Weights that are whole numbers were not learned: YOLO's DFL convolution only counts its bins."""
    return tensor.is_floating_point() and bool(tensor.detach().frac().any())


def values_at(flat: Flat, inputs: Tensors, places: Collection[ResultPlace]) -> dict[ResultPlace, np.ndarray]:
    values = {}

    def keep(place: ResultPlace, tensor: torch.Tensor) -> None:
        if tensor.is_floating_point():
            values[place] = to_numpy(tensor)

    flat.evaluate(inputs, mode=lambda: _watch(keep, places))
    return values


def end_at(flat: Flat, heads: Sequence[Head]) -> None:
    """From now on, the model stops once it has its heads, and returns those."""
    flat.around = functools.partial(_up_to, heads)
    flat.output_names = ()


def _up_to(heads: Sequence[Head], call: Callable[[], Any]) -> dict[str, torch.Tensor]:
    wanted = {head.place for head in heads}
    values = {}

    def keep(place: ResultPlace, tensor: torch.Tensor) -> None:
        values[place] = tensor.clone()
        if len(values) == len(wanted):
            raise _Ended

    with contextlib.suppress(_Ended), _watch(keep, wanted):
        call()
        raise CaseError("on this input, the model does not reach the place at which the file ends")
    return {head.name: values[head.place] for head in heads}


class Decoding:
    """The rest of the model, as a function of its heads: it runs on any input, with their values put in."""

    def __init__(self, flat: Flat, inputs: Tensors, heads: Sequence[Head], then: Decoder | None = None) -> None:
        """`then` is the user's own decoding of the model's outputs."""
        self._whole = copy.copy(flat)
        self._inputs = inputs
        self._places = [head.place for head in heads]
        self._then = then

    @property
    def names(self) -> tuple[str, ...]:
        """Those of what it returns, once it has been called."""
        return self._then.names if self._then else self._whole.output_names

    def __call__(self, heads: Sequence[np.ndarray]) -> list[np.ndarray]:
        values = dict(zip(self._places, heads, strict=True))

        def put(place: ResultPlace, tensor: torch.Tensor) -> None:
            tensor.copy_(torch.tensor(values[place]))

        outputs = self._whole.evaluate(self._inputs, mode=lambda: _watch(put, values))
        return self._then(outputs) if self._then else outputs
