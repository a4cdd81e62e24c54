"""COCO's JSON format, for boxes and for keypoints."""

import contextlib
import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np

from ...compare import keypoints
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
    area: float = 0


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
    count = _keypoint_count(file, request, [one for annotations, _ in each for one in annotations])
    if request.task.kind is TaskKind.BOXES:
        listed = (file.decode(raw, _Category) for raw in file.lists.categories)
        categories = {one.id: one.name for one in listed}
        annotated = {one.category_id for annotations in by_image.values() for _, one in annotations}
        boxes = [place.boxes(_with_points(_boxes(file, own, categories), own, count)) for own, place in each]
        truths, on_classes = with_model_classes(request, boxes, categories, annotated & categories.keys())
        findings += on_classes
    else:
        truths = [place.boxes(_with_points(_around_points(own, place), own, count)) for own, place in each]
    stamp = digest([[one for _, one in annotations] for annotations, _ in each], placements)
    labels = Labels(truths.__getitem__, stamp, count)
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


def _keypoint_count(file: _File, request: LabelRequest, annotations: Annotations) -> int:
    """Return how many keypoints each pose has, or 0 if only boxes are compared."""
    poses = [(raw, one) for raw, one in annotations if one.keypoints] if request.wants_points else []
    if annotations and not poses and request.task.kind is not TaskKind.BOXES:
        shape = request.output.shape
        problem = f"it has no keypoints, and the output of shape {shape} is in no known form of boxes; see --decode"
        raise file.error(annotations[0][0], problem)
    for raw, one in poses:
        if len(one.keypoints) % 3 or len(one.keypoints) != len(poses[0][1].keypoints):
            raise file.error(raw, f"its {len(one.keypoints)} numbers are not x, y and a visibility for each keypoint")
        try:
            request.require_points(len(one.keypoints) // 3)
        except ValueError as error:
            raise file.error(raw, str(error)) from None
    return len(poses[0][1].keypoints) // 3 if poses else 0


def _around_points(annotations: Annotations, placement: Placement) -> Boxes:
    """A lone object needs no box. Without one, it is as large as the image."""
    table = np.array([one.bbox if len(one.bbox) == 4 else (0, 0, *placement.source) for _, one in annotations])
    table = table.reshape(-1, 4)
    return Boxes.of(np.hstack([table[:, :2], table[:, :2] + table[:, 2:]]), np.zeros(len(table)))


def _with_points(boxes: Boxes, annotations: Annotations, count: int) -> Boxes:
    if not count:
        return boxes
    table = np.array([one.keypoints or [0] * 3 * count for _, one in annotations], float).reshape(-1, count, 3)
    stated = np.array([one.area for _, one in annotations], float)
    areas = np.where(stated > 0, stated, keypoints.areas_in(boxes.corners))
    return replace(boxes, points=np.where(table[..., 2:] > 0, table[..., :2], np.nan), areas=areas)
