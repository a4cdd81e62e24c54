"""For a quantized file without its float file: are its weights PyTorch's, or has some layer the wrong scales?

Such a fault can be smaller than the noise of a sound file, so the outputs' budget does not show it. Each of the file's
weights is found among PyTorch's, channel by channel and up to a factor. A factor that no batch normalisation explains
may still be one that a converter rightly folded in. So PyTorch is given that factor too. If it then agrees better with
the file, the factor is the file's fault. So is one too small to show, if it varies by channel and has no source.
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
from ..flat import Flat, Mode, Tensors, to_numpy
from ..subject import Subject
from .findings import Findings

_ROWS = 16  # enough to tell one layer from another
_SLIGHT = 0.001  # a factor that is nearer to 1, or within the rounding of the weights, is no factor
_BIAS = 0.125  # of a step, by which a quantizer that clips the largest values may shrink the average one
_TRIED = 24  # layers, each for a few passes through the model
_CERTAIN = 3.0  # standard errors
_ENLARGED = 0.25  # of its effect is enough for a factor that enlarges, since later layers clip it too
_PIECES = 32  # that the outputs are cut into, to estimate that error
_PATTERN = 8  # channels, whose factors do not resemble another tensor by chance

Batch = Sequence[Sequence[np.ndarray]]  # the outputs for each input


@dataclass
class _Layer:
    name: str
    weight: torch.Tensor
    axis: int  # of its output channels
    folded: np.ndarray | None = None  # the factors of the batch normalisation that follows it
    last: tuple[torch.Tensor, ...] = ()  # the parameters that together scale its output, after that normalisation
    limits: tuple[float, float] = (-math.inf, math.inf)  # of that output

    @property
    def shape(self) -> tuple[int, int]:
        return self.weight.shape[self.axis], self.weight.numel() // self.weight.shape[self.axis]

    def rows(self, count: int | None = None) -> np.ndarray:
        return to_numpy(self.weight.movedim(self.axis, 0)[:count].flatten(1).float())


class _Watcher(TorchFunctionMode):
    """Finds each weight's bias, the batch normalisation that follows its layer, and the range of their result."""

    def __init__(self, layers: Iterable[_Layer]) -> None:
        super().__init__()
        self._by_weight = defaultdict(list)
        for layer in layers:
            self._by_weight[id(layer.weight)].append(layer)
        self._last: tuple[Any, list[_Layer]] = None, []
        self.multipliers: list[torch.Tensor] = []  # whatever has one value for each channel, and so might be folded

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, kwargs = func(*args, **(kwargs or {})), kwargs or {}
        given = (one for one in (*args, *kwargs.values()) if isinstance(one, torch.Tensor))
        self.multipliers += [one for one in given if one.ndim and one.numel() == max(one.shape) >= _PATTERN]
        if func is functional.batch_norm and args[0] is self._last[0] and args[2] is not None:
            gain, shift, layers = kwargs.get("weight"), kwargs.get("bias"), self._last[1]
            for layer in layers:
                layer.folded = to_numpy(((1 if gain is None else gain) / (args[2] + kwargs["eps"]).sqrt()).abs())
                layer.last = () if gain is None or shift is None else (gain, shift)
        elif len(args) > 1 and (layers := self._by_weight.get(id(args[1]), [])) and isinstance(result, torch.Tensor):
            self._last = result, layers
            for layer in layers:
                layer.last = (layer.weight, *(one for one in args[2:3] if isinstance(one, torch.Tensor)))
        else:
            return result
        for layer in layers:
            layer.limits = float(result.min()), float(result.max())
        return result


class _Clipping(TorchFunctionMode):
    """Keeps a layer's output within its usual range, as a file with quantized activations does."""

    def __init__(self, layer: _Layer) -> None:
        super().__init__()
        self._layer = layer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        uses = any(one is self._layer.last[0] for one in (*args[1:], *(kwargs or {}).values()))
        return result.clamp(*self._layer.limits) if uses and isinstance(result, torch.Tensor) else result


@dataclass(frozen=True)
class _Suspect:
    size: float  # of the difference, against the weights
    factors: np.ndarray
    layer: _Layer

    def __str__(self) -> str:
        odd = self.factors[self.factors != 1]
        times = " to ".join(dict.fromkeys(f"{pick(odd):.{2 if self.size > 0.02 else 3}f}" for pick in (np.min, np.max)))
        return f"layer {self.layer.name} has weights {times} times PyTorch's"

    def is_unlike(self, multipliers: Iterable[torch.Tensor]) -> bool:
        """Whether its factors differ from channel to channel, in a way that nothing in the model does."""
        if len(self.factors) < _PATTERN or min((self.factors > 1).sum(), (self.factors < 1).sum()) < 2:
            return False
        rows = (
            np.log(np.abs(to_numpy(one).ravel()) + 1e-30) for one in multipliers if one.numel() == len(self.factors)
        )
        own = np.log(self.factors + 1e-30)
        return not any(abs(metrics.cosine(own - own.mean(), row - row.mean())) > 0.8 for row in rows)


def rescaled_weights(
    stored: Iterable[StoredWeights], rebuild: Callable[[], Flat], subject: Subject, actual: Batch, found: Findings
) -> None:
    model, by_shape = rebuild(), defaultdict(list)
    # Each weight is listed twice, since its output channels may lie along its first axis or its second.
    named = [(name, one) for name, one in model.model.named_parameters() if one.ndim > 1 and one.numel()]
    layers = [_Layer(name.removesuffix(".weight"), weight, axis) for name, weight in named for axis in (0, 1)]
    watcher = _Watcher(layers)
    model.evaluate(subject.samples[0], mode=lambda: watcher)
    for layer in layers:
        by_shape[layer.shape].append(layer)
    suspects, unmatched, count = [], [], 0
    for weights in stored:
        answers = [_unexplained(weights, one) for one in by_shape[weights.rows.shape] if _is_same(weights, one)]
        best = min(answers, key=lambda answer: answer.size, default=None)
        count += 1
        if best is None:
            unmatched.append(weights.operator.module)
        elif best.size:
            suspects.append(best)
    if unmatched:
        names = some(unmatched, 3)
        found.unchecked.append(
            f"the weights of {len(unmatched)} of {count} layers, which are not like any of PyTorch's: {names}"
        )

    suspects.sort(key=lambda suspect: -suspect.size)
    undecided = [suspect.layer.name for suspect in suspects[_TRIED:]]
    for suspect in suspects[:_TRIED]:
        shares = list(_shares(suspect, model, subject, actual))
        print(f"{suspect}; the share of that in the outputs, with its error: {shares}")
        enough = _ENLARGED if np.median(suspect.factors) > 1.1 else 0.5
        if any(share > max(enough, _CERTAIN * error) for share, error in shares):
            found.faults.append(f"{suspect}, and the outputs show it")
        elif all(1 - share > _CERTAIN * error for share, error in shares):
            continue  # the converter folded it in
        elif len(suspects) == 1 and not unmatched and suspect.is_unlike(watcher.multipliers):
            found.faults.append(f"{suspect}, which nothing in the model or in the file's other weights explains")
        else:
            undecided.append(suspect.layer.name)
    if undecided:
        found.unchecked.append(f"why the weights of {some(undecided, 3)} are PyTorch's times a factor")


def _lengths(rows: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))


def _is_same(weights: StoredWeights, layer: _Layer) -> bool:
    """Up to rounding, a factor for each row, and the order within a row, which depends on the layout."""
    held, own = (np.sort(np.abs(rows), axis=1) for rows in (weights.rows[:_ROWS], layer.rows(_ROWS)))
    factors = np.einsum("ij,ij->i", held, own) / np.maximum(np.square(_lengths(own)), 1e-60)
    allowed = weights.step[:_ROWS] + 1e-3 * held[:, -1]
    return bool((np.abs(held - factors[:, None] * own).max(axis=1) <= allowed).all())


def _unexplained(weights: StoredWeights, layer: _Layer) -> _Suspect:
    """How far the file's rows are from the length that they should have. Its size is 0 if they have it."""
    held, own = _lengths(weights.rows), _lengths(layer.rows())
    step, width = weights.step.astype(np.float64), weights.rows.shape[1]
    # Rounding moves a length by chance, and also adds its own noise to it. A row of a few steps says nothing.
    rounding = np.where(held > 2 * step * math.sqrt(width), 1.5 * step + width * step**2 / (12 * held + 1e-300), np.inf)
    answers = []
    for folded in (1.0, *([layer.folded] if layer.folded is not None and len(layer.folded) == len(own) else [])):
        wanted = own * folded
        off = (np.abs(held - wanted) > rounding + _SLIGHT * wanted) & (wanted > 0)
        if _has_common_factor(held, wanted, step, width):
            off = (held > 0) & (wanted > 0)
        size = math.sqrt(metrics.power([(held - wanted)[off]]) / (metrics.power([wanted]) or 1))
        factors = np.where(off, held / np.where(off, wanted, 1), 1.0)
        answers.append(_Suspect(size if size > _SLIGHT else 0.0, factors, layer))
    return min(answers, key=lambda answer: answer.size)


def _has_common_factor(held: np.ndarray, wanted: np.ndarray, step: np.ndarray, width: int) -> bool:
    """Return whether the rows are too long or too short together. With few bits, one row alone may not show it."""
    usable = (held > 0) & (wanted > 0)
    if not usable.any():
        return False
    held, wanted, step = held[usable], wanted[usable], step[usable]
    chance = 1.5 * step / math.sqrt(len(held))
    noise = width * step**2 / (12 * held)
    bias = _BIAS * step * math.sqrt(width)
    return bool(abs(np.median(held / wanted) - 1) > np.median((chance + noise + bias) / wanted) + _SLIGHT)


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


def _shares(suspect: _Suspect, model: Flat, subject: Subject, actual: Batch) -> Iterator[tuple[float, float]]:
    """How much of the factors' effect on PyTorch's outputs the file has too, and the standard error of that.

    A wrong scale applies to the weights alone where activations are floats. Where they are quantized it applies to the
    bias too, and the result may be clipped. Each of those is tried.
    """
    samples, expected, layer = subject.samples[: subject.ordinary], subject.expected[: subject.ordinary], suspect.layer
    ways: list[tuple[Sequence[torch.Tensor], Mode]] = [((layer.weight,), contextlib.nullcontext)]
    if layer.last:
        ways += [(layer.last, contextlib.nullcontext), (layer.last, lambda: _Clipping(layer))]
    for tensors, mode in ways:
        # Clipping has a little effect of its own, which is not the factors'.
        before = expected if mode is contextlib.nullcontext else _outputs(model, samples, mode)
        with _scaled(tensors, layer.axis, suspect.factors):
            changed = _outputs(model, samples, mode)
        after, start, noise = (_deviations(expected, outputs, actual) for outputs in (changed, before, actual))
        effect = after - start
        if not (total := float(effect @ effect)):
            yield 0.0, math.inf
            continue
        share = float(effect @ noise) / total
        pieces = [piece.sum() for piece in np.array_split(effect * (noise - share * effect), _PIECES)]
        yield share, max(math.sqrt(np.square(pieces).sum()) / total, 1e-9)


def _outputs(model: Flat, samples: Sequence[Tensors], mode: Mode) -> Batch:
    return model.evaluate_calls(samples, mode) if model.state else [model.evaluate(one, mode=mode) for one in samples]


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
