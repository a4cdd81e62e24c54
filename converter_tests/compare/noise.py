"""The ways in which the noise in a float output is not just noise, whatever the SNR of the whole.

Each check returns the problem in words that follow the output's name, or nothing.
"""

import math
from collections.abc import Sequence

import numpy as np

from ..core.errors import some_inputs
from . import metrics, parts

_GAINS = (0.75, 1.33)  # sound int8 files of deep models shrink their outputs, but not by this much
_CLEAN_GAIN = 0.1  # a smaller error of gain counts if it is most of the noise
_OFFSET = 0.25  # in units of the part that depends on the input
_INDEPENDENT = 16  # neighbouring values err together, so a slice counts as no more independent ones than this
_DESTROYED = 4.0  # dB. Channels differ in size, so a single one is only asked to meet this much of the budget
_LARGE, _INPUT_SLACK = 100, 3.0  # with so many values, one input may fall only so many dB short of the budget
_FIELDS = 100  # of a detection, at most
_IOU = 0.5  # under which a box counts as missed
_ZEROED = 0.05  # of an output's values. A smooth one has under 1% so near to zero
_CHANCE = 1e-3  # of blaming one input or one channel of a file that only just meets its budget


class Noise:
    """One float output on all the inputs. `words` says where each input came from."""

    def __init__(self, expected: Sequence[np.ndarray], actual: Sequence[np.ndarray], words: Sequence[str]) -> None:
        self.words = words
        self.errors = [metrics.errors(e, a) for e, a in zip(expected, actual, strict=True)]
        usable = [metrics.ordinary(np.abs(metrics.wide(e))) for e in expected]
        self.expected = [np.where(where, metrics.wide(e), 0.0) for where, e in zip(usable, expected, strict=True)]
        self.actual = [np.where(where, metrics.wide(a), 0.0) for where, a in zip(usable, actual, strict=True)]
        self.signal, self._varying = (metrics.centred(side, usable) for side in (self.expected, self.actual))
        self._usable, self._sizes = usable, [int(where.sum()) for where in usable]
        self._count = max(sum(self._sizes), 1)
        self._level = metrics.power(self.signal) / self._count  # the mean square of what depends on the input

    def on(self, samples: Sequence[int]) -> str:
        return some_inputs([self.words[sample] for sample in samples])

    def in_parts(self) -> list[tuple[float, str]]:
        """The SNR of each part that has a range of its own, and what to say if that is too low."""
        found = []
        for part, beside in parts.narrow_parts(self.expected):
            signal = metrics.power(metrics.centred(part.of(self.expected), part.of(self._usable)))
            if signal < 1e-8 * metrics.power(part.of(self.expected)):
                continue  # it does not depend on the input
            snr = metrics.decibels(signal, metrics.power(part.of(self.errors)))
            left = len(np.unique(np.concatenate([one.ravel() for one in part.of(self.actual)])))
            state = f"an SNR of {snr:.1f} dB" if left > 4 else f"{'one value' if left == 1 else f'{left} values'} left"
            narrow, wide = (
                max(np.abs(one).max(initial=0) for one in side.of(self.expected)) for side in (part, beside)
            )
            text = f"has lost {part}: {'they have' if len(part.positions) > 1 else 'it has'} {state}"
            if step := parts.grid_step(self.actual):
                text += (
                    f". Values of up to {narrow:.3g} share a scale of {step:.3g} with {beside} (up to {wide:.3g}); "
                    "return them as a separate output, or bring both into one range"
                )
            found.append((snr, text))
        return found

    def small_boxes(self) -> str:
        """The corners of a box can each be close while its size is lost."""
        for axis in parts.shared_axes(self.expected):
            if not (4 <= self.expected[0].shape[axis] <= _FIELDS and self._count >= 32):
                continue
            expected, actual = (parts.by_slice(side, axis)[:4] for side in (self.expected, self.actual))
            used = expected.any(axis=0)  # the rest is padding
            expected, actual = expected[:, used], actual[:, used]
            sizes = expected[2:] - expected[:2]
            if used.sum() < 8 or not (sizes > 0).all() or np.median(sizes) > expected[:2].std() / 2:
                continue
            shared = (np.minimum(expected, actual)[2:] - np.maximum(expected, actual)[:2]).clip(0).prod(axis=0)
            areas = sizes.prod(axis=0) + (actual[2:] - actual[:2]).clip(0).prod(axis=0)
            if (overlap := float(np.median(shared / (areas - shared)))) < _IOU:
                return (
                    f"holds the corners of boxes with sides of about {np.median(sizes):.3g}, whose median IoU with "
                    f"PyTorch's is {overlap:.2f}; decode the boxes outside the file"
                )
        return ""

    def under_a_step(self) -> str:
        """Many values that a coarse scale turns into zeros. Only the model's owner knows whether they matter."""
        step = parts.grid_step(self.actual)
        if not step or all(one.min(initial=0) >= 0 and one.max(initial=0) <= 1 for one in self.expected):
            return ""
        pairs = zip(self.expected, self.actual, strict=True)
        share = sum(int(((e != 0) & (a == 0) & (np.abs(e) < step / 4)).sum()) for e, a in pairs) / self._count
        return (
            f"{share:.0%} of its values are far under its scale of {step:.3g}, and become 0" if share > _ZEROED else ""
        )

    def gain_and_offset(self, meets_budget: bool) -> str:
        """An output that is mostly noise has a low gain too, so there each is named only if it explains the noise."""
        cross = sum(float((s * a).sum()) for s, a in zip(self.signal, self._varying, strict=True))
        gain, noise = cross / (self._level * self._count), metrics.power(self.errors) / self._count
        rest = max(noise - (gain - 1) ** 2 * self._level, 0.0)
        # With few values, noise alone can look like a gain.
        beyond_chance = abs(gain - 1) > 4 * math.sqrt(rest / self._level / max(self._count - 1, 1))
        clean = abs(gain - 1) > _CLEAN_GAIN and self._residual(gain) < noise / 10
        if metrics.power(self._varying) < 1e-9 * self._level * self._count:
            return "does not depend on the input"
        if beyond_chance and (clean or (meets_budget and not _GAINS[0] < gain < _GAINS[1])):
            return f"varies {gain:.2f} times as much as PyTorch's; look for a wrong scale, or a range that clips"
        offset = sum(float((a - e).sum()) for e, a in zip(self.expected, self.actual, strict=True)) / self._count
        size = self._count / len(self.expected)
        large = abs(offset) > (_OFFSET + 0.35 / math.sqrt(size)) * math.sqrt(self._level)
        if large and (meets_budget or offset**2 > noise / 2):
            return (
                f"is off by {offset:+.3g} on average, where it varies by {math.sqrt(self._level):.3g}; "
                "look for a wrong zero point or bias"
            )
        return ""

    def _residual(self, gain: float) -> float:
        pairs = zip(self.signal, self._varying, strict=True)
        return metrics.power(actual - gain * signal for signal, actual in pairs) / self._count

    def by_input(self) -> list[float]:
        """Each input's SNR. A quiet one is judged at the level of the rest."""
        return [
            metrics.decibels(max(metrics.power([signal]), self._level * size), metrics.power([error]))
            for signal, error, size in zip(self.signal, self.errors, self._sizes, strict=True)
        ]

    def wrong_inputs(self, budget: float) -> str:
        ratios, count = self.by_input(), len(self.expected)
        flat = [
            sample
            for sample, (expected, actual) in enumerate(zip(self.expected, self.actual, strict=True))
            if actual.size >= 4 and not np.ptp(actual) and expected.var() > self._level / 10
        ]
        if flat:
            value = self.actual[flat[0]].flat[0] + 0.0  # not -0
            return f"is {value:.3g} throughout for {len(flat)} of {count} inputs: {self.on(flat)}"
        limits = [budget - (_slack(one.size, count) if one.size < _LARGE else _INPUT_SLACK) for one in self.expected]
        if low := sorted(
            (sample for sample in range(count) if ratios[sample] < limits[sample]), key=ratios.__getitem__
        ):
            return (
                f"has an SNR as low as {ratios[low[0]]:.1f} dB for {len(low)} of {count} inputs, far under its budget "
                f"of {budget:g} dB: {self.on(low)}"
            )
        return ""

    def wrong_channels(self, budget: float) -> str:
        for axis in parts.shared_axes(self.expected):
            signal, noise = (np.square(parts.by_slice(side, axis)).mean(axis=1) for side in (self.signal, self.errors))
            actual = parts.by_slice(self.actual, axis)
            limit = min(budget, _DESTROYED) - _slack(actual.shape[1], len(actual))
            stuck = (np.ptp(actual, axis=1) == 0) & (signal > self._level / 2) & (actual.shape[1] >= 6)
            wrong = noise > np.maximum(signal, self._level) * 10 ** (-limit / 10)
            for where, words in ((stuck, "has one value left in"), (wrong, "is more noise than signal in")):
                if where.any():
                    return f"{words} {parts.Slices(axis, tuple(np.flatnonzero(where).tolist()))}"
        return ""


def _slack(values: int, groups: int) -> float:
    """In dB, how far chance raises the noise in the worst of so many groups. It is Laurent and Massart's bound."""
    tail = math.log(groups / _CHANCE) / min(max(values, 1), _INDEPENDENT)
    return 10 * math.log10(1 + 2 * math.sqrt(tail) + 2 * tail)
