"""What every reader of labels gets, and the steps that several share."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

import numpy as np

from ...compare.average_precision import Boxes
from ...core.errors import UsageError, some
from ...core.files import shown
from ...core.finding import Finding, FindingKind, Severity
from ...core.model_settings import Resize
from ...model.exam import Labels, Task
from ...sources.media import image_size
from ..images import Frame, Size
from .classes import name_key

Read = tuple[Labels, list[Finding]]

LABELS_UNUSED = FindingKind(
    "labels-unused", Severity.UNCHECKED, "{count} of the labels in {subject}, which name no input: {rows:5}"
)
LABELS_CROPPED = FindingKind(
    "labels-cropped",
    Severity.UNCHECKED,
    "what the crop cuts off {count} of the images; --resize letterbox and stretch keep all of an image",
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
    found_classes: frozenset[int] = frozenset()  # those of the boxes that PyTorch finds in the first inputs

    @property
    def path(self) -> Path:
        return Path(self.source)

    def frame(self, file: Path, stated: Size | None = None) -> Frame:
        """An array is taken to be its whole image, at the size that the labels state."""
        if self.size is None:
            raise UsageError(f"{shown(self.source)} labels places in images, but the model takes no image")
        if file.suffix.lower() in (".npy", ".npz"):
            return Frame(stated or self.size, self.size, Resize.STRETCH)
        return Frame(image_size(file), self.size, self.resize)

    def pair(self, names: Iterable[str], complete: bool = True) -> tuple[list[str | None], list[Finding]]:
        """Return the name that is most like each input's path, whatever their suffixes, and report the others."""
        names = list(names)
        by_stem = defaultdict(list)
        for name in names:
            by_stem[_parts(name)[0]].append(name)
        paired = [self._closest(file, by_stem[_parts(str(file))[0]]) for file in self.files]
        owners: dict[str, Path] = {}
        for file, found in zip(self.files, paired, strict=True):
            if found is not None and owners.setdefault(found, file) != file:
                raise UsageError(
                    f"{shown(self.source)}: {found} could belong to {shown(owners[found])} or to {shown(file)}"
                )
        absent = [shown(file) for file, found in zip(self.files, paired, strict=True) if found is None]
        if absent and (complete or not owners):
            raise UsageError(f"{shown(self.source)} has no label for {some(absent)}")
        unused = [name for name in names if name not in owners]
        return paired, [LABELS_UNUSED(shown(self.source), count=len(unused), rows=unused[:50])] if unused else []

    def _closest(self, file: Path, names: Sequence[str]) -> str | None:
        own = _parts(str(file))
        likeness = [sum(a == b for a, b in zip(own, _parts(name), strict=False)) for name in names]
        best = [name for name, like in zip(names, likeness, strict=True) if like == max(likeness)]
        if len(best) > 1:
            raise UsageError(f"{shown(self.source)}: the label of {shown(file)} could be any of {some(best)}")
        return best[0] if best else None


def _parts(name: str) -> tuple[str, ...]:
    """Return a path's stem, and then its folders from the innermost."""
    path = PurePosixPath(name_key(name))
    return path.stem, *path.parent.parts[::-1]


def cropped(frames: Iterable[Frame]) -> list[Finding]:
    count = sum(frame.loses_edges for frame in frames)
    return [LABELS_CROPPED(count=count)] if count else []


def placed(boxes: Boxes, frame: Frame) -> Boxes:
    """Return an image's boxes as they lie in the model's input. Those that a crop cuts away are left out."""
    corners = frame.place(boxes.corners.reshape(-1, 2, 2))
    if frame.loses_edges:
        corners = corners.clip(0, frame.size)
    is_left = np.logical_or((corners[:, 1] > corners[:, 0]).all(axis=1), not frame.loses_edges)
    return replace(boxes, corners=corners.reshape(-1, 4)).only(is_left)
