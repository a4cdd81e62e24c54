"""Gives each output its task: the one that the user names, that the labels fit, or that it looks like."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from ...compare.box_forms import find_form
from ...core.errors import UsageError, some
from ...core.names import require_named
from ...core.task import Chosen, TaskKind
from ...model.exam import Task
from .judging import Answer
from .signs import Output


class Chooser:
    """Each step takes some of the outputs that have no task yet."""

    def __init__(self, names: Sequence[str], first: Sequence[Answer], left_out: Collection[int]) -> None:
        self._names = names
        self._first = first
        self._outputs = {
            place: Output(name, [answer.expected[place] for answer in first], first[0])
            for place, name in enumerate(names)
            if place not in left_out
        }
        self.tasks: list[Task] = []

    def choose(self, told: Sequence[tuple[str, TaskKind]], labelled: Sequence[TaskKind]) -> list[Task]:
        """`labelled` holds the tasks that the labels can serve."""
        for kind in dict.fromkeys(kind for name, kind in told if name):
            names = [name for name, own in told if name and own is kind]
            self._take_named(
                [one for name in names for one in require_named(name, self._names, "--task", "output")], kind
            )
        for kind in (kind for name, kind in told if not name):
            self._take_told(kind)
        if self._first[0].image is not None:
            self._take_boxes(list(self._outputs), Chosen.INFERRED)
        if labelled and len(labelled) < len(TaskKind) - 1 and not self._serves(labelled):
            self._take_labelled(labelled)
        for place, output in list(self._outputs.items()):
            likely = output.plain_task() or output.likely_task()
            self._take(place, likely or TaskKind.VALUES, Chosen.INFERRED if likely else Chosen.UNKNOWN)
        return sorted(self.tasks, key=lambda task: min(task.places))

    def _serves(self, kinds: Sequence[TaskKind]) -> bool:
        return any(task.kind in kinds for task in self.tasks)

    def _take(self, place: int, kind: TaskKind, chosen: Chosen) -> None:
        self.tasks.append(Task(kind, (place,), self._outputs.pop(place).name, chosen))

    def _take_boxes(self, places: Sequence[int], chosen: Chosen) -> bool:
        form = find_form([answer.expected for answer in self._first], places, is_told=chosen is not Chosen.INFERRED)
        if form is not None:
            self.tasks.append(Task(TaskKind.BOXES, form.places, self._names[form.boxes], chosen, form))
            for place in form.places:
                del self._outputs[place]
        return form is not None

    def _take_named(self, places: Sequence[int], kind: TaskKind) -> None:
        if any(place not in self._outputs for place in places):
            raise UsageError(f"--task gives {self._names[places[0]]} two tasks, or it is a cache or state")
        if kind is TaskKind.BOXES:  # its scores may lie in another output
            if not self._take_boxes([*places, *(one for one in self._outputs if one not in places)], Chosen.GIVEN):
                raise self._misfit(kind, places)
            return
        for place in dict.fromkeys(places):
            if not self._outputs[place].can_be(kind):
                raise self._misfit(kind, [place])
            self._take(place, kind, Chosen.GIVEN)

    def _take_told(self, kind: TaskKind) -> None:
        """The task goes to the outputs that look like it, or else to the first that can have it."""
        if kind is TaskKind.BOXES:
            self._take_named(list(self._outputs), kind)
            return
        able = [place for place, output in self._outputs.items() if output.can_be(kind)]
        if not able:
            raise self._misfit(kind, list(self._outputs))
        alike = [one for one in able if kind is (self._outputs[one].plain_task() or self._outputs[one].likely_task())]
        self._take_named(able if kind is TaskKind.VALUES else alike or able[:1], kind)

    def _take_labelled(self, kinds: Sequence[TaskKind]) -> None:
        for place, output in self._outputs.items():
            plain = output.plain_task()
            if plain and plain in kinds:
                self._take(place, plain, Chosen.INFERRED)
                return
            if output.can_be(kinds[0]):
                self._take(place, kinds[0], Chosen.LABELS)
                return
        if TaskKind.BOXES in kinds and not self._take_boxes(list(self._outputs), Chosen.LABELS) and kinds[1:]:
            self._take_labelled(kinds[1:])

    def _misfit(self, kind: TaskKind, places: Sequence[int]) -> UsageError:
        shapes = some(f"{self._names[place]} {self._first[0].expected[place].shape}" for place in places)
        return UsageError(
            f"the task {kind} fits no output among {shapes or 'those that are left'}. "
            "Turn raw outputs into a usual form with --decode FILE.py:NAME"
        )


def as_values(task: Task) -> Task:
    return replace(task, kind=TaskKind.VALUES, chosen=Chosen.UNKNOWN)
