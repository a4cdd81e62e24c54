"""Says what is wrong at a place. A cause is named only if PyTorch, changed in that way, agrees with the file there."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import scipy
import torch
from torch.nn import functional

from ...compare import metrics
from ...core.errors import some
from ...core.trace import StoredWeights
from ..hints import preprocessings
from . import nearness
from .nearness import arrangements
from .pairing import Matcher
from .search import Place
from .steps import Role

_NOTHING = "nothing"
_OFFSETS = "each channel is off by a constant, as when a bias is missing or wrong"
_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    _NOTHING: torch.clone,
    "ReLU": functional.relu,
    "ReLU6": functional.relu6,
    "a sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "a hard swish": functional.hardswish,
    "a hard sigmoid": functional.hardsigmoid,
    "SiLU": functional.silu,
    "the exact GELU": functional.gelu,
    "the tanh form of GELU": functools.partial(functional.gelu, approximate="tanh"),
    "a softmax": functools.partial(torch.softmax, dim=-1),
}
_BETTER = 6.0  # dB, that a cause must explain
_PER_CHANNEL = 8  # values, from which a gain and an offset are fitted
_SAME_GAIN = 0.03
_FEW_CHANNELS = 0.25  # of them all
_MOST_CHANNELS = 4096  # among which an order is looked for
_ARRANGEMENTS = 6  # that are tried on a layer's input


class Causes:
    def __init__(self, matcher: Matcher, place: Place, weights: Callable[[], Iterable[StoredWeights]]) -> None:
        self._matcher = matcher
        self._place = place
        self._weights = weights
        self._steps = matcher.replay.steps
        self._number = place.twin.step
        self._last = self._steps[self._number]
        self._weighted = [self._steps[one] for one in place.steps if self._steps[one].role is Role.WEIGHTED]
        self._values = matcher.capture(place.known, [self._number, *self._last.parents])
        self._expected = nearness.without_masks(self._values[self._number]).astype(np.float32)
        self._actual = nearness.without_masks(matcher.values(place.twin)).astype(np.float32)
        self._nans = int(
            (nearness.is_broken(matcher.values(place.twin)) & np.isfinite(self._values[self._number])).sum()
        )
        self._grid = matcher.tensors.grids.get(place.twin.key)
        # Where neither side is cut off, as a fused ReLU or a quantized range cuts.
        self._is_live = np.logical_and(*((x > x.min()) & (x < x.max()) for x in (self._expected, self._actual)))
        is_image = any(step.op == "convolution" for step in self._weighted) or self._expected.ndim > 3
        self._axis = 1 if is_image and self._expected.ndim > 1 else -1  # of the channels

    def of_last_step(self) -> str:
        """Return what is wrong, if it is the place's last step, such as a fused activation, that is to blame."""
        if self._nans:
            return ""
        if not self._place.operators:
            return "the file leaves it out"
        unmasked = metrics.countable(np.abs(self._values[self._number]))
        if unmasked.any() and not unmasked.all() and self._agrees_on(unmasked):
            return "the file does not mask the values that PyTorch masks, or masks them too weakly"
        given = [self._values[parent].ravel() for parent in self._last.parents if parent in self._values]
        if self._last.role is not Role.OTHER or [one.size for one in given] != [self._expected.size]:
            return ""
        other = self._activation_of(given[0].reshape(self._expected.shape))
        if other == _NOTHING:
            return "the file leaves it out"
        return other and f"the file computes {other} in its place"

    def of_layer(self) -> str:
        """Return what is wrong with the place as a whole, or nothing if no known kind of fault fits."""
        if self._nans:
            return f"{self._nans} of its {self._actual.size} values are NaN or infinite, where PyTorch has numbers"
        added = self._activation_of(self._expected)
        if added:
            return f"the file applies {added} to it"
        tests = (self._gain, self._bias, self._channel_order, self._other_input, self._by_channel, self._other_weights)
        return next(filter(None, (test() for test in (*tests, self._only_border))), "")

    def of_weighted_layer(self) -> str:
        """Return what is wrong, if it is of a kind that a quantizer's rounding or clipping does not cause."""
        by_channel = self._by_channel()
        return self._gain() or self._bias() or (by_channel if by_channel == _OFFSETS else "")

    def _fits(self, changed: np.ndarray, where: np.ndarray | None = None) -> bool:
        def agreement(expected: np.ndarray) -> float:
            if where is None:
                return nearness.arithmetic_snr(expected, self._actual, self._grid)
            return nearness.arithmetic_snr(expected[where], self._actual[where], self._grid)

        if where is not None and where.sum() < _PER_CHANNEL:
            return False
        found = agreement(changed)
        return found >= self._place.floor_db and found >= agreement(self._expected) + _BETTER

    def _activation_of(self, values: np.ndarray) -> str:
        tensor = torch.from_numpy(values).float()
        results = {name: function(tensor).numpy() for name, function in _ACTIVATIONS.items()}
        fitting = [name for name, result in results.items() if self._fits(result)]
        return max(fitting, key=lambda name: round(nearness.snr(results[name], self._actual)), default="")

    def _rows(self, values: np.ndarray) -> np.ndarray:
        """Return a row for each channel."""
        values = np.atleast_1d(values)
        return np.moveaxis(values, self._axis, 0).reshape(values.shape[self._axis], -1)

    def _by_row(self, values: np.ndarray) -> np.ndarray:
        """Shape one value for each channel so that it broadcasts against the result."""
        return values.reshape(-1, *[1] * (self._expected.ndim - 2)) if self._axis == 1 else values

    def _gain(self) -> str:
        if not self._actual.any():
            return "the file has only zeros there"
        expected, actual = (side[self._is_live].astype(float) for side in (self._expected, self._actual))
        gain = float(expected @ actual / (expected @ expected + 1e-300))
        return f"its result has a gain of {gain:.4g}" if self._fits(gain * self._expected, self._is_live) else ""

    def _bias(self) -> str:
        bias = self._weighted[0].bias if self._weighted else None
        if bias is None or bias.shape != (len(self._rows(self._expected)),):
            return ""
        without = self._expected - self._by_row(bias.detach().float().numpy())
        return "its bias is missing" if self._fits(without, self._is_live) else ""

    def _by_channel(self) -> str:
        expected, actual, live = map(self._rows, (self._expected, self._actual, self._is_live))
        noise = np.square(np.maximum(np.abs(expected - actual) - (self._grid.step if self._grid else 0), 0)).mean(
            axis=1
        )
        wrong = np.flatnonzero(noise > 0.01 * noise.max())
        is_right = ~np.broadcast_to(self._by_row(np.isin(np.arange(len(noise)), wrong)), self._expected.shape)
        if len(wrong) <= _FEW_CHANNELS * len(noise) and self._fits(np.where(is_right, self._expected, self._actual)):
            if len(wrong) == 1:
                return f"only channel {wrong[0]} of its {len(noise)} differs"
            return f"only channels {some(wrong)} of its {len(noise)} differ"
        varies = [one.sum() >= _PER_CHANNEL and np.ptp(row[one]) > 0 for row, one in zip(expected, live, strict=True)]
        fitted = np.flatnonzero(varies)
        if 2 * len(fitted) < len(live):
            return ""
        lines = np.zeros((len(live), 2))
        lines[fitted] = [_line(expected[row][live[row]], actual[row][live[row]]) for row in fitted]
        changed = self._expected * self._by_row(lines[:, 0]) + self._by_row(lines[:, 1])
        if not self._fits(changed, self._is_live & self._by_row(np.array(varies))):
            return ""
        gains, offsets = lines[fitted].T
        if self._last.role is Role.INPUT and len(gains) <= 4:
            return f"the file multiplies it by {_numbers(gains)} and adds {_numbers(offsets)}"
        low, middle, high = np.quantile(gains, (0.1, 0.5, 0.9))
        if high - low > 4 * _SAME_GAIN * abs(middle):
            return (
                f"each channel has a gain of its own, from {low:.3g} to {high:.3g}, as with wrong scales or statistics"
            )
        if abs(middle - 1) > _SAME_GAIN:
            return f"its weights have a gain of {middle:.3g}"
        return _OFFSETS

    def _channel_order(self) -> str:
        expected, actual = (self._rows(side).astype(float) for side in (self._expected, self._actual))
        if len(expected) > _MOST_CHANNELS or expected.shape[1] < _PER_CHANNEL:
            return ""
        distances = np.square(expected).sum(axis=1) - 2 * actual @ expected.T
        order = np.where(np.diag(distances) <= distances.min(axis=1), np.arange(len(actual)), distances.argmin(axis=1))
        is_moved = order != np.arange(len(order))
        where = np.broadcast_to(self._by_row(is_moved), self._expected.shape)
        reordered = self._expected.take(order, self._axis)
        if is_moved.sum() < 2 or not (self._fits(reordered) and self._fits(reordered, where)):
            return ""
        moved = [f"{theirs} has PyTorch's {own}" for theirs, own in enumerate(order) if theirs != own]
        return f"its channels are swapped: {some(moved, 4)}"

    def _other_input(self) -> str:
        """Run the place again on changed inputs."""
        if self._last.role is Role.INPUT:
            changes = preprocessings(self._expected).items()
            fitting = (words for words, alter in changes if self._fits(alter(self._expected)))
            return next((f"the file does its own preprocessing, and has it {words}" for words in fitting), "")
        sources = {parent for number in self._place.steps for parent in self._steps[number].parents}
        for number in sorted(sources & self._place.known.keys())[:2]:
            for words, value, where in self._changes_of(number):
                changed = self._matcher.capture({**self._place.known, number: value}, [self._number])
                if self._number in changed and self._fits(changed[self._number], where):
                    return words
        return ""

    def _changes_of(self, number: int) -> Iterator[tuple[str, np.ndarray, np.ndarray | None]]:
        """Yield the words for each change of a step's value, the changed value, and where the result must then fit."""
        twin = self._place.known[number]
        value = self._matcher.values(twin)
        if self._steps[number].role is Role.INPUT:
            for words, alter in preprocessings(value).items():
                name = self._steps[number].module
                yield f"other preprocessing: the file works as if `{name}` were {words}", alter(value).copy(), None
        if value.ndim > 2 and self._expected.ndim == value.ndim:
            axes = tuple(range(2, value.ndim))[-2:]
            for shift in filter(any, itertools.product((0, -1, 1), repeat=len(axes))):
                along = " and ".join(f"axis {axis}" for axis, by in zip(axes, shift, strict=True) if by)
                words = f"it reads its input shifted by one place along {along}, as other padding does"
                shifted = scipy.ndimage.shift(value.astype(np.float32), (0,) * axes[0] + shift, order=0)
                yield words, shifted, self._inside()
        held = self._matcher.tensors.values[twin.key]
        for other in [one for one in arrangements(held.shape, value.shape) if one != twin.arrangement][:_ARRANGEMENTS]:
            yield "it reads its input with the axes in another order", other.apply(held, value.shape), None

    def _inside(self) -> np.ndarray:
        """Return where the result is far enough from its borders for padding not to reach."""
        inside = np.zeros(self._expected.shape, bool)
        margins = [min(3, (length - 1) // 2) for length in self._expected.shape[2:]]
        inside[(..., *(slice(margin, -margin or None) for margin in margins))] = True
        return inside

    def _only_border(self) -> str:
        if self._expected.ndim < 3 or self._axis != 1 or self._inside().all():
            return ""
        mended = np.where(self._inside(), self._expected, self._actual)
        is_right_inside = self._fits(mended) and self._agrees_on(self._inside())
        return "only its borders differ, as with other padding" if is_right_inside else ""

    def _agrees_on(self, where: np.ndarray) -> bool:
        return nearness.arithmetic_snr(self._expected[where], self._actual[where], self._grid) >= self._place.floor_db

    def _other_weights(self) -> str:
        """Each channel's weights are compared in sorted order and up to a factor, which a converter may change."""
        stored = [
            one for one in self._weights() if one.operator.outputs in {op.outputs for op in self._place.operators}
        ]
        own = self._weighted[0].weights if self._weighted else None
        if own is None or len(stored) != 1 or len(self._weighted) != 1 or stored[0].rows.shape != own.shape:
            return ""
        before = (self._steps[one] for one in self._place.steps)
        if next(step for step in before if step.role is not Role.MOVES) is not self._weighted[0]:
            return ""  # what comes before the layer may have been folded into its weights
        theirs, ours = (np.sort(rows, axis=1) for rows in (stored[0].rows, own.detach().float().numpy()))
        ours *= np.linalg.norm(theirs, axis=1, keepdims=True) / (np.linalg.norm(ours, axis=1, keepdims=True) + 1e-30)
        apart = np.minimum(np.abs(theirs - ours).max(axis=1), np.abs(theirs + ours[:, ::-1]).max(axis=1))
        differing = int((apart > 1.5 * stored[0].step + 1e-5 * np.abs(theirs).max(axis=1)).sum())
        if 2 * differing < len(apart):
            return ""
        return "the file has other weights there. Is the checkpoint the one that it was made from?"


def _line(x: np.ndarray, y: np.ndarray) -> tuple[float, float]:
    """Return the gain and the offset that take `x` nearest to `y`."""
    centred = x - x.mean(dtype=float)
    gain = float(centred.astype(float) @ y / np.square(centred, dtype=float).sum())
    return gain, float(y.mean(dtype=float) - gain * x.mean(dtype=float))


def _numbers(values: np.ndarray) -> str:
    return ", ".join(dict.fromkeys(f"{round(float(value), 5) + 0.0:.3g}" for value in values))
