"""The part of the build stage that sets a trained model's exam: its outputs' tasks, and their labels."""

from collections.abc import Sequence
from dataclasses import replace

from ..checks.tasks.answers import first_answers
from ..checks.tasks.choosing import Chooser, as_values
from ..checks.tasks.embedding import FEWEST
from ..checks.tasks.judging import Answer
from ..compare.box_forms import CONFIDENT
from ..core.case import Case
from ..core.errors import UsageError, some
from ..core.files import shown
from ..core.finding import FindingKind, Severity
from ..core.model_settings import Resize
from ..core.sample import SampleKind
from ..core.task import Chosen, TaskKind
from ..inputs.feed import Feed
from ..inputs.images import has_own_preprocessing
from ..inputs.labels import Format, format_of
from ..inputs.labels.classes import class_names
from ..inputs.labels.request import Request
from ..model.decoding import Decoder
from ..model.exam import Exam, Task
from ..model.subject import Subject

ONLY_BY_TASK = FindingKind(
    "only-by-task",
    Severity.UNCHECKED,
    "the noise and the float file on the last {count} of {total} inputs, where only the task was measured",
)


def with_exam(subject: Subject, case: Case, feed: Feed, decides: bool) -> Subject:
    recipe = case.recipe
    if recipe.labels and not feed.files:
        raise UsageError("--labels needs images or other files: give them with --input")
    decoder = Decoder(*recipe.decode) if recipe.decode else None
    held = sum(sample.kind is SampleKind.GIVEN for sample in subject.samples[: len(feed.given)])
    exam = Exam((), held, feed.further, decides, decoder, rows=1 if recipe.labels else _batch(subject))
    first = first_answers(subject, exam)
    names = decoder.names if decoder else subject.names
    carried = {*(subject.steps.sources.values() if subject.steps else ())}
    carried |= {place for place, name in enumerate(names) if name in feed.flat.in_objects}
    labels = format_of(recipe.labels) if recipe.labels else None
    chooser = Chooser(names, first, left_out=() if decoder or len(carried) == len(names) else carried)
    tasks = chooser.choose(recipe.task, labels.tasks if labels else ())
    scored = next((first[0].expected[task.places[0]].size for task in tasks if task.kind is TaskKind.CLASSES), None)
    exam = replace(exam, class_names=class_names(recipe.classes, scored))
    findings = [ONLY_BY_TASK(count=len(exam.further), total=exam.inputs)] if exam.further else []
    if labels:
        task = _labelled(tasks, labels, first[0], case)
        found, more = labels.read(_request(case, feed, task, first, exam.class_names))
        tasks[tasks.index(task)] = replace(task, labels=found, chosen=_chosen_with_labels(task))
        findings += more
    if exam.inputs * exam.rows < FEWEST:
        tasks = [as_values(task) if task.kind is TaskKind.EMBEDDING and not task.labels else task for task in tasks]
    if not decides:
        tasks = [task for task in tasks if task.labels]
    return replace(subject, exam=replace(exam, tasks=tasks), findings=(*subject.findings, *findings))


def _batch(subject: Subject) -> int:
    """Return how many examples each input holds, if all of its tensors agree on that."""
    shapes = [tuple(sample.inputs[0].shape) for sample in subject.ordinary]
    shapes += [array.shape for sample in subject.ordinary for array in sample.expected]
    sizes = {shape[0] if len(shape) > 1 else 1 for shape in shapes}
    return max(sizes.pop(), 1) if len(sizes) == 1 else 1


def _chosen_with_labels(task: Task) -> Chosen:
    return Chosen.LABELS if task.chosen is Chosen.UNKNOWN else task.chosen


def _labelled(tasks: Sequence[Task], labels: Format, first: Answer, case: Case) -> Task:
    fitting = [task for task in tasks if task.kind in labels.tasks]
    if not fitting:
        outputs = some(f"{task.name} {first.expected[task.places[0]].shape} as {task.kind}" for task in tasks)
        raise UsageError(
            f"--labels {shown(case.recipe.labels)} gives {labels.words}, which fit none of the outputs: {outputs}. "
            "Name the task with --task, or turn raw outputs into a usual form with --decode FILE.py:NAME"
        )
    return min(fitting, key=lambda task: (task.chosen is not Chosen.GIVEN, task.box_form is None))


def _request(case: Case, feed: Feed, task: Task, first: Sequence[Answer], names: Sequence[str]) -> Request:
    recipe = case.recipe
    boxes = [task.box_form.read(one.expected, one.size, CONFIDENT) for one in first] if task.box_form else []
    return Request(
        recipe.labels,
        feed.files,
        task,
        first[0].expected[task.places[0]],
        class_names=names,
        size=None if first[0].image is None else first[0].size,
        # A dense model's own preprocessing keeps the whole image.
        resize=Resize.STRETCH if has_own_preprocessing(recipe, feed.reader.hints) else recipe.resize or Resize.CROP,
        found_classes=frozenset(kind for one in boxes for kind in one.classes.tolist()),
    )
