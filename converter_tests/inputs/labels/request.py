"""What every reader of labels gets, and where an image lies in the model's input, so that labels can follow it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from ...compare.boxes import Boxes
from ...compare.masks import IGNORED
from ...core.errors import UsageError, some
from ...core.files import shown, walk
from ...core.finding import Finding, FindingKind, Severity
from ...core.model_settings import Resize
from ...core.sample import Outputs
from ...model.evaluation import Labels, Task
from ...sources.media import image_size
from ..images import Frame, Preparation, Size
from .classes import Pairing

_RAMP_ERROR = 0.02  # of the range of grey: what rounding and resampling may add to a straight ramp
_MEASURING_ERROR = 0.2  # pixels. An edge that is this near to a whole number lies on it

LABELS_CROPPED = FindingKind(
    "labels-cropped", Severity.UNCHECKED, "the labels of what the crop cuts off {count} of the images"
)


@dataclass(frozen=True)
class Placement:
    source: Size  # of the image
    size: Size  # of the input
    start: tuple[float, float]  # where the image's top left corner lands in the input
    end: tuple[float, float]  # and its bottom right corner

    @classmethod
    def fitted(cls, source: Size, size: Size, resize: Resize) -> "Placement":
        start, end = Frame(source, size, resize).place(np.array([(0, 0), source])).tolist()
        return cls(source, size, tuple(start), tuple(end))

    @classmethod
    def measured(cls, source: Size, preprocess: Callable[[Image.Image], torch.Tensor]) -> "Placement":
        """Send ramps of grey through a model's own preprocessing, since each library has other settings."""
        dither = np.random.default_rng(0).random(source[::-1])  # so that 8 bits give a straight ramp on average

        def processed(grey: np.ndarray | float) -> np.ndarray:
            pixels = (255 * grey + dither).astype(np.uint8)
            tensor = preprocess(Image.fromarray(pixels).convert("RGB"))
            return tensor.reshape(-1, *tensor.shape[-2:])[0].double().numpy()

        contrast = processed(1.0) - processed(0.0)
        is_image = np.abs(contrast) > 0.99 * np.abs(contrast).max()  # padding is the same in both

        def edges(ramp: np.ndarray, axis: int) -> tuple[float, float]:
            # Taking away the opposite ramp cancels the normalisation's offset, and the bias of rounding.
            seen = 0.5 + (processed(ramp) - processed(1 - ramp))[is_image] / contrast[is_image] / 2
            places = np.nonzero(is_image)[axis]
            counts = np.bincount(places)
            means = np.bincount(places, seen)[counts > 0] / counts[counts > 0]
            return _edges(np.flatnonzero(counts) + 0.5, means, ramp.size)

        across, down = ((np.arange(side) + 0.5) / side for side in source)
        (left, right), (top, bottom) = edges(across, 1), edges(down[:, None], 0)
        return cls(source, (contrast.shape[1], contrast.shape[0]), (left, top), (right, bottom))

    @property
    def loses_edges(self) -> bool:
        return bool(min(*self.start, *np.subtract(self.size, self.end)) <= -1)

    def points(self, points: np.ndarray) -> np.ndarray:
        """Map x and y, along the last axis, from the image's pixels to the input's."""
        return np.asarray(points * np.subtract(self.end, self.start) / self.source + self.start)

    def boxes(self, boxes: Boxes) -> Boxes:
        """Those that a crop cuts away are left out, and such keypoints lose their labels."""
        corners = self.points(boxes.corners.reshape(-1, 2, 2))
        if self.loses_edges:
            corners = corners.clip(0, self.size)
        is_left = np.logical_or((corners[:, 1] > corners[:, 0]).all(axis=1), not self.loses_edges)
        placed = replace(boxes, corners=corners.reshape(-1, 4))
        if boxes.points is not None:
            points = self.points(boxes.points)
            is_inside = ((points >= 0) & (points <= self.size)).all(axis=-1, keepdims=True)
            growth = np.prod(np.subtract(self.end, self.start) / self.source)
            placed = replace(placed, points=np.where(is_inside, points, np.nan), areas=boxes.object_areas * growth)
        return placed.only(is_left)

    def mask(self, classes: np.ndarray) -> np.ndarray:
        """Padding does not count."""
        columns, rows = (
            np.floor((np.arange(new) + 0.5 - start) * old / (end - start)).astype(int).clip(-1, old) + 1
            for old, new, start, end in zip(self.source, self.size, self.start, self.end, strict=True)
        )
        return np.pad(classes, 1, constant_values=IGNORED)[np.ix_(rows, columns)]


def _edges(places: np.ndarray, ramp: np.ndarray, side: int) -> tuple[float, float]:
    """Return where a ramp from 0 to 1 begins and ends, given its values at these pixels of one axis."""
    # Resampling flattens the ramp at the ends of the image and of the input.
    places, ramp = places[1:-1], ramp[1:-1]
    inner = np.abs(ramp - 0.5) < 0.5 - min(2 / side, 0.25)
    places, ramp = places[inner], ramp[inner]
    if len(places) > 1:
        slope, offset = np.polyfit(places, ramp, 1)
        if slope > 0 and np.abs(slope * places + offset - ramp).max() < _RAMP_ERROR + 0.5 / side:
            edges = (np.array([0, 1]) - offset) / slope
            start, end = np.where(np.abs(edges - edges.round()) < _MEASURING_ERROR, edges.round(), edges).tolist()
            return start, end
    raise UsageError(
        "the model's own preprocessing does more than resize, crop and pad, so labels cannot follow it. "
        "Give inputs that are already processed as .npy files, with labels to match"
    )


def cropped(placements: Iterable[Placement]) -> list[Finding]:
    count = sum(placement.loses_edges for placement in placements)
    return [LABELS_CROPPED(count=count)] if count else []


Read = tuple[Labels, list[Finding]]

LABELS_UNUSED = FindingKind(
    "labels-unused", Severity.UNCHECKED, "{count} of the labels in {subject}, which name no input: {rows:5}"
)


@dataclass(frozen=True)
class LabelRequest:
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
    preparation: Preparation = field(default_factory=Preparation)  # of the input images

    @property
    def path(self) -> Path:
        return Path(self.source)

    @property
    def wants_points(self) -> bool:
        form = self.task.box_form
        return form is None or form.point_shape is not None

    def placement(self, file: Path, stated: Size | None = None) -> Placement:
        """An array is taken to be its whole image, at the size that the labels state."""
        if self.size is None:
            raise UsageError(f"{shown(self.source)} labels places in images, but the model takes no image")
        if file.suffix.lower() in (".npy", ".npz"):
            return Placement.fitted(stated or self.size, self.size, Resize.STRETCH)
        source = image_size(file)
        return self.own_placement(source) if self.own_placement else Placement.fitted(source, self.size, self.resize)

    def require_points(self, count: int) -> None:
        """Refuse poses of so many keypoints, unless the output has as many."""
        form = self.task.box_form
        shape = form.point_shape if form else None
        if not (count == shape[0] if shape else self.output.size in (2 * count, 3 * count)):
            has = f"boxes have {shape[0]}" if shape else f"output of shape {self.output.shape} has no x and y for each"
            raise ValueError(
                f"it has {count} keypoints, but the model's {has}. If that holds heat maps, turn them into points "
                "with --decode"
            )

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

    def pair_files(
        self, suffix: str | tuple[str, ...], complete: bool = True
    ) -> tuple[list[Path | None], list[Finding]]:
        """Return each input's file in the folder of labels, and report the others."""
        files = (Path(file).relative_to(self.path) for file in walk(str(self.path)) if file.lower().endswith(suffix))
        # Labelling tools leave their list of classes among the labels.
        names, findings = self.pair((str(file) for file in files if file.name != "classes.txt"), complete)
        return [self.path / name if name else None for name in names], findings

    def unused(self, rows: Sequence[str]) -> list[Finding]:
        return [LABELS_UNUSED(shown(self.source), count=len(rows), rows=list(rows[:50]))] if rows else []
