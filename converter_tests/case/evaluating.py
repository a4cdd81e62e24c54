"""The part of the build stage that sets a trained model's evaluation: its outputs' tasks, and their labels."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

from ..compare.box_forms import CONFIDENT
from ..core.case import Case
from ..core.errors import UsageError, some
from ..core.files import shown
from ..core.finding import FindingKind, Severity
from ..core.model_settings import Resize
from ..core.sample import SampleKind
from ..core.task import Chosen, TaskKind
from ..inputs.feed import Feed
from ..inputs.images import Preparation, Size, has_own_preprocessing
from ..inputs.labels import ARRAYS, Format, arrays, format_of
from ..inputs.labels.classes import class_names
from ..inputs.labels.request import LabelRequest, Placement
from ..model.evaluation import Decoder, Evaluation, Labels, Task
from ..model.subject import Subject
from ..sources.media import image_size
from ..tasks.choosing import Chooser, Output, as_values
from ..tasks.embedding import FEWEST
from ..tasks.metric import Answer
from ..verdict.answers import answer_of, first_answers, rows_of, with_pytorchs_side

_TELLING_BOXES = 8  # inputs with a box, from which a detector's form is told

ONLY_BY_TASK = FindingKind(
    "only-by-task",
    Severity.UNCHECKED,
    "the float file and the layers on the last {count} of {total} inputs, where only the outputs were compared",
)


def with_evaluation(subject: Subject, case: Case, feed: Feed, decides: bool) -> Subject:
    recipe = case.recipe
    if recipe.labels and not feed.files:
        raise UsageError("--labels needs images or other files: give them with --input")
    decoder = feed.decoder or (Decoder(*recipe.decode) if recipe.decode else None)
    held = sum(sample.kind is SampleKind.GIVEN for sample in subject.samples[: len(feed.given)])
    evaluation = Evaluation((), held, feed.further, decides, decoder, rows=1 if recipe.labels else rows_of(subject))
    first = first_answers(subject, evaluation)
    names = decoder.names if decoder else subject.names
    carried = {*(subject.steps.sources.values() if subject.steps else ())}
    carried |= {place for place, name in enumerate(names) if name in feed.flat.in_objects}
    labels = format_of(recipe.labels, feed.files) if recipe.labels else None
    answer = functools.partial(_pytorchs_answer, subject, evaluation)

    def choose(answers: Sequence[Answer]) -> list[Task]:
        chooser = Chooser(names, answers, left_out=() if decoder or len(carried) == len(names) else carried)
        return chooser.choose(recipe.task, labels.tasks if labels else ())

    tasks = choose(first)
    if later := _later_boxes(tasks, first, evaluation, answer):
        tasks = choose([*first, *later])
    scored = next((first[0].expected[task.places[0]].size for task in tasks if task.kind is TaskKind.CLASSES), None)
    evaluation = replace(evaluation, class_names=class_names(recipe.classes, scored, feed.reader.hints.class_names))
    findings = (
        [ONLY_BY_TASK(count=len(evaluation.further), total=evaluation.inputs)] if decides and feed.further else []
    )
    if labels:
        task = _labelled(tasks, labels, first[0], case)
        request = _request(case, feed, task, first[0], evaluation.class_names, answer)
        if labels is ARRAYS and task.chosen is not Chosen.GIVEN:
            request = replace(request, task=_told_by_arrays(request, first[0]))
        found, more = labels.read(request)
        tasks[tasks.index(task)] = _with_labels(request.task, found)
        findings += more
    if evaluation.inputs * evaluation.rows < FEWEST:
        tasks = [as_values(task) if task.kind is TaskKind.EMBEDDING and not task.labels else task for task in tasks]
    if not decides:
        tasks = [task for task in tasks if task.labels]
    return replace(subject, evaluation=replace(evaluation, tasks=tasks), findings=(*subject.findings, *findings))


def _pytorchs_answer(subject: Subject, evaluation: Evaluation, number: int) -> Answer:
    if number < evaluation.held:
        sample = subject.samples[number]
    else:
        further = evaluation.further[number - evaluation.held]
        with subject.model.get().called():
            ((sample,),) = with_pytorchs_side(subject, [further], threads=1)
    return answer_of(evaluation, sample, sample.expected)


def _later_boxes(
    tasks: Sequence[Task], first: Sequence[Answer], evaluation: Evaluation, answer: Callable[[int], Answer]
) -> list[Answer]:
    """Only boxes show how a detector writes them. If the first inputs have too few, return later ones with boxes."""
    forms = [task.box_form for task in tasks if task.box_form]

    def has_boxes(one: Answer) -> bool:
        return any(len(form.read(one.expected, one.size, CONFIDENT).scores) for form in forms)

    lacking = max(_TELLING_BOXES - sum(map(has_boxes, first)), 0) if forms else 0
    later = (row for number in evaluation.numbers[evaluation.held :] for row in answer(number).rows(evaluation.rows))
    return list(itertools.islice(filter(has_boxes, later), lacking))


def _told_by_arrays(request: LabelRequest, first: Answer) -> Task:
    """An unsure model's scores look like plain values. Arrays may serve any task, but their form tells which."""
    task = request.task
    output = Output(task.name, [request.output], [first])
    kind = arrays.fitting_task(request, filter(output.can_be, (TaskKind.CLASSES, TaskKind.MASKS, TaskKind.TOKENS)))
    return task if kind is task.kind else replace(task, kind=kind, chosen=Chosen.LABELS)


def _with_labels(task: Task, labels: Labels) -> Task:
    """Only poses give the size of the object that OKS needs. Points in an array are plain values."""
    if task.kind in (TaskKind.KEYPOINTS, TaskKind.VALUES):
        task = replace(task, kind=TaskKind.KEYPOINTS if labels.points else TaskKind.VALUES)
    return replace(task, labels=labels, chosen=Chosen.LABELS if task.chosen is Chosen.UNKNOWN else task.chosen)


def _labelled(tasks: Sequence[Task], labels: Format, first: Answer, case: Case) -> Task:
    fitting = [task for task in tasks if task.kind in labels.tasks]
    if not fitting:
        outputs = some(f"{task.name} {first.expected[task.places[0]].shape} as {task.kind}" for task in tasks)
        raise UsageError(
            f"--labels {shown(case.recipe.labels)} gives {labels.words}, which fit none of the outputs: {outputs}. "
            "Name the task with --task, or turn raw outputs into a usual form with --decode FILE.py:NAME"
        )
    return min(fitting, key=lambda task: (task.chosen is not Chosen.GIVEN, task.box_form is None))


def _request(
    case: Case, feed: Feed, task: Task, first: Answer, names: Sequence[str], answer: Callable[[int], Answer]
) -> LabelRequest:
    recipe = case.recipe
    has_own = has_own_preprocessing(recipe, feed.reader.hints)
    return LabelRequest(
        recipe.labels,
        feed.files,
        task,
        first.expected[task.places[0]],
        class_names=names,
        size=None if first.image is None else first.size,
        resize=recipe.resize or Resize.CROP,
        own_placement=functools.cache(functools.partial(_own_placement, feed)) if has_own else None,
        predict=lambda number: answer(number).expected,
        roots=recipe.input,
        reduces_labels=feed.reader.hints.reduces_labels,
        preparation=Preparation.of(recipe, feed.reader.hints),
    )


def _own_placement(feed: Feed, source: Size) -> Placement:
    hints = feed.reader.hints
    if hints.process_image:
        return Placement.measured(source, functools.partial(hints.process_image, image_size(feed.files[0])))
    assert hints.preprocess is not None
    return Placement.measured(source, hints.preprocess)
