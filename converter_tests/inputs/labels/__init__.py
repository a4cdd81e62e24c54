"""Reads the right answers for the user's inputs, from the formats in which people have them."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from ...core.errors import UsageError
from ...core.files import shown, walk
from ...core.task import TaskKind
from . import arrays, coco, masks, of_classes, pictures, yolo
from .request import LabelRequest, Read


@dataclass(frozen=True)
class Format:
    words: str
    tasks: tuple[TaskKind, ...]  # that its labels can serve, the likeliest first
    read: Callable[[LabelRequest], Read]


def _read_png(request: LabelRequest) -> Read:
    return pictures.read(request) if request.task.kind is TaskKind.PICTURE else masks.read(request)


CLASSES = Format("classes", (TaskKind.CLASSES, TaskKind.EMBEDDING), of_classes.read)
NEXT = Format("next tokens", (TaskKind.TOKENS,), arrays.read_next)
YOLO = Format("YOLO boxes or poses", (TaskKind.BOXES, TaskKind.KEYPOINTS), yolo.read)
COCO = Format("COCO boxes or keypoints", (TaskKind.BOXES, TaskKind.KEYPOINTS, TaskKind.VALUES), coco.read)
MASKS = Format("masks or pictures", (TaskKind.MASKS, TaskKind.PICTURE), _read_png)
PICTURES = Format("pictures", (TaskKind.PICTURE,), pictures.read)
ARRAYS = Format("arrays", tuple(kind for kind in TaskKind if kind is not TaskKind.BOXES), arrays.read)

_FILES = {".yaml": YOLO, ".yml": YOLO, ".json": COCO, ".npy": ARRAYS, ".npz": ARRAYS}
_IN_FOLDERS = {".png": MASKS, ".npy": ARRAYS, ".txt": YOLO}


def format_of(source: str | Path, inputs: Collection[Path] = ()) -> Format:
    if isinstance(source, str):
        return NEXT if source == "next" else CLASSES
    if not source.is_dir():
        return _FILES.get(source.suffix.lower(), CLASSES)
    files = set(map(Path, walk(str(source))))
    suffixes = [file.suffix.lower() for file in files.difference(inputs) or files]  # labels may lie beside the inputs
    commonest = max(_IN_FOLDERS, key=suffixes.count)
    if commonest not in suffixes and files.isdisjoint(inputs) and not set(suffixes).isdisjoint(pictures.SUFFIXES):
        return PICTURES
    if commonest not in suffixes:
        raise UsageError(
            f"{shown(source)} holds no pictures, .png masks, .npy arrays or YOLO .txt files. "
            "If each image lies in a folder named after its class, give --labels folder"
        )
    return _IN_FOLDERS[commonest]
