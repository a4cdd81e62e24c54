"""Scores for each position of a sequence: perplexity and top-1.

Without labels, PyTorch's probability of each token stands for the chance that it is the true one.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from ..compare import metrics
from ..core.errors import UsageError
from ..inputs.generate import padded_positions
from ..model.evaluation import Task
from .canvas import Canvas
from .metric import Answer, KeptClasses, Means, Measure, Sides, measure

_LEAST = -80.0  # a logarithm of a probability, so that no single token makes a mean infinite


class Tokens:
    def __init__(self, task: Task, first: Sequence[Answer], input_names: Sequence[str]) -> None:
        self._place = task.places[0]
        self._has_labels = task.labels is not None
        self._input_names = input_names
        self._are_logits = not all(metrics.are_shares(answer.expected[self._place]) for answer in first)
        self._vocabulary = first[0].expected[self._place].shape[-1]
        self._takes_tokens = not all(map(metrics.is_float, first[0].inputs))  # only then is perplexity the known one
        self._expected_nats, self._true_nats = Means(), Means()  # cross-entropies
        self._expected_top, self._true_top = Means(), Means()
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
        likely = own.exp()
        best, chosen = own.argmax(1, keepdim=True), found.argmax(1, keepdim=True)
        kept, taken = likely.gather(1, best), likely.gather(1, chosen)
        self.kept.add(best.numpy().ravel(), (best != chosen).numpy().ravel(), (kept - taken)[best != chosen].numpy())
        own_nats, found_nats = (-float((likely * side).sum()) for side in (own, found))
        self._expected_nats.add(own_nats, found_nats, len(own))
        self._expected_top.add(float(kept.sum()), float(taken.sum()), len(own))
        if self._has_labels:
            wanted = torch.from_numpy(targets[counted]).long()[:, None]
            own_nats, found_nats = (-float(side.gather(1, wanted).sum()) for side in (own, found))
            self._true_nats.add(own_nats, found_nats, len(own))
            self._true_top.add(int((best == wanted).sum()), int((chosen == wanted).sum()), len(own))
        return (found_nats - own_nats) / max(len(own), 1)

    def measures(self) -> list[Measure]:
        inputs = self._expected_nats.inputs
        on_labels = _perplexities(self._true_nats) if self._has_labels else None
        perplexity = measure("perplexity", inputs, _perplexities(self._expected_nats), on_labels, lower_is_better=True)
        top = measure("top-1", inputs, self._expected_top, self._true_top if self._has_labels else None)
        is_chance = self._has_labels and perplexity.pytorch >= self._vocabulary
        both = [replace(perplexity, is_chance=is_chance), top]
        return both if self._takes_tokens else both[::-1]

    def show(self, answer: Answer, outputs: Sequence[np.ndarray], canvas: Canvas) -> str:
        # The tokens themselves would spell out the user's text in results.json.
        same = outputs[self._place].argmax(-1) == answer.expected[self._place].argmax(-1)
        counted = same.ravel()[self._counted(answer)]
        return f"{counted.sum()} of {counted.size} top tokens are PyTorch's"


def _perplexities(nats: Means) -> Sides:
    def sides(without: int | None) -> tuple[float, float]:
        pytorch, converted = nats(without)
        return math.exp(pytorch), math.exp(converted)

    return sides
