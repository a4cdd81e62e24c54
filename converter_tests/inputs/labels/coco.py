"""COCO's JSON format, for boxes and for keypoints."""

import contextlib
import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np

from ...compare.boxes import Boxes
from ...core.errors import UsageError
from ...core.files import MIB, digest, read_text, shown
from ...core.task import TaskKind
from ...model.evaluation import Labels
from .readings import with_model_classes
from .request import LabelRequest, Placement, Read, cropped

MAX_SIZE = 512 * MIB
_Entry = TypeVar("_Entry")


@dataclass(frozen=True)
class _Image:
    id: int | str
    file_name: str
    width: float = 0
    height: float = 0


@dataclass(frozen=True)
class _Category:
    id: int
    name: str = ""


@dataclass(frozen=True)
class _Annotation:
    image_id: int | str
    category_id: int = 1
    bbox: tuple[float, ...] = ()
    keypoints: tuple[float, ...] = ()
    iscrowd: int | bool = 0


@dataclass(frozen=True)
class _Lists:
    images: list[msgspec.Raw]
    annotations: list[msgspec.Raw]
    categories: list[msgspec.Raw]


class _File:
    """Its entries stay text until they are needed, so that each can be traced to its line."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._text = read_text(path, MAX_SIZE).encode()
        try:
            self.lists = msgspec.json.decode(self._text, type=_Lists)
        except msgspec.ValidationError as error:
            raise UsageError(f"{shown(path)}, line 1: this is not COCO's format: {error}") from None
        except msgspec.DecodeError as error:
            byte = re.search(r"byte (\d+)", str(error))
            raise self._error_at(int(byte[1]) if byte else len(self._text), str(error)) from None
        except RecursionError:
            raise UsageError(f"{shown(path)} is nested too deeply to read") from None

    def decode(self, raw: msgspec.Raw, kind: type[_Entry]) -> _Entry:
        try:
            return msgspec.json.decode(raw, type=kind, strict=False)
        except msgspec.DecodeError as error:
            raise self.error(raw, str(error)) from None

    def error(self, raw: msgspec.Raw, problem: str) -> UsageError:
        with contextlib.suppress(KeyError, TypeError):
            problem = f"the entry with id {json.loads(bytes(raw))['id']}: {problem}"
        return self._error_at(self._text.find(bytes(raw)), problem)

    def _error_at(self, byte: int, problem: str) -> UsageError:
        line = self._text.count(b"\n", 0, byte) + 1
        return UsageError(f"{shown(self.path)}, line {line}: {problem}")


Annotations = Sequence[tuple[msgspec.Raw, _Annotation]]


def read(request: LabelRequest) -> Read:
    file = _File(request.path)
    images: dict[str, tuple[msgspec.Raw, _Image]] = {}
    by_image: dict[int | str, list[tuple[msgspec.Raw, _Annotation]]] = {}
    for raw in file.lists.images:
        image = file.decode(raw, _Image)
        if image.file_name in images or image.id in by_image:
            raise file.error(raw, "an earlier image has the same id or file_name")
        images[image.file_name] = raw, image
        by_image[image.id] = []
    for raw in file.lists.annotations:
        annotation = file.decode(raw, _Annotation)
        if annotation.image_id not in by_image:
            raise file.error(raw, f"no image has the id {annotation.image_id!r}")
        by_image[annotation.image_id].append((raw, annotation))
    names, findings = request.pair(images)
    paired = [images[str(name)] for name in names]
    placements = [_placement(request, path, file, *entry) for path, entry in zip(request.files, paired, strict=True)]
    each = [(by_image[image.id], placement) for (_, image), placement in zip(paired, placements, strict=True)]
    truths: list[Any]
    if request.task.kind is TaskKind.BOXES:
        listed = (file.decode(raw, _Category) for raw in file.lists.categories)
        categories = {one.id: one.name for one in listed}
        annotated = {one.category_id for annotations in by_image.values() for _, one in annotations}
        boxes = [placement.boxes(_boxes(file, annotations, categories)) for annotations, placement in each]
        truths, on_classes = with_model_classes(request, boxes, categories, annotated & categories.keys())
        findings += on_classes
    else:
        truths = [_points(file, annotations, placement, request.output) for annotations, placement in each]
    stamp = digest([[one for _, one in annotations] for annotations, _ in each], placements)
    labels = Labels(truths.__getitem__, stamp, are_points=request.task.kind is TaskKind.VALUES)
    return labels, [*findings, *cropped(placements)]


def _placement(request: LabelRequest, path: Path, file: _File, raw: msgspec.Raw, image: _Image) -> Placement:
    stated = (round(image.width), round(image.height)) if image.width > 0 and image.height > 0 else None
    placement = request.placement(path, stated)
    if stated and stated != placement.source:
        sizes = "{}x{}, and not {}x{}".format(*placement.source, *stated)
        raise file.error(raw, f"{shown(path)} is {sizes}, so its labels would lie elsewhere")
    return placement


def _boxes(file: _File, annotations: Annotations, categories: Collection[int]) -> Boxes:
    for raw, one in annotations:
        if len(one.bbox) != 4 or min(one.bbox[2:]) < 0:
            raise file.error(raw, "its bbox must be a left, a top, a width and a height")
        if one.category_id not in categories:
            raise file.error(raw, f"no category has the id {one.category_id}")
    table = np.array([one.bbox for _, one in annotations], float).reshape(-1, 4)
    corners = np.hstack([table[:, :2], table[:, :2] + table[:, 2:]])
    boxes = Boxes.of(corners, np.array([one.category_id for _, one in annotations]))
    return replace(boxes, crowds=np.array([bool(one.iscrowd) for _, one in annotations], bool))


def _points(file: _File, annotations: Annotations, placement: Placement, output: np.ndarray) -> np.ndarray | None:
    """Return x and y of each point, with NaN for one that is not labelled or not in the input."""
    if annotations and not any(one.keypoints for _, one in annotations):
        raise file.error(
            annotations[0][0],
            f"it has no keypoints, and the output of shape {output.shape} is in no known form of boxes; see --decode",
        )
    labelled = [(raw, one) for raw, one in annotations if any(one.keypoints[2::3])]
    if not labelled:
        return None
    if len(labelled) > 1:
        raise file.error(labelled[1][0], "its image has other keypoints too, and only one set an image is compared")
    raw, annotation = labelled[0]
    count, rest = divmod(len(annotation.keypoints), 3)
    if rest or output.size not in (2 * count, 3 * count):
        raise file.error(
            raw,
            f"its {len(annotation.keypoints)} numbers are not x, y and a visibility for each point of an output of "
            f"shape {output.shape}. If that holds heat maps, turn them into points with --decode",
        )
    table = np.reshape(annotation.keypoints, (count, 3))
    points = placement.points(table[:, :2])
    is_seen = (table[:, 2] > 0) & ((points >= 0) & (points <= placement.size)).all(axis=1)
    return np.where(is_seen[:, None], points, np.nan)
