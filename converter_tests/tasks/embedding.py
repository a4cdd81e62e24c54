"""Embeddings: whether each input keeps its nearest neighbour among the others."""

from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from ..compare import metrics
from ..inputs.generate import padded_positions
from ..model.evaluation import Task
from .canvas import Canvas
from .metric import Answer, KeptClasses, Means, Measure, measure

FEWEST = 8  # inputs. Among fewer, a neighbour means nothing
_BLOCK = 128  # inputs whose neighbours are found at a time


class Embeddings:
    def __init__(self, task: Task, input_names: Sequence[str]) -> None:
        self._place = task.places[0]
        self._has_labels = task.labels is not None
        self._input_names = input_names
        self._sides: tuple[list[np.ndarray], list[np.ndarray]] = [], []
        self._identities: list[Hashable] = []
        self.kept = KeptClasses()

    def _vector(self, answer: Answer, outputs: Sequence[np.ndarray]) -> np.ndarray:
        """A sequence stands for the mean of its positions, as in a sentence encoder."""
        output = outputs[self._place].astype(np.float32)
        if output.ndim == 3:
            padded = padded_positions(self._input_names, answer.inputs)
            is_padded = padded is not None and padded.shape == output.shape[:2]
            output = output[~padded] if is_padded and padded is not None else output[0]
            output = output.mean(axis=0)
        return np.asarray(output.ravel() / max(float(np.linalg.norm(output)), 1e-30))

    def add(self, answer: Answer) -> float:
        own, found = self._vector(answer, answer.expected), self._vector(answer, answer.actual)
        self._sides[0].append(own)
        self._sides[1].append(found)
        self._identities.append(frozenset(answer.truth or ()))
        return 1 - float(own @ found)

    def _neighbours(self) -> Iterator[tuple[int, np.ndarray, int]]:
        """Yield each input's number, its likeness to every input in PyTorch, and its nearest one in the file."""
        own, found = map(np.stack, self._sides)
        for start in range(0, len(own), _BLOCK):
            blocks = [side[start : start + _BLOCK] @ side.T for side in (own, found)]
            for number, (likeness, converted) in enumerate(zip(*blocks, strict=True), start):
                likeness[number] = converted[number] = -np.inf
                yield number, likeness, int(converted.argmax())

    def measures(self) -> list[Measure]:
        expected, right = Means(), Means()
        for number, likeness, chosen in self._neighbours():
            identity = self._identities[number]
            right.add(self._identities[likeness.argmax()] == identity, self._identities[chosen] == identity)
            # A neighbour that is nearly as close as PyTorch's is nearly as good. A typical stranger is worth nothing.
            lead = likeness.max() - np.median(likeness)
            if 0 < lead < np.inf:
                expected.add(1, max(1 - (likeness.max() - likeness[chosen]) / lead, 0))
            else:
                expected.add(0, 0, count=0)
        return [measure("recall@1", expected.inputs, expected, right if self._has_labels else None)]

    def show(self, answer: Answer, outputs: Sequence[np.ndarray], canvas: Canvas) -> str:
        cosine = metrics.cosine(self._vector(answer, answer.expected), self._vector(answer, outputs))
        return f"cosine similarity {cosine:.3f}"
