"""What every reader of labels gets, and the steps that several share."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...compare.box_forms import Outputs
from ...core.errors import UsageError, some
from ...core.files import shown, walk
from ...core.finding import Finding, FindingKind, Severity
from ...core.model_settings import Resize
from ...model.exam import Labels, Task
from ...sources.media import image_size
from ..images import Size
from .geometry import Placement
from .pairing import Pairing

Read = tuple[Labels, list[Finding]]

LABELS_UNUSED = FindingKind(
    "labels-unused", Severity.UNCHECKED, "{count} of the labels in {subject}, which name no input: {rows:5}"
)


@dataclass(frozen=True)
class Request:
    source: str | Path  # as --labels gives it
    files: Sequence[Path]  # one for each input
    task: Task
    output: np.ndarray  # PyTorch's, for the first input
    class_names: Sequence[str] = ()  # the model's
    size: Size | None = None  # of the model's input, if that is an image
    resize: Resize = Resize.CROP
    own_placement: Callable[[Size], Placement] | None = None  # by an image's size, if the model has a preprocessing
    predict: Callable[[int], Outputs] | None = None  # PyTorch's outputs, by an input's number
    roots: Sequence[Path] = ()  # as --input gives them
    reduces_labels: bool = False  # the model's processor takes 0 in a mask for no class, and 1 for the first

    @property
    def path(self) -> Path:
        return Path(self.source)

    def placement(self, file: Path, stated: Size | None = None) -> Placement:
        """An array is taken to be its whole image, at the size that the labels state."""
        if self.size is None:
            raise UsageError(f"{shown(self.source)} labels places in images, but the model takes no image")
        if file.suffix.lower() in (".npy", ".npz"):
            return Placement.fitted(stated or self.size, self.size, Resize.STRETCH)
        source = image_size(file)
        return self.own_placement(source) if self.own_placement else Placement.fitted(source, self.size, self.resize)

    def pair(self, names: Iterable[str], complete: bool = True) -> tuple[list[str | None], list[Finding]]:
        """Return the name that stands for each input, whatever their suffixes, and report the others."""
        names = list(names)
        pairing = Pairing(self.path, names)
        paired = pairing.pair(self.files)
        absent = [file for file, fitting in paired.items() if not fitting]
        if absent and (complete or len(absent) == len(paired)):
            raise pairing.refusal(absent)
        for file, fitting in paired.items():
            if len(fitting) > 1:
                raise UsageError(f"{shown(self.source)}: the label of {shown(file)} could be any of {some(fitting)}")
        found = [next(iter(paired[file]), None) for file in self.files]
        used = set(found)
        return found, self.unused([name for name in names if name not in used])

    def pair_files(self, suffix: str, complete: bool = True) -> tuple[list[Path | None], list[Finding]]:
        """Return each input's file in the folder of labels, and report the others."""
        files = (Path(file).relative_to(self.path) for file in walk(str(self.path)) if file.lower().endswith(suffix))
        # Labelling tools leave their list of classes among the labels.
        names, findings = self.pair((str(file) for file in files if file.name != "classes.txt"), complete)
        return [self.path / name if name else None for name in names], findings

    def unused(self, rows: Sequence[str]) -> list[Finding]:
        return [LABELS_UNUSED(shown(self.source), count=len(rows), rows=list(rows[:50]))] if rows else []
