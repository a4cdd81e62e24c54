"""From both sides' outputs to each task's loss. `measure_tasks` is the way in."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from ..core.model_settings import Criteria
from ..core.sample import Sample
from ..core.task import Side, TaskKind, WorstInput
from ..model.evaluation import Evaluation, Task
from ..model.subject import Subject
from ..tasks import classes, restoration, values
from ..tasks.boxes import Detections
from ..tasks.canvas import Canvas
from ..tasks.embedding import Embeddings
from ..tasks.keypoints import Keypoints
from ..tasks.masks import Masks
from ..tasks.metric import Answer, Metric
from ..tasks.tokens import Tokens
from .answers import answer_of, first_answers, measurable

_WORST = 3  # inputs that are shown, for each task
_OF_PLAIN_NUMBERS = (TaskKind.VALUES, TaskKind.KEYPOINTS, TaskKind.PICTURE, TaskKind.SOUND)

Views = dict[bytes, Sequence[np.ndarray] | None]  # PyTorch's outputs on the inputs that stand in for labels


@dataclass
class MeasuredTask:
    """One task, with the inputs on which the file has done worst so far."""

    task: Task
    metric: Metric
    worst: list[tuple[float, Answer]] = field(default_factory=list)

    def add(self, answer: Answer) -> None:
        self.worst.append((self.metric.add(answer), answer))
        self.worst = sorted(self.worst, key=lambda pair: -pair[0])[:_WORST]

    def decides(self, criteria: Criteria) -> bool:
        """A user who has set a rule for an output is not also held to the default one."""
        task = self.task
        has_own_noise = task.kind in _OF_PLAIN_NUMBERS and not task.labels and criteria.has_own_budget(task.name)
        has_own_count = task.labels and isinstance(self.metric, classes.OneClass) and criteria.max_errors is not None
        return criteria.max_loss is not None or not (has_own_noise or has_own_count)

    def shown(self) -> Iterator[WorstInput]:
        for _, answer in self.worst:
            sides = []
            for outputs in (answer.expected, answer.actual):
                canvas = Canvas(answer.image, answer.size)
                words = self.metric.show(answer, outputs, canvas)
                sides.append(Side(words, canvas.encoded()))
            yield WorstInput(answer.label, *sides)


def measure_tasks(
    subject: Subject,
    evaluation: Evaluation,
    answered: Iterable[tuple[int, Sample, Sequence[np.ndarray]]],
    views: Views | None = None,
) -> list[MeasuredTask]:
    """Measure a file from each input's number, its sample and the file's outputs. It raises `FileFails`.

    Each task's `metric.measures()` then gives its loss. To measure several files on the same inputs, give every call
    the same dict as `views`, and PyTorch runs only in the first.
    """
    first = first_answers(subject, evaluation)
    tasks = [MeasuredTask(task, _metric_for(task, first, subject, evaluation)) for task in evaluation.tasks]
    for number, sample, actual in answered:
        answer = answer_of(evaluation, sample, measurable(subject, evaluation, sample, actual))
        if not subject.state:  # another call would change what the model remembers
            answer = replace(answer, rerun=_Rerun(subject, evaluation, {} if views is None else views))
        for measured in tasks:
            labels = measured.task.labels
            for row in (replace(answer, truth=labels.truth(number)) if labels else answer).rows(evaluation.rows):
                measured.add(row)
    return tasks


@dataclass(frozen=True)
class _Rerun:
    subject: Subject
    evaluation: Evaluation
    known: Views

    def __call__(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray] | None:
        key = b"".join(hashlib.sha256(one.tobytes()).digest() for one in inputs)
        if key not in self.known:
            self.known[key] = self._outputs(inputs)
        return self.known[key]

    def _outputs(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray] | None:
        model = self.subject.model.get()
        like = self.subject.samples[0].inputs
        try:
            outputs = model.evaluate(tuple(torch.tensor(one).to(own) for one, own in zip(inputs, like, strict=True)))
            return self.evaluation.decode(outputs) if self.evaluation.decode else outputs
        except Exception as error:  # a model may take only whole batches. Its loss then has a wider interval
            print(f"PyTorch cannot run the model on a view of an input: {error}")
            return None


def _metric_for(task: Task, first: Sequence[Answer], subject: Subject, evaluation: Evaluation) -> Metric:
    match task.kind:
        case TaskKind.CLASSES:
            return classes.metric_for(task, first, evaluation.class_names)
        case TaskKind.BOXES:
            return Detections(task, first)
        case TaskKind.MASKS:
            return Masks(task, first)
        case TaskKind.KEYPOINTS:
            return Keypoints(task, first)
        case TaskKind.PICTURE:
            return restoration.Picture(task, first)
        case TaskKind.SOUND:
            return restoration.Sound(task, first)
        case TaskKind.EMBEDDING:
            return Embeddings(task, subject.input_names)
        case TaskKind.TOKENS:
            return Tokens(task, first, subject.input_names)
        case TaskKind.VALUES:
            return values.Growth(task, first) if task.labels else values.Errors(task, first)
