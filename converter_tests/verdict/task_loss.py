"""A trained model still does its job: each output is measured as its task is, on all the user's inputs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..compare import metrics
from ..compare.intervals import Interval, unseen_share
from ..core.finding import Finding, FindingKind, Severity
from ..core.sample import Sample, SampleKind
from ..core.task import Chosen, TaskKind, TaskResult, WorstInput, counted, loss_words
from ..model.evaluation import ENOUGH, Decoder, Evaluation, Task
from ..model.subject import Subject
from ..tasks import classes
from ..tasks.choosing import Chooser
from ..tasks.metric import Measure
from .answers import FileFails, first_answers, measurable, paired, rows_of
from .evidence import Evidence, Figures, Observations
from .measuring import MeasuredTask, measure_tasks
from .strict import NEAR_MISS, ON_A_PROBE

# From a task's loss to its findings: a mismatch, a pass with its limit, or too little to go by.

_RULED_OUT = 2.5  # times --max-loss. A pass also needs a loss this large to be unlikely


def _lost(subject: str, words: str, max_loss: float, worst: list[str], **_: Any) -> str:
    return f"output '{subject}': {words}; --max-loss allows {max_loss:.1%}. It is worst {'; '.join(worst[:3])}"


def _in_doubt(subject: str, words: str, max_loss: float, needed: int | None, needs_labels: bool, **data: Any) -> str:
    if data["task"] == TaskKind.VALUES and not data["labelled"]:
        advice = "That depends on the model's own error: give --labels, or accept its noise with --min-snr"
        if data["chosen"] == Chosen.UNKNOWN:
            advice += ". If it is no plain value, give --task or --decode, or leave it out with --outputs"
        return f"output '{subject}': {words}. {advice}"
    if needed is None:
        advice = "The loss is too near to that limit for more inputs to settle it"
    elif needs_labels:
        advice = f"To settle it, give about {needed:,} inputs with --labels; more inputs alone will not"
    else:
        advice = f"To settle it, give about {needed:,} inputs in all, which is {needed - data['inputs']:,} more"
    doubt = f"The true loss may be under or over the {max_loss:.1%} that --max-loss allows"
    return f"output '{subject}': {words}. {doubt}. {advice}"


def _unseen(subject: str, most: float, inputs: int, labelled: bool, **_: Any) -> str:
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
LABELS_UNLIKELY = FindingKind("labels-unlikely", Severity.NOTE, LABELS_MISFIT.words)  # where the strict rule decides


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
    loss = measure.loss
    if measure.is_chance:
        return LABELS_MISFIT(result.output, **data)
    if math.isnan(loss.value):
        return NOTHING_TO_MEASURE(result.output, **data)
    if is_acceptable(loss, max_loss):
        return LOSS_UNSEEN(result.output, most=max(loss.high, 0) + unseen_share(result.inputs), **data)
    data.update(words=loss_words(result), max_loss=max_loss)
    if loss.low > max_loss:
        return TASK_LOST(result.output, line=max_loss, worst=[one.input for one in result.worst], **data)
    line = max_loss if loss.value > max_loss else _RULED_OUT * max_loss
    needed = loss.inputs_to_clear(line, with_labels=result.labelled)
    needs_labels = needed is None and not result.labelled
    if needs_labels:
        needed = loss.inputs_to_clear(line, with_labels=True)
    return TASK_IN_DOUBT(result.output, needed=needed, needs_labels=needs_labels, **data)


def is_acceptable(loss: Interval, max_loss: float) -> bool:
    return loss.value <= max_loss and loss.high <= _RULED_OUT * max_loss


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
    try:
        tasks = measure_tasks(evidence.subject, evaluation, _keeping_some(evidence, evaluation))
    except FileFails as error:
        yield FAILS_ON_INPUT(error=str(error))
        return
    for place, measured in enumerate(tasks):
        yield from _concluded(
            evidence, evaluation, measured, worst=tuple(measured.shown()) if place < _PICTURED else ()
        )
    if evaluation.half is not None and not evaluation.has_enough:
        yield TOO_FEW_TO_CONFIRM(inputs=evaluation.inputs, needed=2 * math.ceil(ENOUGH / evaluation.rows))


def _keeping_some(evidence: Evidence, evaluation: Evaluation) -> Iterator[tuple[int, Sample, Sequence[np.ndarray]]]:
    """Yield what `paired` does, and keep some of it for the budget of noise."""
    kept = _kept_for_the_budget(evidence.subject, evaluation)
    for number, sample, actual in paired(evidence, evaluation):
        yield number, sample, actual
        if number in kept:
            evidence.further += evidence.padding.left_out([sample], [actual])


def _kept_for_the_budget(subject: Subject, evaluation: Evaluation) -> set[int]:
    """Return the numbers of further inputs, evenly spread. The first inputs alone may all be of one class."""
    further = [number for number in evaluation.numbers if number >= evaluation.held]
    values = sum(output.size for output in subject.samples[0].expected)
    count = min(len(further), _KEPT_INPUTS, _KEPT_VALUES // max(values, 1))
    return {further[-1 - place] for place in np.linspace(0, len(further), count, endpoint=False, dtype=int)}


def _concluded(
    evidence: Evidence, evaluation: Evaluation, measured: MeasuredTask, worst: tuple[WorstInput, ...]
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
    elif findings and findings[0].code == LABELS_MISFIT.code:
        yield LABELS_UNLIKELY(task.name, **findings[0].data)
    lost = measured.metric.kept.lost()
    if evaluation.decides and lost:
        kind = min(lost, key=lambda one: lost[one].chance)
        name = evaluation.class_names[kind] if 0 <= kind < len(evaluation.class_names) else f"class {kind}"
        others = f", and it has lost {len(lost) - 1} more" if len(lost) > 1 else ""
        given = lost[kind].given
        yield CLASS_LOST(
            task.name, name=name, given=given, kept=given - lost[kind].lost, others=others, classes=[*lost]
        )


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
        labelled=measure.labelled,
        lower_is_better=measure.lower_is_better,
        chosen=task.chosen,
        worst=worst,
    )


NEAR_MISS_COSTS = FindingKind("near-miss-costs", Severity.CAUSE, "for the task of output '{subject}', {words}")


def check_near_miss(evidence: Evidence) -> Observations:
    """Where a trained model's float file only just fails the strict rule, this says what that does to its task."""
    subject = evidence.subject
    has_task = subject.weights.are_trained and not subject.weights.lack_real_inputs
    if not (has_task and evidence.strict is evidence.file and evidence.has(NEAR_MISS)) or evidence.has(ON_A_PROBE):
        return
    for result in evidence.figures.tasks or _estimated_tasks(evidence):
        yield NEAR_MISS_COSTS(result.output, words=loss_words(result), task=result.task.value, loss=result.loss)


def _estimated_tasks(evidence: Evidence) -> Iterator[TaskResult]:
    """A float file without labels has no evaluation until it needs one."""
    subject = evidence.subject
    recipe = evidence.case.recipe
    decoder = Decoder(*recipe.decode) if recipe.decode else None
    streamed = {one.id for one in subject.further}
    held = sum(sample.kind is SampleKind.GIVEN and sample.id not in streamed for sample in subject.samples)
    evaluation = Evaluation((), held, subject.further, decides=False, decode=decoder, rows=rows_of(subject))
    first = first_answers(subject, evaluation)
    tasks = Chooser(decoder.names if decoder else subject.names, first, left_out=()).choose(recipe.task, ())
    evaluation = replace(evaluation, tasks=tasks)
    for measured in measure_tasks(subject, evaluation, paired(evidence, evaluation))[:_PICTURED]:
        measure = measured.metric.measures()[0]
        if not math.isnan(measure.loss.value):
            yield _result(measured.task, measure, evaluation.inputs * evaluation.rows, ())


RECOGNITION_ERRORS = FindingKind(
    "recognition-errors",
    Severity.FAULT,
    "the converted model gets {errors} of {images} inputs wrong and PyTorch {own}; --max-errors allows {allowed}",
)


def check_recognition(evidence: Evidence) -> Observations:
    """The file recognises the labelled inputs as well as PyTorch does, or as well as `--max-errors` asks."""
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
