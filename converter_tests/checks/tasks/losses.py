"""A trained model still does its job: each output is measured as its task is, on all the user's inputs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ...compare import metrics
from ...core.finding import FindingKind, Severity
from ...core.model_settings import Criteria
from ...core.task import Side, TaskKind, TaskResult, WorstInput
from ...model.exam import ENOUGH, Exam, Task
from ...model.subject import Subject
from ..evidence import Evidence, Figures, Observations
from . import classes, values
from .answers import FileFails, answer_of, first_answers, measurable, paired
from .boxes import Detections
from .embedding import Embeddings
from .judging import Answer, Judge, Measure
from .lines import CLASS_LOST, finding_of
from .masks import Masks
from .pictures import Canvas
from .tokens import Tokens

_WORST = 3  # inputs that are shown, for each task
_PICTURED = 4  # tasks
# Of the further inputs, so many are kept for the budget of noise, with at most so many values between them.
_KEPT_INPUTS = 1000
_KEPT_VALUES = 2**21

FAILS_ON_INPUT = FindingKind("fails-on-input", Severity.FAULT, "{error}")
TOO_FEW_TO_CONFIRM = FindingKind(
    "too-few-to-confirm",
    Severity.BLIND,
    "only {inputs} inputs were left that the search had not used, which could hide a large loss. "
    "Give {needed} or more with --input",
)


@dataclass
class _Sitting:
    """One task, with the inputs on which the file has done worst so far."""

    task: Task
    judge: Judge
    worst: list[tuple[float, Answer]] = field(default_factory=list)

    def add(self, answer: Answer) -> None:
        self.worst.append((self.judge.add(answer), answer))
        self.worst = sorted(self.worst, key=lambda pair: -pair[0])[:_WORST]

    def decides(self, criteria: Criteria) -> bool:
        """A user who has set a rule for an output is not also held to the default one."""
        task = self.task
        has_own_noise = task.kind is TaskKind.VALUES and not task.labels and criteria.has_own_budget(task.name)
        has_own_count = task.labels and isinstance(self.judge, classes.OneClass) and criteria.max_errors is not None
        return criteria.max_loss is not None or not (has_own_noise or has_own_count)

    def shown(self) -> Iterator[WorstInput]:
        for _, answer in self.worst:
            sides = []
            for outputs in (answer.expected, answer.actual):
                canvas = Canvas(answer.image, answer.size)
                words = self.judge.show(answer, outputs, canvas)
                sides.append(Side(words, canvas.encoded()))
            yield WorstInput(answer.words, *sides)


class Sittings:
    """A judge for each of a model's tasks."""

    def __init__(self, subject: Subject, exam: Exam) -> None:
        first = first_answers(subject, exam)
        self._rows = exam.rows
        self.all = [_Sitting(task, _judge(task, first, subject.input_names, exam.class_names)) for task in exam.tasks]

    def add(self, number: int, answer: Answer) -> None:
        for sitting in self.all:
            labels = sitting.task.labels
            for row in (replace(answer, truth=labels.truth(number)) if labels else answer).rows(self._rows):
                sitting.add(row)


def _is_well_formed(evidence: Evidence, exam: Exam) -> bool:
    """The rule for the outputs reports a file whose outputs are malformed on the first inputs."""
    subject = evidence.subject
    try:
        for sample, actual in zip(subject.ordinary, evidence.file.ran, strict=False):
            if list(map(metrics.kind, sample.expected)) != list(map(metrics.kind, actual)):
                return False
            measurable(subject, exam, sample, actual)
    except FileFails:
        return False
    return True


def check_tasks(evidence: Evidence) -> Observations:
    exam = evidence.subject.exam
    if exam is None or not _is_well_formed(evidence, exam):
        return
    sittings = Sittings(evidence.subject, exam)
    kept = _kept_for_the_budget(evidence.subject, exam)
    try:
        for number, sample, actual in paired(evidence, exam):
            sittings.add(number, answer_of(exam, sample, measurable(evidence.subject, exam, sample, actual)))
            if number in kept:
                evidence.further += evidence.padding.left_out([sample], [actual])
    except FileFails as error:
        yield FAILS_ON_INPUT(error=str(error))
        return
    for place, sitting in enumerate(sittings.all):
        yield from _concluded(evidence, exam, sitting, worst=tuple(sitting.shown()) if place < _PICTURED else ())
    if exam.half is not None and not exam.has_enough:
        yield TOO_FEW_TO_CONFIRM(inputs=exam.inputs, needed=2 * math.ceil(ENOUGH / exam.rows))


def _kept_for_the_budget(subject: Subject, exam: Exam) -> set[int]:
    """Return the numbers of further inputs, evenly spread. The first inputs alone may all be of one class."""
    further = [number for number in exam.numbers if number >= exam.held]
    values = sum(output.size for output in subject.samples[0].expected)
    count = min(len(further), _KEPT_INPUTS, _KEPT_VALUES // max(values, 1))
    return {further[-1 - place] for place in np.linspace(0, len(further), count, endpoint=False, dtype=int)}


def _concluded(evidence: Evidence, exam: Exam, sitting: _Sitting, worst: tuple[WorstInput, ...]) -> Observations:
    criteria = evidence.case.criteria
    task = sitting.task
    if task.labels and isinstance(sitting.judge, classes.OneClass):
        yield Figures(recognition=sitting.judge.recognition())
    max_loss = criteria.allowed_loss
    findings = []
    for order, measure in enumerate(sitting.judge.measures()):
        result = _result(task, measure, exam.inputs * exam.rows, worst)
        if not math.isnan(measure.pytorch + measure.converted):
            yield Figures(tasks=(*evidence.figures.tasks, replace(result, worst=()) if order else result))
        findings.append(finding_of(result, measure, max_loss))
    if exam.decides and sitting.decides(criteria):
        yield min(findings, key=lambda finding: list(Severity).index(finding.severity))  # the gravest
    lost = sitting.judge.kept.lost()
    if exam.decides and lost:
        kind = min(lost, key=lambda one: lost[one].chance)
        name = exam.class_names[kind] if 0 <= kind < len(exam.class_names) else f"class {kind}"
        others = f", and it has lost {len(lost) - 1} more" if len(lost) > 1 else ""
        given = lost[kind].given
        yield CLASS_LOST(
            task.name, name=name, given=given, kept=given - lost[kind].lost, others=others, classes=[*lost]
        )


def _judge(task: Task, first: Sequence[Answer], input_names: Sequence[str], class_names: Sequence[str]) -> Judge:
    match task.kind:
        case TaskKind.CLASSES:
            return classes.judge_for(task, first, class_names)
        case TaskKind.BOXES:
            return Detections(task)
        case TaskKind.MASKS:
            return Masks(task, first)
        case TaskKind.EMBEDDING:
            return Embeddings(task, input_names)
        case TaskKind.TOKENS:
            return Tokens(task, first, input_names)
        case TaskKind.VALUES:
            return values.Growth(task, first) if task.labels else values.Errors(task, first)


def _result(task: Task, measure: Measure, inputs: int, worst: tuple[WorstInput, ...]) -> TaskResult:
    def plain(number: float) -> float:
        return 0.0 if math.isnan(number) else float(f"{number:.6g}")

    return TaskResult(
        task.name,
        task.kind,
        measure.metric,
        plain(measure.pytorch),
        plain(measure.converted),
        inputs,
        loss=plain(measure.loss.value),
        least_loss=plain(measure.loss.low),
        most_loss=plain(measure.loss.high),
        labelled=task.labels is not None,
        lower_is_better=measure.lower_is_better,
        chosen=task.chosen,
        worst=worst,
    )
