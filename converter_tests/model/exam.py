"""What a trained model is examined on: its outputs' tasks, all the user's inputs, and their labels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np

from ..compare.box_forms import BoxForm
from ..core.task import Chosen, TaskKind
from ..sources.built import Call

Decode = Callable[[Sequence[np.ndarray]], list[np.ndarray]]
ENOUGH = 30  # inputs. Fewer could hide a loss of 10%


class Half(IntEnum):
    """Every other input. `explain` searches on one half, and checks its fix on the other."""

    FIRST = 0
    SECOND = 1


@dataclass(frozen=True)
class Labels:
    truth: Callable[[int], Any]  # the right answer for the input of this number, in the form that its task takes
    digest: str
    are_points: bool = False


@dataclass(frozen=True)
class Task:
    kind: TaskKind
    places: tuple[int, ...]  # of the decoded outputs that it reads
    name: str
    chosen: Chosen
    box_form: BoxForm | None = None
    labels: Labels | None = None


@dataclass(frozen=True)
class Further:
    """An input that is read only when its turn comes."""

    words: str
    load: Callable[[], Call]


@dataclass(frozen=True)
class Exam:
    tasks: Sequence[Task]
    held: int  # so many of the subject's first samples are the user's
    further: Sequence[Further]
    decides: bool  # the weights are trained and the precision is reduced. Otherwise it only gives figures
    decode: Decode | None = None
    class_names: Sequence[str] = ()
    rows: int = 1  # examples in each input's batch
    half: Half | None = None

    @property
    def numbers(self) -> range:
        """Those of the inputs that count."""
        every = range(self.held + len(self.further))
        return every if self.half is None else every[self.half :: 2]

    @property
    def inputs(self) -> int:
        return len(self.numbers)

    @property
    def has_enough(self) -> bool:
        return self.inputs * self.rows >= ENOUGH

    @property
    def unordered(self) -> set[int]:
        """The places of the model's own outputs that hold chosen boxes, of which a file may have more or fewer."""
        final = (task for task in self.tasks if task.box_form and task.box_form.is_final and not self.decode)
        return {place for task in final for place in task.places}

    def measured(self, outputs: int) -> set[int]:
        """Return the places of the model's own outputs that have a metric, on enough inputs to go by."""
        tasks = [task for task in self.tasks if task.kind is not TaskKind.VALUES or task.labels]
        if not (self.decides and self.has_enough):
            return set()
        if self.decode:
            return set(range(outputs)) if len(tasks) == len(self.tasks) else set()
        return {place for task in tasks for place in task.places}
