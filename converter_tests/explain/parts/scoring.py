"""How far a quantized file is from good enough, on the half of the inputs that the search may use."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...checks.evidence import Evidence
from ...checks.reduced.budget import standards_for
from ...checks.reduced.noise import PART_LOST, WRONG_GAIN, WRONG_OFFSET
from ...checks.tasks.answers import FileFails, answer_of, measurable, paired
from ...checks.tasks.losses import Sittings
from ...compare import metrics
from ...core.artifact import Artifact
from ...core.errors import UsageError
from ...core.result import Result
from ...core.sample import Sample
from ...model.exam import Half
from ...model.flat import to_numpy
from ...targets.toolchain import Toolchain
from ...targets.wiring import connect

_MOST = 64  # inputs
_MARGIN = 0.75  # of what a file may lose, so that it still passes on other inputs
_WITHOUT_A_GAIN = 15.0  # dB. An output with so little noise has no gain or offset to speak of
_SYSTEMATIC = (PART_LOST.code, WRONG_GAIN.code, WRONG_OFFSET.code)
_TIE = 0.05  # of a loss for each unit of noise. It ranks the layers that change no answer


@dataclass(frozen=True)
class Score:
    excess: float  # up to 1, the file is good enough
    loss: float  # the largest of its tasks'
    noise: float  # the amplitude in its worst output, against what that varies by

    @property
    def cost(self) -> float:
        return max(self.loss, 0) + _TIE * self.noise


FAILED = Score(math.inf, math.inf, math.inf)


class Scorer:
    def __init__(self, evidence: Evidence, tools: Toolchain, failure: Result) -> None:
        """`evidence` is that of the float file, and `tools` run the quantized ones."""
        subject = evidence.subject
        assert subject.exam is not None
        self._subject = subject
        self._exam = replace(subject.exam, half=Half.FIRST)
        self._tools = tools
        self._samples = [
            (number, sample) for number, sample, _ in itertools.islice(paired(evidence, self._exam), _MOST)
        ]
        criteria = evidence.case.criteria
        self._max_loss = criteria.allowed_loss
        self._budgets = [standard.min_snr for standard in standards_for(subject, criteria, tools).values()]
        for place, name in enumerate(subject.names):
            if any(one.code in _SYSTEMATIC and one.subject == name for one in failure.findings):
                self._budgets[place] = max(self._budgets[place], _WITHOUT_A_GAIN)
        self._criteria = criteria

    @property
    def samples(self) -> list[Sample]:
        return [sample for _, sample in self._samples]

    def score(self, artifact: Artifact) -> Score:
        try:
            with self._tools.open(artifact) as file:
                runner = connect(file, artifact)
                outputs = [runner.run(list(map(to_numpy, sample.inputs))) for _, sample in self._samples]
        except UsageError:
            raise
        except Exception as error:  # not every mix of float and integer operators has kernels
            print(f"that file does not run: {error}")
            return FAILED
        sittings = Sittings(self._subject, self._exam)
        try:
            for (number, sample), actual in zip(self._samples, outputs, strict=True):
                sittings.add(
                    number, answer_of(self._exam, sample, measurable(self._subject, self._exam, sample, actual))
                )
        except FileFails:
            return FAILED
        excesses = [0.0]
        losses = [0.0]
        for sitting in sittings.all:
            excesses.append(1.0 + len(sitting.judge.kept.lost()) if sitting.judge.kept.lost() else 0.0)
            for measure in sitting.judge.measures():
                losses.append(np.nan_to_num(measure.loss.value))
                goal = _MARGIN * measure.lines.in_shares(self._max_loss)[0]
                excesses.append(losses[-1] / max(goal, 1e-9) if sitting.decides(self._criteria) else 0.0)
        noises = self._noises(outputs)
        excesses += [noise * 10 ** (budget / 20) / _MARGIN for noise, budget in zip(noises, self._budgets, strict=True)]
        return Score(float(max(excesses)), float(max(losses)), max(noises))

    def _noises(self, outputs: Sequence[Sequence[np.ndarray]]) -> list[float]:
        noises = []
        for place in range(len(self._subject.names)):
            expected = [sample.expected[place] for _, sample in self._samples]
            actual = [one[place] for one in outputs]
            is_comparable = metrics.is_float(expected[0]) and place not in self._exam.unordered
            noises.append(10 ** (-metrics.snr(expected, actual) / 20) if is_comparable else 0.0)
        return noises
