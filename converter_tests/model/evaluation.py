"""What a trained model is examined on: its outputs' tasks, all the user's inputs, and their labels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..compare.box_forms import BoxForm
from ..core.errors import UsageError, describe, suggest
from ..core.files import shown
from ..core.sample import StreamedInput
from ..core.task import Chosen, TaskKind
from ..sources import user_code
from .flat import named_leaves, to_numpy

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
    points: int = 0  # how many keypoints each object has, if the labels are poses


@dataclass(frozen=True)
class Task:
    kind: TaskKind
    places: tuple[int, ...]  # of the decoded outputs that it reads
    name: str
    chosen: Chosen
    box_form: BoxForm | None = None
    labels: Labels | None = None


@dataclass(frozen=True)
class Evaluation:
    tasks: Sequence[Task]
    held: int  # so many of the subject's first samples are the user's
    further: Sequence[StreamedInput]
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


# A user's own post-processing, which `--decode` applies to PyTorch's outputs and to the file's alike.


class Decoder:
    def __init__(self, file: Path, name: str) -> None:
        self._words = f"--decode {shown(file)}:{name}"
        try:
            module = user_code.import_file(file)
        except Exception as error:
            raise UsageError(f"{self._words}: the file cannot be imported: {describe(error)}") from error
        function = getattr(module, name, None)
        if not callable(function):
            raise UsageError(f"{self._words}: the file has no such function.{suggest(name, vars(module))}")
        self._function: Callable[..., Any] = function
        self.names: tuple[str, ...] = ()  # of what it returns, once it has been called

    @torch.no_grad()
    def __call__(self, outputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        try:
            result = self._function(*(torch.from_numpy(np.array(output)) for output in outputs))
        except Exception as error:
            raise UsageError(f"{self._words} raises, given each output as a tensor: {describe(error)}") from error
        leaves = [(name, leaf) for name, leaf in named_leaves(result) if isinstance(leaf, torch.Tensor | np.ndarray)]
        names = tuple(f"output_{name}" if name[:1].isdigit() else name or "output" for name, _ in leaves)
        if not names or names != (self.names or names):
            raise UsageError(f"{self._words} must return the same number of tensors for each input, and at least one")
        self.names = names
        return [to_numpy(leaf) if isinstance(leaf, torch.Tensor) else leaf for _, leaf in leaves]
