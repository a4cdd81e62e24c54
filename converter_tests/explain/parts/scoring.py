"""What the search for a quantized file measures: each layer's share of the work, and how far a file is from good."""

import contextlib
import inspect
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...compare import metrics
from ...core.artifact import Artifact
from ...core.errors import UsageError
from ...core.recording import is_model_code, source_line
from ...core.result import Result
from ...core.sample import Sample
from ...core.trace import Operator, Trace
from ...model.evaluation import Half
from ...model.flat import to_numpy
from ...model.subject import Subject
from ...targets.graph import Graph
from ...targets.layer_names import OWN, layers_of
from ...targets.toolchain import Toolchain
from ...targets.wiring import connect
from ...verdict.answers import FileFails, paired
from ...verdict.budget import standards_for
from ...verdict.evidence import Evidence
from ...verdict.measuring import Views, measure_tasks
from ...verdict.noise import PART_LOST, WRONG_GAIN, WRONG_OFFSET
from ..part import Part
from . import modules

# The layers of a float file, as `keep_float` names them, with how much each computes.


@dataclass(frozen=True)
class FileLayer:
    name: str
    ops: tuple[str, ...]
    share: float  # of the file's multiply-adds


def find_layers(evidence: Evidence) -> list[FileLayer]:
    """`evidence` is that of the float file."""
    (trace,) = evidence.traces([0])
    names = layers_of(evidence.subject.model.get(), evidence.subject.samples[0].inputs, trace.operators)
    counts = [_multiply_adds(operator, trace, evidence.graph) for operator in trace.operators]
    layers = []
    for name in dict.fromkeys(names):
        places = [place for place, own in enumerate(names) if own == name]
        ops = tuple(dict.fromkeys(trace.operators[place].op for place in places))
        layers.append(FileLayer(name, ops, sum(counts[place] for place in places) / max(sum(counts), 1)))
    return layers


def _multiply_adds(operator: Operator, trace: Trace, graph: Graph) -> float:
    kind = operator.op.upper().replace("_", "")
    values = [trace.values.get(key) for key in (*operator.inputs[:1], *operator.outputs[:1])]
    if len(operator.inputs) < 2 or values[-1] is None:
        return 0
    weights = graph.tensors[operator.inputs[1]]
    if "CONV" in kind and weights.is_stored and weights.shape:
        return float(values[-1].size * weights.size / weights.shape[-1 if "DEPTHWISE" in kind else 0])
    if kind in ("FULLYCONNECTED", "GEMM", "MATMUL", "BATCHMATMUL") and values[0] is not None:
        return float(values[-1].size * values[0].shape[-1])
    return 0


def source_of(subject: Subject, layer: str) -> str:
    """Return the line that calls a layer, or the first of the `forward` that it is."""
    flat = subject.model.get()
    with contextlib.suppress(Exception):  # a saved program has no source
        if layer.rpartition(".")[2] != OWN:
            return modules.capture(flat, subject.samples[0].inputs, Part(layer)).caller
        forward = type(flat.model.get_submodule(layer.rpartition(".")[0])).forward
        code = inspect.unwrap(forward).__code__
        return source_line(code.co_filename, code.co_firstlineno) if is_model_code(code.co_filename) else ""
    return ""


# How far a quantized file is from good enough, on the half of the inputs that the search may use.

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
        assert subject.evaluation is not None
        self._subject = subject
        self._evaluation = replace(subject.evaluation, half=Half.FIRST)
        self._tools = tools
        self._views: Views = {}
        self._samples = [
            (number, sample) for number, sample, _ in itertools.islice(paired(evidence, self._evaluation), _MOST)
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
        answered = [(*numbered, actual) for numbered, actual in zip(self._samples, outputs, strict=True)]
        try:
            tasks = measure_tasks(self._subject, self._evaluation, answered, self._views)
        except FileFails:
            return FAILED
        excesses = [0.0]
        losses = [0.0]
        for measured in tasks:
            excesses.append(1.0 + len(measured.metric.kept.lost()) if measured.metric.kept.lost() else 0.0)
            for measure in measured.metric.measures():
                losses.append(np.nan_to_num(measure.loss.value))
                goal = _MARGIN * self._max_loss
                excesses.append(losses[-1] / max(goal, 1e-9) if measured.decides(self._criteria) else 0.0)
        noises = self._noises(outputs)
        excesses += [noise * 10 ** (budget / 20) / _MARGIN for noise, budget in zip(noises, self._budgets, strict=True)]
        return Score(float(max(excesses)), float(max(losses)), max(noises))

    def _noises(self, outputs: Sequence[Sequence[np.ndarray]]) -> list[float]:
        noises = []
        for place in range(len(self._subject.names)):
            expected = [sample.expected[place] for _, sample in self._samples]
            actual = [one[place] for one in outputs]
            is_comparable = metrics.is_float(expected[0]) and place not in self._evaluation.unordered
            noises.append(10 ** (-metrics.snr(expected, actual) / 20) if is_comparable else 0.0)
        return noises
