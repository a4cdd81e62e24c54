"""Whether other values in place of the file's would pass, on the first few ordinary inputs."""

from collections.abc import Sequence

import numpy as np

from ...compare import metrics
from ...compare.output import compare_output
from ...compare.tolerance import usual
from ...core.sample import by_output
from ..evidence import Evidence

Series = Sequence[np.ndarray]  # one output, for each input
_SAMPLES = 4
# In dB, what a change must gain to be the explanation. Many a small error can be nudged into the tolerance by a factor
# that has nothing to do with its cause. In reduced precision the noise stays, so less is asked.
_GAIN = 20
_GAIN_IN_NOISE = 10


class Trial:
    def __init__(self, evidence: Evidence) -> None:
        samples = evidence.subject.ordinary[:_SAMPLES]
        self.count = len(samples)
        self.expected: Sequence[Series] = by_output(samples)
        self.actual: Sequence[Series] = list(zip(*evidence.file.ran[: self.count], strict=True))
        self._budgets = [output.min_snr_db for output in evidence.figures.outputs] or [None] * len(self.expected)
        self._rule = evidence.subject.rule

    def passes(self, index: int, expected: Series, actual: Series) -> bool:
        """Whether `actual` would pass as `expected`, by the rule of that output."""
        if any(one.shape != other.shape for one, other in zip(expected, actual, strict=True)):
            return False
        budget = self._budgets[index]
        if budget is not None and metrics.is_float(expected[0]):
            return metrics.snr(expected, actual) >= budget
        usually = usual(expected)
        pairs = zip(expected, actual, strict=True)
        return not any(compare_output("", *pair, self._rule, usually).defect for pair in pairs)

    def explains(self, index: int, expected: Series, actual: Series) -> bool:
        """Whether it would pass, and is also far closer than the file's own output is to PyTorch's."""
        if not self.passes(index, expected, actual):
            return False
        own_expected = self.expected[index][: len(expected)]
        own_actual = self.actual[index][: len(expected)]
        if not metrics.is_float(expected[0]) or self.passes(index, own_expected, own_actual):
            return True
        is_alike = all(one.shape == other.shape for one, other in zip(own_expected, own_actual, strict=True))
        before = max(metrics.snr(own_expected, own_actual), 0) if is_alike else 0
        gain = _GAIN if self._budgets[index] is None else _GAIN_IN_NOISE
        return metrics.snr(expected, actual) >= min(before + gain, metrics.MAX_DB)

    def explains_all(self, outputs: Sequence[Sequence[np.ndarray]]) -> bool:
        """`outputs` are the file's on other inputs, one for each of the first samples."""
        pairs = zip(self.expected, zip(*outputs, strict=True), strict=True)
        return all(self.explains(index, wanted[: len(found)], found) for index, (wanted, found) in enumerate(pairs))
