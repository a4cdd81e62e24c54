"""Gives each output its task: the one that the user names, that the labels fit, or that it looks like."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import scipy

from ..compare import class_scores, masks, metrics
from ..compare.box_forms import find_form
from ..compare.class_scores import tasks_named
from ..core.errors import UsageError, some
from ..core.syntax import require_named
from ..core.task import Chosen, TaskKind
from ..model.evaluation import Task
from .keypoints import are_points, may_be_points
from .metric import Answer
from .restoration import is_picture, is_sound, source_of

# Tells an output's task from its name, its shape and PyTorch's values. Boxes are in `compare.box_forms`.

_LARGEST_LOGIT = 200.0
_SURE = 0.85  # the mean probability of a pixel's class, in a trained mask
_COHERENT = 0.85  # the share of a mask's pixels that have their neighbour's class
_LOOKED_AT = 20_000  # pixels or positions of each output


@dataclass(frozen=True)
class Output:
    """One output on the first inputs, each without a batch of more than one."""

    name: str
    values: Sequence[np.ndarray]
    answers: Sequence[Answer]

    @property
    def first(self) -> Answer:
        return self.answers[0]

    @property
    def _shape(self) -> tuple[int, ...]:
        return self.values[0].shape

    @property
    def _is_row(self) -> bool:
        same = all(one.shape == self._shape for one in self.values)
        return same and self.values[0].size == max(self._shape, default=1) and metrics.is_float(self.values[0])

    @property
    def _is_sequence(self) -> bool:
        return len(self._shape) == 3 and min(self._shape[1:]) > 1 and metrics.is_float(self.values[0])

    @property
    def _is_map(self) -> bool:
        is_one = len(self._shape) == 2 or self._shape[:1] == (1,)
        has_channels = len(self._shape) == 4 and self._shape[1] > 1
        is_numbers = metrics.is_float(self.values[0]) or not has_channels
        return is_one and is_numbers and 2 <= len(self._shape) <= 4 and min(self._shape[-2:]) > 7

    def can_be(self, kind: TaskKind) -> bool:
        """Whether its shape allows that task at all."""
        return {
            TaskKind.CLASSES: self._is_row,
            TaskKind.MASKS: self._is_map,
            TaskKind.EMBEDDING: (self._is_row and self.values[0].size > 1) or self._is_sequence,
            TaskKind.TOKENS: self._is_sequence,
            TaskKind.KEYPOINTS: self.first.image is not None and may_be_points(self.values[0]),
            TaskKind.PICTURE: is_picture(self.values[0]),
            TaskKind.SOUND: is_sound(self.values[0]),
            TaskKind.VALUES: True,
        }.get(kind, False)

    def plain_task(self) -> TaskKind | None:
        """Return the task of which its name or its values leave no doubt."""
        named = tasks_named(self.name)
        last = named[-1] if named else None
        if last is TaskKind.VALUES or (TaskKind.VALUES in named and not (self._is_row or self._is_sequence)):
            return self._kind_of_values() or TaskKind.VALUES
        if last is TaskKind.EMBEDDING and self.can_be(TaskKind.EMBEDDING):
            return TaskKind.EMBEDDING
        if TaskKind.MASKS in named and self._is_map:
            return TaskKind.MASKS
        if not (self._is_row or self._is_sequence) or (self._is_sequence and self._is_like_the_image()):
            return None
        rows = self._rows()
        lengths = np.linalg.norm(rows, axis=1)
        if class_scores.are_named_or_normalised(self.name, rows):
            return TaskKind.CLASSES if self._is_row else TaskKind.TOKENS
        if self._is_row and len(rows) > 1 and rows.shape[1] > 4 and np.ptp(lengths) < 0.01 * lengths.max():
            return TaskKind.EMBEDDING
        return None

    def likely_task(self) -> TaskKind | None:
        if self._is_like_the_image():
            if self._looks_like_masks():
                return TaskKind.MASKS
            return self._kind_of_values() or (TaskKind.VALUES if math.prod(self._shape[:-2]) <= 3 else None)
        if kind := self._kind_of_values():
            return kind
        if self._is_sequence and self._follows_tokens():
            return TaskKind.TOKENS if _look_like_logits(self._rows()) else TaskKind.EMBEDDING
        if not self._is_row:
            return TaskKind.VALUES if are_points(self.values[0]) else None
        rows = self._rows()
        if _look_like_logits(rows) or (metrics.are_shares(rows) and _sureness(rows) > _SURE):
            return TaskKind.CLASSES
        width = rows.shape[1]
        if class_scores.is_width_of_features(width) and width <= 4096 and not self._is_like_an_input():
            return TaskKind.EMBEDDING
        return TaskKind.VALUES if self._is_like_an_input() else None

    def _kind_of_values(self) -> TaskKind | None:
        """Return the task of plain numbers whose field has a metric of its own."""
        output = self.values[0]
        if self.first.image is not None and are_points(output):
            return TaskKind.KEYPOINTS
        # Samples lie along one long axis, and a spectrum has a real and an imaginary part.
        is_sound_like = is_sound(output) and (output.size <= 2 * max(self._shape) or self._shape[2:][-1:] == (2,))
        if (is_picture(output) or is_sound_like) and source_of(self.answers, self.values):
            return TaskKind.SOUND if is_sound_like else TaskKind.PICTURE
        return None

    def _rows(self) -> np.ndarray:
        width = self.values[0].size if self._is_row else self._shape[-1]
        rows = [one.reshape(-1, width)[: _LOOKED_AT // width + 2] for one in self.values if one.size % width == 0]
        return metrics.unmasked(np.concatenate(rows).astype(float))

    def _follows_tokens(self) -> bool:
        return any(one.shape == self._shape[:2] and not metrics.is_float(one) for one in self.first.inputs)

    def _is_like_an_input(self) -> bool:
        return any(one.shape[-1:] == self._shape[-1:] and metrics.is_float(one) for one in self.first.inputs)

    def _is_like_the_image(self) -> bool:
        if self.first.image is None or not self._is_map:
            return False
        across, down = np.divide(self._shape[:-3:-1], self.first.size)
        return bool(across >= 1 / 8 and abs(across / down - 1) < 0.1)

    def _looks_like_masks(self) -> bool:
        are_logits = not all(map(metrics.are_shares, self.values))
        found = [masks.classes_of(one, are_logits) for one in self.values]
        if np.mean([(one[:, 1:] == one[:, :-1]).mean() for one in found]) < _COHERENT:
            return False
        if not metrics.is_float(self.values[0]):
            return True
        planes = (masks.planes(one).reshape(len(masks.planes(one)), -1) for one in self.values)
        scores = np.hstack([one[:, :: one.shape[1] * len(one) // _LOOKED_AT + 1] for one in planes]).astype(float)
        if are_logits and not _may_be_logits(scores):
            return False
        if not are_logits and len(scores) > 1:
            return class_scores.are_probabilities(scores.T)
        likely = scipy.special.softmax(masks.logits_of(scores, are_logits), axis=1)
        if len(scores) > 3:  # too many for a picture, a depth or a flow
            return _are_sure(likely)
        return bool(likely.max(axis=1).mean() > (_SURE if are_logits else 0.95))


def _may_be_logits(scores: np.ndarray) -> bool:
    return bool(scores.min() < 0 and np.abs(scores).max() < _LARGEST_LOGIT)


def _sureness(probabilities: np.ndarray) -> float:
    return float(np.maximum(probabilities, 1 - probabilities).mean())


def _are_sure(probabilities: np.ndarray) -> bool:
    """Whether each row's best class has as much as a trained model gives it: 81% of 2, 50% of 10, or 13% of 1000."""
    return bool(probabilities.max(axis=1).mean() > probabilities.shape[1] ** -0.3)


def _look_like_logits(rows: np.ndarray) -> bool:
    """A trained classifier mostly has one clear winner, which a row of measurements or of features does not."""
    width = rows.shape[1]
    if width < 2 or not _may_be_logits(rows):
        return False
    second, best = np.sort(rows, axis=1)[:, -2:].T
    stands_out = np.median((best - second) / rows.std(axis=1).clip(1e-30)) > 1
    is_sure = _are_sure(scipy.special.softmax(rows, axis=1))
    return bool(is_sure and (stands_out or not class_scores.is_width_of_features(width)))


class Chooser:
    """Each step takes some of the outputs that have no task yet."""

    def __init__(self, names: Sequence[str], first: Sequence[Answer], left_out: Collection[int]) -> None:
        self._names = names
        self._first = first
        self._outputs = {
            place: Output(name, [answer.expected[place] for answer in first], first)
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
            kind = output.plain_task() or output.likely_task()
            if kind and kind in kinds and (output.plain_task() or kind is TaskKind.PICTURE):
                self._take(place, kind, Chosen.INFERRED)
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
