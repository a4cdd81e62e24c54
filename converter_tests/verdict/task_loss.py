"""A trained model still does its job: each output is measured as its task is, on all the user's inputs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..compare import metrics
from ..core.finding import Finding, FindingKind, Severity
from ..core.model_settings import Criteria
from ..core.task import Chosen, Side, TaskKind, TaskResult, WorstInput, counted
from ..model.evaluation import ENOUGH, Evaluation, Task
from ..model.subject import Subject
from ..tasks import classes, values
from ..tasks.boxes import Detections
from ..tasks.embedding import Embeddings
from ..tasks.masks import Masks
from ..tasks.metric import Answer, Measure, Metric
from ..tasks.pictures import Canvas
from ..tasks.tokens import Tokens
from .answers import FileFails, answer_of, first_answers, measurable, paired
from .evidence import Evidence, Figures, Observations

# From a task's measured loss to its findings: a mismatch, a pass with its limit, or too little to go by.


def _figures(subject: str, task: str, metric: str, pytorch: float, converted: float, inputs: int, **more: Any) -> str:
    on = f"on {counted(inputs)}"
    if more["labelled"]:
        return f"output '{subject}' ({task}): its {metric} goes from {pytorch:.4g} to {converted:.4g} {on}"
    return f"output '{subject}' ({task}): its {metric} is {converted:.3g} {on}"


def _share(loss: float, task: str, labelled: bool, **more: Any) -> str:
    if task == TaskKind.VALUES and not labelled and "relative" not in more["metric"]:
        return f"which is {loss:.1%} of what the output varies by"
    return f"a loss of {loss:.1%}"


def _lost(line: float, max_loss: float, worst: list[str], **data: Any) -> str:
    allowed = f"--max-loss allows {max_loss:.1%}" + ("" if data["labelled"] else f", or {line:.1%} without labels")
    return f"{_figures(**data)}, {_share(**data)}; {allowed}. It is worst {'; '.join(worst[:3])}"


def _in_doubt(**data: Any) -> str:
    if data["labelled"]:
        advice = "So few inputs cannot tell that from chance: give more with --input"
    elif data["task"] == TaskKind.VALUES:
        advice = "What that costs depends on the model's own error: give --labels, or accept its noise with --min-snr"
        if data["chosen"] == Chosen.UNKNOWN:
            advice += ". If it is no plain value, give --task or --decode, or leave it out with --outputs"
    else:
        advice = "Only labels can tell what that truly costs: give --labels, or more inputs, or a larger --max-loss"
    return f"{_figures(**data)}, {_share(**data)}. {advice}"


def _unseen(subject: str, most: float, inputs: int, labelled: bool, **more: Any) -> str:
    hidden = f"a loss of up to {min(most, 1):.1%} in '{subject}', which {counted(inputs)} could hide"
    return hidden if labelled else f"{hidden}, and its true metric, which needs --labels"


TASK_LOST = FindingKind("task-lost", Severity.FAULT, _lost)
TASK_IN_DOUBT = FindingKind("task-in-doubt", Severity.BLIND, _in_doubt)
CLASS_LOST = FindingKind(
    "class-lost",
    Severity.FAULT,
    "output '{subject}' has lost {name}: PyTorch gives it on {given} inputs, and the file on {kept} of those"
    "{others}. Calibrate on data that has every class",
)
LOSS_UNSEEN = FindingKind("loss-unseen", Severity.UNCHECKED, _unseen)
NOTHING_TO_MEASURE = FindingKind(
    "nothing-to-measure",
    Severity.BLIND,
    "output '{subject}' ({task}) has no {metric} on these inputs, since PyTorch finds nothing in them or they are all "
    "alike. Give inputs like those that the model is for, and check --mean, --std and --resize",
)
LABELS_MISFIT = FindingKind(
    "labels-misfit",
    Severity.BLIND,
    "output '{subject}' ({task}): PyTorch's own {metric} is {pytorch:.3g}, which is hardly better than a guess, so no "
    "loss could show. Check the labels, whose numbers start at 0, and --classes, --mean, --std and --resize",
)


def finding_of(result: TaskResult, measure: Measure, max_loss: float) -> Finding:
    data: dict[str, Any] = {
        "task": result.task.value,
        "metric": result.metric,
        "pytorch": result.pytorch,
        "converted": result.converted,
        "inputs": result.inputs,
        "loss": result.loss,
        "labelled": result.labelled,
        "chosen": result.chosen.value,
    }
    passes, fails = measure.lines.in_shares(max_loss)
    if measure.is_chance:
        return LABELS_MISFIT(result.output, **data)
    if math.isnan(measure.loss.value):
        return NOTHING_TO_MEASURE(result.output, **data)
    if fails is not None and measure.loss.low > fails:
        worst = [one.input for one in result.worst]
        return TASK_LOST(result.output, line=fails, max_loss=max_loss, worst=worst, **data)
    if result.loss > passes:
        return TASK_IN_DOUBT(result.output, **data)
    return LOSS_UNSEEN(result.output, most=result.most_loss, **data)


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
class _TaskMetric:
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
        has_own_noise = task.kind is TaskKind.VALUES and not task.labels and criteria.has_own_budget(task.name)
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


class TaskMetrics:
    """A metric for each of a model's tasks."""

    def __init__(self, subject: Subject, evaluation: Evaluation) -> None:
        first = first_answers(subject, evaluation)
        self._rows = evaluation.rows
        self.all = [
            _TaskMetric(task, _metric_for(task, first, subject.input_names, evaluation.class_names))
            for task in evaluation.tasks
        ]

    def add(self, number: int, answer: Answer) -> None:
        for measured in self.all:
            labels = measured.task.labels
            for row in (replace(answer, truth=labels.truth(number)) if labels else answer).rows(self._rows):
                measured.add(row)


def _is_well_formed(evidence: Evidence, evaluation: Evaluation) -> bool:
    """The rule for the outputs reports a file whose outputs are malformed on the first inputs."""
    subject = evidence.subject
    try:
        for sample, actual in zip(subject.ordinary, evidence.file.ran, strict=False):
            if list(map(metrics.kind, sample.expected)) != list(map(metrics.kind, actual)):
                return False
            measurable(subject, evaluation, sample, actual)
    except FileFails:
        return False
    return True


def check_tasks(evidence: Evidence) -> Observations:
    """A trained model still does its job: each output is measured as its task is, on all the user's inputs."""
    evaluation = evidence.subject.evaluation
    if evaluation is None or not _is_well_formed(evidence, evaluation):
        return
    task_metrics = TaskMetrics(evidence.subject, evaluation)
    kept = _kept_for_the_budget(evidence.subject, evaluation)
    try:
        for number, sample, actual in paired(evidence, evaluation):
            task_metrics.add(
                number, answer_of(evaluation, sample, measurable(evidence.subject, evaluation, sample, actual))
            )
            if number in kept:
                evidence.further += evidence.padding.left_out([sample], [actual])
    except FileFails as error:
        yield FAILS_ON_INPUT(error=str(error))
        return
    for place, measured in enumerate(task_metrics.all):
        yield from _concluded(
            evidence, evaluation, measured, worst=tuple(measured.shown()) if place < _PICTURED else ()
        )
    if evaluation.half is not None and not evaluation.has_enough:
        yield TOO_FEW_TO_CONFIRM(inputs=evaluation.inputs, needed=2 * math.ceil(ENOUGH / evaluation.rows))


def _kept_for_the_budget(subject: Subject, evaluation: Evaluation) -> set[int]:
    """Return the numbers of further inputs, evenly spread. The first inputs alone may all be of one class."""
    further = [number for number in evaluation.numbers if number >= evaluation.held]
    values = sum(output.size for output in subject.samples[0].expected)
    count = min(len(further), _KEPT_INPUTS, _KEPT_VALUES // max(values, 1))
    return {further[-1 - place] for place in np.linspace(0, len(further), count, endpoint=False, dtype=int)}


def _concluded(
    evidence: Evidence, evaluation: Evaluation, measured: _TaskMetric, worst: tuple[WorstInput, ...]
) -> Observations:
    criteria = evidence.case.criteria
    task = measured.task
    if task.labels and isinstance(measured.metric, classes.OneClass):
        yield Figures(recognition=measured.metric.recognition())
    max_loss = criteria.allowed_loss
    findings = []
    for order, measure in enumerate(measured.metric.measures()):
        result = _result(task, measure, evaluation.inputs * evaluation.rows, worst)
        if not math.isnan(measure.pytorch + measure.converted):
            yield Figures(tasks=(*evidence.figures.tasks, replace(result, worst=()) if order else result))
        findings.append(finding_of(result, measure, max_loss))
    if evaluation.decides and measured.decides(criteria):
        yield min(findings, key=lambda finding: list(Severity).index(finding.severity))  # the gravest
    lost = measured.metric.kept.lost()
    if evaluation.decides and lost:
        kind = min(lost, key=lambda one: lost[one].chance)
        name = evaluation.class_names[kind] if 0 <= kind < len(evaluation.class_names) else f"class {kind}"
        others = f", and it has lost {len(lost) - 1} more" if len(lost) > 1 else ""
        given = lost[kind].given
        yield CLASS_LOST(
            task.name, name=name, given=given, kept=given - lost[kind].lost, others=others, classes=[*lost]
        )


def _metric_for(task: Task, first: Sequence[Answer], input_names: Sequence[str], class_names: Sequence[str]) -> Metric:
    match task.kind:
        case TaskKind.CLASSES:
            return classes.metric_for(task, first, class_names)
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


RECOGNITION_ERRORS = FindingKind(
    "recognition-errors",
    Severity.FAULT,
    "the converted model gets {errors} of {images} images wrong and PyTorch {own}; --max-errors allows {allowed}",
)


def check_recognition(evidence: Evidence) -> Observations:
    """The file recognises the labelled images as well as PyTorch does, or as well as `--max-errors` asks."""
    # In reduced precision, a trained model is held to `--max-loss` unless `--max-errors` is given.
    evaluation = evidence.subject.evaluation
    is_asked = evidence.case.criteria.max_errors is not None or not (evaluation and evaluation.decides)
    counts = evidence.figures.recognition
    if counts is None or not is_asked:
        return
    own_errors = counts.images - counts.pytorch_correct
    errors = counts.images - counts.converted_correct
    allowed = evidence.case.criteria.max_errors
    if allowed is None:
        allowed = own_errors
    yield Figures(recognition=replace(counts, max_errors=allowed))
    if errors > allowed:
        yield RECOGNITION_ERRORS(errors=errors, images=counts.images, own=own_errors, allowed=allowed)


NO_REAL_INPUTS = FindingKind(
    "no-real-inputs",
    Severity.BLIND,
    "generated inputs cannot show whether trained weights still do their job in reduced precision. "
    "Give real ones with --input, or accept the noise on these with --min-snr",
)
GENERATED_INPUTS = FindingKind(
    "generated-inputs",
    Severity.UNCHECKED,
    "real inputs: generated ones say little about a model's own weights in reduced precision, so give --input",
)


def check_real_inputs(evidence: Evidence) -> Observations:
    """Generated inputs cannot vouch for trained weights in reduced precision, since real ones reach other values."""
    if not evidence.judges_reduced or not evidence.subject.weights.lack_real_inputs:
        return
    subject = evidence.subject
    is_accepted = all(map(evidence.case.criteria.has_own_budget, subject.names))
    yield NO_REAL_INPUTS() if subject.weights.are_trained and not is_accepted else GENERATED_INPUTS()
