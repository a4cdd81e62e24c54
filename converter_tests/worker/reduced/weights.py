"""For a quantized file without its float file: are its weights PyTorch's, or has some layer the wrong scales?

Such a fault can be smaller than the noise of a sound file, so the outputs' budget does not show it. Each of the file's
weights is found among PyTorch's, channel by channel and up to a factor. A factor that no batch normalisation explains
may still be one that a converter rightly folded in. So PyTorch is given that factor too. If it then agrees better with
the file, the factor is the file's fault.
"""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ...compare import metrics
from ...core.errors import some
from ...core.trace import StoredWeights
from ..flat import Flat, to_numpy
from ..subject import Subject
from .findings import Findings

_ROWS = 16  # enough to tell one layer from another
_SLIGHT = 0.003  # a factor that is nearer to 1, or within the rounding of the weights, is no factor
_TRIED = 24  # layers, each for a few passes through the model
_CERTAIN = 3.0  # standard errors
_CLIPPED = 0.2  # of its effect is enough for a factor that enlarges, since the file's ranges clip most of that
_PIECES = 32  # that the outputs are cut into, to estimate that error

Batch = Sequence[Sequence[np.ndarray]]  # the outputs for each input


@dataclass
class _Layer:
    name: str
    weight: torch.Tensor
    axis: int  # of its output channels
    folded: np.ndarray | None = None  # the factors of the batch normalisation that follows it
    last: tuple[torch.Tensor, ...] = ()  # the parameters that together scale its output, after that normalisation

    @property
    def shape(self) -> tuple[int, int]:
        return self.weight.shape[self.axis], self.weight.numel() // self.weight.shape[self.axis]

    def rows(self, count: int | None = None) -> np.ndarray:
        return to_numpy(self.weight.movedim(self.axis, 0)[:count].flatten(1).float())


class _Watcher(TorchFunctionMode):
    """Finds each weight's bias, and the batch normalisation that reads its layer's output."""

    def __init__(self, layers: Iterable[_Layer]) -> None:
        super().__init__()
        self._by_weight = defaultdict(list)
        for layer in layers:
            self._by_weight[id(layer.weight)].append(layer)
        self._last: tuple[Any, list[_Layer]] = None, []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, kwargs = func(*args, **(kwargs or {})), kwargs or {}
        if func is functional.batch_norm and args[0] is self._last[0] and args[2] is not None:
            gain, shift = kwargs.get("weight"), kwargs.get("bias")
            for layer in self._last[1]:
                layer.folded = to_numpy(((1 if gain is None else gain) / (args[2] + kwargs["eps"]).sqrt()).abs())
                layer.last = () if gain is None or shift is None else (gain, shift)
        elif len(args) > 1 and (layers := self._by_weight.get(id(args[1]))):
            self._last = result, layers
            for layer in layers:
                layer.last = (layer.weight, args[2]) if args[2:] and isinstance(args[2], torch.Tensor) else ()
        return result


def rescaled_weights(
    stored: Iterable[StoredWeights],
    rebuild: Callable[[], Flat],
    subject: Subject,
    actual: Batch,
    found: Findings,
) -> None:
    model, by_shape = rebuild(), defaultdict(list)
    for layer in _layers_of(model, subject):
        by_shape[layer.shape].append(layer)
    suspects, unmatched, count = [], 0, 0
    for weights in stored:
        answers = [(*_unexplained(weights, one), one) for one in by_shape[weights.rows.shape] if _is_same(weights, one)]
        best = min(answers, key=lambda answer: answer[0], default=None)
        count, unmatched = count + 1, unmatched + (best is None)
        if best and best[0]:
            suspects.append(best)
    if unmatched:
        found.unchecked.append(f"the weights of {unmatched} of {count} layers, which are not like any of PyTorch's")

    suspects.sort(key=lambda suspect: -suspect[0])
    undecided = [layer.name for _, _, layer in suspects[_TRIED:]]
    for _, factors, layer in suspects[:_TRIED]:
        share, error = max(_shares(layer, factors, model, subject, actual), key=lambda one: one[0] / one[1])
        print(f"{layer.name}: {share:.2f} +- {error:.2f} of the effect of its weights' factors is in the outputs")
        if share > max(_CLIPPED if np.median(factors) > 1.1 else 0.5, _CERTAIN * error):
            times = " to ".join(dict.fromkeys(f"{pick(factors[factors != 1]):.2f}" for pick in (np.min, np.max)))
            found.faults.append(f"layer {layer.name} has weights {times} times PyTorch's, and the outputs show it")
        elif 1 - share < _CERTAIN * error:
            undecided.append(layer.name)
    if undecided:
        found.unchecked.append(f"why the weights of {some(undecided, 3)} are PyTorch's times a factor")


def _layers_of(model: Flat, subject: Subject) -> list[_Layer]:
    """Each weight twice, since its output channels may lie along its first axis or its second."""
    weights = [(name, one) for name, one in model.model.named_parameters() if one.ndim > 1 and one.numel()]
    layers = [_Layer(name.removesuffix(".weight"), weight, axis) for name, weight in weights for axis in (0, 1)]
    model.evaluate(subject.samples[0], mode=lambda: _Watcher(layers))
    return layers


def _lengths(rows: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))


def _is_same(weights: StoredWeights, layer: _Layer) -> bool:
    """Up to rounding, a factor for each row, and the order within a row, which depends on the layout."""
    held, own = (np.sort(np.abs(rows), axis=1) for rows in (weights.rows[:_ROWS], layer.rows(_ROWS)))
    factors = np.einsum("ij,ij->i", held, own) / np.maximum(np.square(_lengths(own)), 1e-60)
    allowed = weights.step[:_ROWS] + 1e-3 * held[:, -1]
    return bool((np.abs(held - factors[:, None] * own).max(axis=1) <= allowed).all())


def _unexplained(weights: StoredWeights, layer: _Layer) -> tuple[float, np.ndarray]:
    """How far the file's rows are from the length that they should have, or 0, and each row's factor."""
    held, own = _lengths(weights.rows), _lengths(layer.rows())
    step, width = weights.step.astype(np.float64), weights.rows.shape[1]
    # Rounding moves a length by chance, and also adds its own noise to it. A row of a few steps says nothing.
    rounding = np.where(held > 2 * step * math.sqrt(width), 1.5 * step + width * step**2 / (12 * held + 1e-300), np.inf)
    answers = []
    for folded in (1.0, *([layer.folded] if layer.folded is not None and len(layer.folded) == len(own) else [])):
        wanted = own * folded
        off = (np.abs(held - wanted) > rounding + _SLIGHT * wanted) & (wanted > 0)
        size = math.sqrt(metrics.power([(held - wanted)[off]]) / (metrics.power([wanted]) or 1))
        answers.append((size if size > _SLIGHT else 0.0, np.where(off, held / np.where(off, wanted, 1), 1.0)))
    return min(answers, key=lambda answer: answer[0])


@contextlib.contextmanager
def _scaled(tensors: Sequence[torch.Tensor], axis: int, factors: np.ndarray) -> Iterator[None]:
    saved = [tensor.data for tensor in tensors]
    for tensor in tensors:
        along = [-1 if place == axis or tensor.ndim == 1 else 1 for place in range(tensor.ndim)]
        tensor.data = tensor.data * torch.from_numpy(factors).to(tensor.dtype).view(along)
    try:
        yield
    finally:
        for tensor, data in zip(tensors, saved, strict=True):
            tensor.data = data


def _shares(
    layer: _Layer, factors: np.ndarray, model: Flat, subject: Subject, actual: Batch
) -> Iterator[tuple[float, float]]:
    """How much of the factors' effect on PyTorch's outputs the file has too, and the standard error of that.

    A wrong scale may apply to the layer's bias or not, so both are tried.
    """
    samples, expected = subject.samples[: subject.ordinary], subject.expected[: subject.ordinary]
    for tensors in filter(None, ((layer.weight,), layer.last)):
        with _scaled(tensors, layer.axis, factors):
            changed = model.evaluate_calls(samples) if model.state else [model.evaluate(one) for one in samples]
        effect, noise = (_deviations(expected, outputs, actual) for outputs in (changed, actual))
        if not (total := float(effect @ effect)):
            yield 0.0, math.inf
            continue
        share = float(effect @ noise) / total
        pieces = [piece.sum() for piece in np.array_split(effect * (noise - share * effect), _PIECES)]
        yield share, max(math.sqrt(np.square(pieces).sum()) / total, 1e-9)


def _deviations(expected: Batch, outputs: Batch, actual: Batch) -> np.ndarray:
    """How far `outputs` are from PyTorch's floats, in one row. Each output is in units of the file's noise in it."""
    found = [np.zeros(0)]
    for wanted, got, of_file in zip(*(zip(*side, strict=True) for side in (expected, outputs, actual)), strict=False):
        if metrics.kind(wanted[0]) == "float" and (noise := _apart(wanted, of_file)).any():
            found.append(_apart(wanted, got) / math.sqrt(metrics.power([noise]) / noise.size))
    return np.concatenate(found)


def _apart(expected: Sequence[np.ndarray], other: Sequence[np.ndarray]) -> np.ndarray:
    pairs = zip(expected, other, strict=True)
    return np.concatenate([metrics.unmasked(b - a if a.shape == b.shape else a * 0).ravel() for a, b in pairs])
