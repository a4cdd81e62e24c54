"""A picture or a sound that the model restores: PSNR or SI-SDR, in dB.

A file's error adds to the model's own, so what it costs depends on how large that is. Without labels, a denoiser shows
it on its own result with the noise put back. A model that enlarges misses about as much detail as it adds.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..compare import metrics
from ..model.evaluation import Task
from .canvas import Canvas
from .metric import Answer, KeptClasses, Means, Measure, loss_of, measure
from .views import resized

_HARDER = 1.35  # a model's true squared error is about this many times what it shows in those ways
_UNCERTAIN = 1.7  # times: how far that may still be from the true one
_ALIKE = 0.5  # the correlation of a restored output with its input
_SAME_UNITS = 1.25  # a smaller gain between the two comes from the restoration itself
_EXACT = 1e-10  # a squared error, against full scale
_SHORTEST = 256  # values of a sound
_FRAME = 4096  # values. A sound with fewer is one frame of a stream
_IDLE = 55.0  # dB. A model that shows so little error has found nothing to restore
_USELESS = {"PSNR": 10.0, "SI-SDR": 0.0}  # dB
# Where a model does not show its own error, that is taken to lie in the range of its field.
_USUAL = {"PSNR": (20.0, 30.0, 40.0), "SI-SDR": (5.0, 12.0, 25.0)}  # dB: of rough, of usual and of exact models


def is_picture(output: np.ndarray) -> bool:
    has_pixels = output.ndim >= 3 and min(output.shape[-2:]) > 7
    return has_pixels and math.prod(output.shape[:-2]) in (1, 3) and metrics.is_float(output)


def is_sound(output: np.ndarray) -> bool:
    return output.size >= _SHORTEST and metrics.is_float(output)


@dataclass(frozen=True)
class RestoredInput:
    """The input that an output restores. In that input's units, the output is `gain * output + offset`."""

    place: int
    gain: float
    offset: float


def _at_size_of(output: np.ndarray, given: np.ndarray) -> np.ndarray | None:
    """Return an input in the output's shape, if it can be one that the output restores."""
    if given.squeeze().shape == output.squeeze().shape:
        return given.reshape(output.shape)
    is_enlarged = given.ndim == output.ndim == 4 and given.shape[:2] == output.shape[:2] and is_picture(output)
    if is_enlarged and output.shape[2] > given.shape[2] and output.shape[3] > given.shape[3]:
        return resized(given, output.shape[2], output.shape[3])
    return None


def source_of(first: Sequence[Answer], outputs: Sequence[np.ndarray]) -> RestoredInput | None:
    """`outputs` holds one output's values on the first inputs."""
    for place, given in enumerate(first[0].inputs):
        if "complex" in (metrics.kind(given), metrics.kind(outputs[0])) or not metrics.is_float(given):
            continue
        fitted = [_at_size_of(output, answer.inputs[place]) for answer, output in zip(first, outputs, strict=True)]
        usable = [one for one in fitted if one is not None]
        if len(usable) < len(fitted):
            continue
        step = 2 * (outputs[0].size // 20_000) + 1
        before, after = (
            np.concatenate([one.ravel()[::step] for one in side], dtype=float) for side in (usable, outputs)
        )
        if (
            np.isfinite([before, after]).all()
            and before.std() * after.std()
            and np.corrcoef(before, after)[0, 1] > _ALIKE
        ):
            gain, offset = np.polyfit(after, before, 1)
            if outputs[0].size > given.size:  # it is the output that has more in it, and not the input
                slope, intercept = np.polyfit(before, after, 1)
                gain, offset = 1 / slope, -intercept / slope
            is_same = 1 / _SAME_UNITS < gain < _SAME_UNITS and abs(offset) < before.std() / 2
            return RestoredInput(place, 1.0, 0.0) if is_same else RestoredInput(place, float(gain), float(offset))
    return None


def levels_of(pictures: Sequence[np.ndarray]) -> tuple[float, float]:
    """Return the values of black and of white."""
    values = np.concatenate([one.ravel()[:: one.size // 10_000 + 1] for one in pictures])
    low, high = np.nanquantile(values, [0.005, 0.995]).tolist()
    usual = ((0.0, 1.0), (-1.0, 1.0), (0.0, 255.0))
    fitting = (ends for ends in usual if ends[0] - 0.2 * ends[1] <= low and ends[1] / 16 < high <= 1.2 * ends[1])
    return next(fitting, (low, max(high, low + 1e-12)))


class _Restoration:
    """An error is a mean square, against the square of the metric's full scale."""

    _name: str

    def __init__(self, task: Task, first: Sequence[Answer]) -> None:
        self._place = task.places[0]
        self._has_labels = task.labels is not None
        self._source = source_of(first, [answer.expected[self._place] for answer in first])
        self._estimates = Means(), Means(), Means()  # with the largest, the likeliest and the least own error
        self._on_labels = Means()
        self._shown = 0
        self.kept = KeptClasses()

    def _error(self, found: np.ndarray, true: np.ndarray) -> float:
        raise NotImplementedError

    def _together(self, own: float, added: float) -> float:
        return own + added

    def _weight(self, true: np.ndarray) -> float:
        return 1.0

    def _own_error(self, answer: Answer) -> float | None:
        if self._source is None:
            return None
        given = answer.inputs[self._source.place]
        own = answer.expected[self._place]
        if given.size == own.size:
            restored = (self._source.gain * own + self._source.offset).reshape(given.shape)
            outputs = answer.with_input(given, restored - (given - restored))  # the noise, with its sign changed
            return None if outputs is None else _HARDER * self._error(outputs[self._place], own)
        plain = resized(given, own.shape[2], own.shape[3], "bicubic")
        return _HARDER * self._error((plain - self._source.offset) / self._source.gain, own)

    def _add(self, means: Means, own: float, found: float, weight: float) -> float:
        pytorch, converted = (-10 * math.log10(max(error, _EXACT)) for error in (own, found))
        means.add(weight * pytorch, weight * converted, weight)
        return pytorch - converted

    def add(self, answer: Answer) -> float:
        own, found = answer.expected[self._place], answer.actual[self._place]
        added = self._error(found, own)
        shown = self._own_error(answer)
        if shown is not None and _error_at(_IDLE) < shown < _error_at(_USELESS[self._name]):
            own_errors = [shown * _UNCERTAIN, shown, shown / _UNCERTAIN]
            self._shown += 1
        else:
            own_errors = list(map(_error_at, _USUAL[self._name]))
        _, worse, _ = (
            self._add(means, error, self._together(error, added), self._weight(own))
            for means, error in zip(self._estimates, own_errors, strict=True)
        )
        if self._has_labels:
            own_error, error = (self._error(output, answer.truth) for output in (own, found))
            worse = self._add(self._on_labels, own_error, error, self._weight(answer.truth))
        return worse

    def _words(self, answer: Answer, output: np.ndarray) -> str:
        error = self._error(output, answer.truth if self._has_labels else answer.expected[self._place])
        if error <= _EXACT:
            return ""
        return f"{-10 * math.log10(error):.1f} dB against {'the label' if self._has_labels else 'PyTorch'}"

    def measures(self) -> list[Measure]:
        rough, likeliest, exact = self._estimates
        inputs = likeliest.inputs
        is_shown = 2 * self._shown > inputs
        if self._has_labels:
            found = measure(self._name, inputs, likeliest if is_shown else self._on_labels, self._on_labels)
            return [replace(found, is_chance=found.pytorch <= _USELESS[self._name])]
        found = measure(self._name, inputs, likeliest, None)
        least, most = (loss_of(means)(None) for means in (rough, exact))
        loss = replace(found.loss, below=found.loss.value - least, above=most - found.loss.value)
        return [Measure(f"estimated {self._name}", *likeliest(), loss) if is_shown else replace(found, loss=loss)]


def _error_at(decibels: float) -> float:
    return float(10 ** (-decibels / 10))


class Picture(_Restoration):
    _name = "PSNR"

    def __init__(self, task: Task, first: Sequence[Answer]) -> None:
        super().__init__(task, first)
        self._black, self._white = levels_of([answer.expected[self._place] for answer in first])

    def _error(self, found: np.ndarray, true: np.ndarray) -> float:
        found, true = (one.astype(float).clip(self._black, self._white) for one in (found, true))
        return float(np.nanmean(np.square(found - true))) / (self._white - self._black) ** 2

    def show(self, answer: Answer, outputs: Sequence[np.ndarray], canvas: Canvas) -> str:
        output = outputs[self._place]
        canvas.paint(output.reshape(-1, *output.shape[-2:]), np.array([self._black, self._white]))
        return self._words(answer, output)


class Sound(_Restoration):
    """Samples or a complex spectrum, whose SI-SDR is nearly that of its samples."""

    _name = "SI-SDR"

    def _error(self, found: np.ndarray, true: np.ndarray) -> float:
        found, true = (np.nan_to_num(metrics.wide(one).ravel()) for one in (found, true))
        if not true.any():
            return 1.0
        signal = abs(np.vdot(true, found)) ** 2 / np.vdot(true, true).real
        return float(min((np.vdot(found, found).real - signal) / signal, 1e5)) if signal else 1e5

    def _together(self, own: float, added: float) -> float:
        return (1 + own) * (1 + added) - 1

    def _weight(self, true: np.ndarray) -> float:
        """Silence has no SI-SDR, and the frames of a stream count by their loudness, as they do within a clip."""
        energy = metrics.power([np.nan_to_num(true)])
        return energy if true.size < _FRAME else float(energy > 0)

    def show(self, answer: Answer, outputs: Sequence[np.ndarray], canvas: Canvas) -> str:
        return self._words(answer, outputs[self._place])
