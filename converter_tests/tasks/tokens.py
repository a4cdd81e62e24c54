"""Scores for each position of a sequence: perplexity, or without labels how far the distributions have moved."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from ..compare import metrics
from ..compare.intervals import Tally, interval, ratio
from ..core.errors import UsageError
from ..inputs.generate import padded_positions
from ..model.evaluation import Task
from .metric import WITH_LABELS, Answer, KeptClasses, LossLimits, Measure, kept_share
from .pictures import Canvas

# If PyTorch's probabilities are right, the perplexity grows by the exponential of the KL divergence. Noise that blurs
# an overconfident model costs less than that, and can even help it.
_DIVERGENCE = LossLimits(fails=6)
_AGREEMENT = LossLimits(fails=6)
_LEAST = -80.0  # a logarithm of a probability, so that no single token makes a mean infinite


class Tokens:
    def __init__(self, task: Task, first: Sequence[Answer], input_names: Sequence[str]) -> None:
        self._place = task.places[0]
        self._has_labels = task.labels is not None
        self._input_names = input_names
        self._are_logits = not all(metrics.are_shares(answer.expected[self._place]) for answer in first)
        self._vocabulary = first[0].expected[self._place].shape[-1]
        self._nats = Tally()  # the positions, and each side's cross-entropy there
        self._top = Tally()
        self.kept = KeptClasses()

    def _logarithms(self, outputs: Sequence[np.ndarray], counted: np.ndarray) -> torch.Tensor:
        scores = torch.from_numpy(outputs[self._place].reshape(-1, self._vocabulary)[counted]).float()
        return (scores.log_softmax(-1) if self._are_logits else scores.log()).clamp_(min=_LEAST)

    def _counted(self, answer: Answer) -> np.ndarray:
        shape = answer.expected[self._place].shape[:-1]
        padded = padded_positions(self._input_names, answer.inputs)
        return np.ravel(~padded if padded is not None and padded.shape == shape else np.ones(shape, bool))

    def _targets(self, answer: Answer, counted: np.ndarray) -> np.ndarray:
        """Return each position's label, which is negative where it has none."""
        if answer.truth is not None:
            return np.ravel(answer.truth)
        shape = answer.expected[self._place].shape[:-1]
        ids = next((one for one in answer.inputs if one.shape == shape and one.dtype.kind in "iu"), None)
        if ids is None or ids.max() >= self._vocabulary:
            raise UsageError("--labels next needs a language model, which scores the tokens that it takes")
        following = np.roll(np.where(counted.reshape(shape), ids, -1), -1, axis=-1)
        following[..., -1] = -1
        return following.ravel()

    def add(self, answer: Answer) -> float:
        counted = self._counted(answer)
        if self._has_labels:
            targets = self._targets(answer, counted)
            counted &= targets >= 0
        own, found = (self._logarithms(outputs, counted) for outputs in (answer.expected, answer.actual))
        if self._has_labels:
            wanted = torch.from_numpy(targets[counted]).long()[:, None]
            nats = [-float(side.gather(1, wanted).sum()) for side in (own, found)]
        else:
            likely = own.exp()
            nats = [0.0, float((likely * (own - found)).sum())]
            self._top.add([float(likely.gather(1, side.argmax(1, keepdim=True)).sum()) for side in (own, found)])
        best, chosen = own.argmax(1, keepdim=True), found.argmax(1, keepdim=True)
        leads = (own.gather(1, best).exp() - own.gather(1, chosen).exp())[best != chosen]
        self.kept.add(best.numpy().ravel(), (best != chosen).numpy().ravel(), leads.numpy())
        self._nats.add([len(own), *nats])
        return (nats[1] - nats[0]) / max(len(own), 1)

    def _means(self, without: int | None = None) -> tuple[float, float]:
        positions, own, found = self._nats.total(without)
        return ratio(own, positions), ratio(found, positions)

    def measures(self) -> list[Measure]:
        growth = interval(self._nats.inputs, lambda without: math.expm1(np.diff(self._means(without))[0]))
        own, found = self._means()
        if self._has_labels:
            is_chance = own >= math.log(self._vocabulary)
            return [Measure("perplexity", math.exp(own), math.exp(found), growth, WITH_LABELS, True, is_chance)]
        return [
            Measure("KL divergence from PyTorch", 0.0, found, growth, _DIVERGENCE, lower_is_better=True),
            kept_share("weighted top-token agreement", self._top, _AGREEMENT),
        ]

    def show(self, answer: Answer, outputs: Sequence[np.ndarray], canvas: Canvas) -> str:
        # The tokens themselves would spell out the user's text in results.json.
        same = outputs[self._place].argmax(-1) == answer.expected[self._place].argmax(-1)
        counted = same.ravel()[self._counted(answer)]
        return f"{counted.sum()} of {counted.size} top tokens are PyTorch's"
