"""The ways in which the error of a reduced output is not just noise, whatever the SNR of the whole."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..compare import metrics, parts
from ..core.finding import Finding, FindingKind, Severity
from ..core.lazy import Lazy

_GAINS = (0.75, 1.33)  # sound int8 files of deep models shrink their outputs, but not by this much
_CLEAN_GAIN = 0.1  # a smaller error of gain counts if it is most of the noise
_OFFSET = 0.25  # in units of the part that depends on the input
_INDEPENDENT = 16  # neighbouring values err together, so a slice counts as no more independent ones than this
_DESTROYED = 4.0  # dB. Channels differ in size, so a single one is only asked to meet this much of the budget
_LARGE = 100  # values, from which one input's SNR is steady
_INPUT_SLACK = 3.0  # dB, by which it may then fall short of the budget
_LEVELS = 10  # values. Scores that keep no more than these cannot be held to a threshold
_ZEROED = 0.05  # of an output's values. A smooth one has under 1% so near to zero
_CHANCE = 1e-3  # of blaming one input or one channel of a file that only just meets its budget


def _part_lost(subject: str, part: str, snr: float, left: int, sharing: dict[str, Any] | None, **_: object) -> str:
    state = f"an SNR of {snr:.1f} dB"
    if left <= _LEVELS:
        state = "one value left" if left == 1 else f"{left} values left"
    words = f"output '{subject}' has lost {part}, with {state}"
    if sharing:
        words += (
            ". Values of up to {narrow:.3g} share a scale of {step:.3g} with {beside} (up to {wide:.3g}); "
            "return them as a separate output, or bring both into one range"
        ).format(**sharing)
    return words


PART_LOST = FindingKind("part-lost", Severity.FAULT, _part_lost)
SMALL_VALUES = FindingKind(
    "small-values",
    Severity.UNCHECKED,
    "the small values of {subject}: {share:.0%} of its values are far under its scale of {step:.3g}, and become 0",
)
IGNORES_INPUT = FindingKind("ignores-input", Severity.FAULT, "output '{subject}' does not depend on the input")
WRONG_GAIN = FindingKind(
    "wrong-gain",
    Severity.FAULT,
    "output '{subject}' varies {gain:.2f} times as much as PyTorch's; look for a wrong scale, or a range that clips",
)
WRONG_OFFSET = FindingKind(
    "wrong-offset",
    Severity.FAULT,
    "output '{subject}' is off by {offset:+.3g} on average, where it varies by {level:.3g}; "
    "look for a wrong zero point or bias",
)
INPUTS_FLAT = FindingKind(
    "inputs-flat",
    Severity.FAULT,
    "output '{subject}' is {value:.3g} throughout for {count} of {total} inputs: {inputs:;}",
)
INPUTS_NOISY = FindingKind(
    "inputs-noisy",
    Severity.FAULT,
    "output '{subject}' has an SNR as low as {snr:.1f} dB for {count} of {total} inputs, far under its limit of "
    "{budget:g} dB: {inputs:;}",
)
CHANNELS_STUCK = FindingKind("channels-stuck", Severity.FAULT, "output '{subject}' has one value left in {channels}")
CHANNELS_NOISY = FindingKind(
    "channels-noisy", Severity.FAULT, "output '{subject}' is more noise than signal in {channels}"
)


@dataclass(frozen=True)
class NarrowPart:
    snr: float
    lost: Finding  # what to say if that is too low
    is_coarse: bool  # it holds scores, of which too few values are left for any threshold


class Noise:
    """One float output on all the inputs. `words` says where each input came from."""

    def __init__(
        self, name: str, expected: Sequence[np.ndarray], actual: Sequence[np.ndarray], words: Sequence[str]
    ) -> None:
        self._name = name
        self._words = words
        self.errors = Lazy(metrics.errors, expected, actual)
        usable = [metrics.countable(np.abs(metrics.wide(e))) for e in expected]
        self.expected = list(map(metrics.zeroed, expected, usable))
        self.actual = list(map(metrics.zeroed, actual, usable))
        self.signal, self._varying = (metrics.centred(side, usable) for side in (self.expected, self.actual))
        self._usable = usable
        self._sizes = [int(where.sum()) for where in usable]
        self._count = max(sum(self._sizes), 1)
        self.signal_powers = [metrics.power([one]) for one in self.signal]
        self.noise_powers = [metrics.power([one]) for one in self.errors]
        self._level = sum(self.signal_powers) / self._count  # the mean square of what depends on the input

    def on(self, samples: Sequence[int]) -> list[str]:
        return [self._words[sample] for sample in samples]

    def in_parts(self) -> Iterator[NarrowPart]:
        """Yield each part that has a range of its own."""
        for part, beside in parts.narrow_parts(self.expected):
            signal = metrics.power(metrics.centred(part.of(self.expected), part.of(self._usable)))
            if signal < 1e-8 * metrics.power(part.of(self.expected)):
                continue  # it does not depend on the input
            snr = metrics.decibels(signal, metrics.power(part.of(self.errors)))
            left = len(np.unique(np.concatenate([one.ravel() for one in part.of(self.actual)])))
            step = parts.grid_step(self.actual)
            sharing = None
            if step:
                sharing = {"narrow": self._peak(part), "step": step, "beside": str(beside), "wide": self._peak(beside)}
            own = np.unique(np.concatenate([one.ravel() for one in part.of(self.expected)]))
            is_coarse = bool(left <= _LEVELS < len(own) / 4 and 0 <= own[0] < 0.5 < own[-1] <= 1)
            lost = PART_LOST(self._name, part=str(part), snr=snr, left=left, sharing=sharing)
            yield NarrowPart(snr, lost, is_coarse)

    def _peak(self, part: parts.Slices) -> float:
        return float(max(np.abs(one).max(initial=0) for one in part.of(self.expected)))

    def under_a_step(self) -> Finding | None:
        """Many values that a coarse scale turns into zeros. Only the model's owner knows whether they matter."""
        step = parts.grid_step(self.actual)
        if not step or all(one.min(initial=0) >= 0 and one.max(initial=0) <= 1 for one in self.expected):
            return None
        pairs = zip(self.expected, self.actual, strict=True)
        share = sum(int(((e != 0) & (a == 0) & (np.abs(e) < step / 4)).sum()) for e, a in pairs) / self._count
        return SMALL_VALUES(self._name, share=share, step=step) if share > _ZEROED else None

    def gain_or_offset(self, meets_budget: bool) -> Finding | None:
        """An output that is mostly noise has a low gain too, so there each is named only if it explains the noise."""
        cross = sum(float((s * a).sum()) for s, a in zip(self.signal, self._varying, strict=True))
        gain = cross / (self._level * self._count)
        noise = sum(self.noise_powers) / self._count
        rest = max(noise - (gain - 1) ** 2 * self._level, 0.0)
        # With few values, noise alone can look like a gain.
        beyond_chance = abs(gain - 1) > 4 * math.sqrt(rest / self._level / max(self._count - 1, 1))
        clean = abs(gain - 1) > _CLEAN_GAIN and self._residual(gain) < noise / 10
        if metrics.power(self._varying) < 1e-9 * self._level * self._count:
            return IGNORES_INPUT(self._name)
        if beyond_chance and (clean or (meets_budget and not _GAINS[0] < gain < _GAINS[1])):
            return WRONG_GAIN(self._name, gain=gain)
        offset = (
            sum(float((metrics.wide(a) - e).sum()) for e, a in zip(self.expected, self.actual, strict=True))
            / self._count
        )
        size = self._count / len(self.expected)
        large = abs(offset) > (_OFFSET + 0.35 / math.sqrt(size)) * math.sqrt(self._level)
        if large and (meets_budget or offset**2 > noise / 2):
            return WRONG_OFFSET(self._name, offset=offset, level=math.sqrt(self._level))
        return None

    def _residual(self, gain: float) -> float:
        pairs = zip(self.signal, self._varying, strict=True)
        return metrics.power(actual - gain * signal for signal, actual in pairs) / self._count

    def by_input(self) -> list[float]:
        """Each input's SNR. A quiet one is judged at the level of the rest."""
        return [
            metrics.decibels(max(signal, self._level * size), noise)
            for signal, noise, size in zip(self.signal_powers, self.noise_powers, self._sizes, strict=True)
        ]

    def wrong_inputs(self, budget: float, max_loss: float) -> Finding | None:
        ratios = self.by_input()
        count = len(self.expected)
        flat = [
            sample
            for sample, (expected, actual) in enumerate(zip(self.expected, self.actual, strict=True))
            if actual.size >= 4 and not np.ptp(actual) and expected.var(dtype=np.float64) > self._level / 10
        ]
        if flat:
            value = self.actual[flat[0]].flat[0] + 0.0  # not -0
            return INPUTS_FLAT(self._name, value=float(value), count=len(flat), total=count, inputs=self.on(flat))
        limits = [budget - (_slack(one.size, count) if one.size < _LARGE else _INPUT_SLACK) for one in self.expected]
        low = sorted((sample for sample in range(count) if ratios[sample] < limits[sample]), key=ratios.__getitem__)
        if len(low) > max_loss * count:
            snr = ratios[low[0]]
            return INPUTS_NOISY(self._name, snr=snr, count=len(low), total=count, budget=budget, inputs=self.on(low))
        return None

    def wrong_channels(self, budget: float) -> Finding | None:
        for axis in parts.shared_axes(self.expected):
            signal, noise = (parts.SliceFigures.of(side, axis).mean_square for side in (self.signal, self.errors))
            actual = parts.SliceFigures.of(self.actual, axis)
            limit = min(budget, _DESTROYED) - _slack(actual.count, len(signal))
            stuck = (actual.lowest == actual.highest) & (signal > self._level / 2) & (actual.count >= 6)
            wrong = noise > np.maximum(signal, self._level) * 10 ** (-limit / 10)
            for where, kind in ((stuck, CHANNELS_STUCK), (wrong, CHANNELS_NOISY)):
                if where.any():
                    return kind(self._name, channels=str(parts.Slices(axis, tuple(np.flatnonzero(where).tolist()))))
        return None


def _slack(values: int, groups: int) -> float:
    """In dB, how far chance raises the noise in the worst of so many groups. It is Laurent and Massart's bound."""
    tail = math.log(groups / _CHANCE) / min(max(values, 1), _INDEPENDENT)
    return 10 * math.log10(1 + 2 * math.sqrt(tail) + 2 * tail)


# The budget of an output of integers or truth values, such as labels or a mask.

_OF_A_CONSTANT = 0.5  # an integer output may have this share of the errors that the best constant has
_MANY = 32  # integers. With more distinct ones they may be measurements, and so many of one are no accident
_MEASURED = 20.0  # dB. Integers that come this close as numbers are not labels

_DIFFERS = "output '{subject}' differs in {count} of {size} values"
TOO_MANY_DIFFER = FindingKind(
    "integers-differ", Severity.FAULT, _DIFFERS + "; a noise limit of {budget:g} dB allows {share:.2%}"
)
NEAR_A_CONSTANT = FindingKind(
    "near-a-constant", Severity.FAULT, _DIFFERS + ", and a file that ignores its input would differ in only {ignoring}"
)
VALUE_LOST = FindingKind(
    "value-lost", Severity.FAULT, "output '{subject}' has lost the value {values} nearly everywhere that PyTorch has it"
)
INPUTS_BLANK = FindingKind(
    "inputs-blank",
    Severity.FAULT,
    "output '{subject}' is no better than a constant for {count} of {total} inputs: {inputs:;}",
)


def integer_fault(
    name: str,
    expected: Sequence[np.ndarray],
    actual: Sequence[np.ndarray],
    budget: float,
    words: Sequence[str],
    constant: bool,
) -> Finding | None:
    """The arrays are one output's, on each input. With `constant`, PyTorch's do not depend on the input."""
    wrong = [np.asarray(wanted != found) for wanted, found in zip(expected, actual, strict=True)]
    errors = sum(int(one.sum()) for one in wrong)
    pooled = np.concatenate([one.ravel() for one in expected])
    values, counts = np.unique(pooled, return_counts=True)
    are_numbers = len(values) > _MANY and metrics.kind(pooled) == "int"
    if not errors or (are_numbers and metrics.snr(expected, actual) >= max(budget, _MEASURED)):
        return None
    # Faint noise flips the values that lie near a step, and their share goes with its amplitude, not its power.
    share = max(10 ** (-budget / 10), 10 ** (-budget / 20) / 3)
    if errors > share * pooled.size:
        return TOO_MANY_DIFFER(name, count=errors, size=pooled.size, budget=budget, share=share)
    if constant or budget <= 0:
        return None
    ignoring = min(pooled.size - int(counts.max()), _errors_of_the_commonest(expected) or pooled.size)
    if errors > _OF_A_CONSTANT * ignoring:
        return NEAR_A_CONSTANT(name, count=errors, size=pooled.size, ignoring=ignoring)
    kept = np.searchsorted(values, pooled[~np.concatenate([one.ravel() for one in wrong])])
    lost = values[(counts >= _MANY) & (np.bincount(kept, minlength=len(values)) < counts / 10)]
    if len(lost):
        return VALUE_LOST(name, values=lost.tolist())
    commonest = values[np.argmax(counts)]
    unusual = [int((one != commonest).sum()) for one in expected]
    blank = [words[place] for place, one in enumerate(wrong) if _MANY <= unusual[place] <= one.sum()]
    return INPUTS_BLANK(name, count=len(blank), total=len(wrong), inputs=blank) if blank else None


def _errors_of_the_commonest(expected: Sequence[np.ndarray]) -> int | None:
    """Of an output that has, in each place, the value that is commonest there. None if the shapes differ."""
    if len({one.shape for one in expected}) > 1:
        return None
    ordered = np.sort(np.stack(expected), axis=0)
    run = longest = np.ones(ordered.shape[1:], int)
    for before, now in itertools.pairwise(ordered):
        run = np.where(before == now, run + 1, 1)
        longest = np.maximum(longest, run)
    return ordered.size - int(longest.sum())
