"""YOLO's labels: a text file for each image, and a ``data.yaml`` that describes the set."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import yaml

from ...compare.boxes import Boxes
from ...core.errors import UsageError
from ...core.files import digest, read_text, shown
from ...core.finding import Finding, FindingKind, Severity
from ...core.sample import Outputs
from ...core.yaml_files import read_nodes
from ...model.evaluation import Labels
from .readings import SAME_OBJECT, choose, detections, with_model_classes
from .request import LabelRequest, Placement, Read, cropped

_NESTING = 8
_MOST_CLASSES = 100_000
_SLACK = 0.05  # by which rounding and sloppy tools take a coordinate out of [0, 1]

NO_LABEL_FILE = FindingKind(
    "no-label-file", Severity.NOTE, "{count} images have no label file, so they count as showing no object: {files:5}"
)


@dataclass(frozen=True)
class _YoloRow:
    """A class, and then a box, an outline, or a box with its keypoints."""

    place: str
    kind: int
    numbers: tuple[float, ...]


def read(request: LabelRequest) -> Read:
    names: dict[int, str] = {}
    pose_length = None
    form = request.task.box_form
    if request.path.is_dir():
        files, findings = request.pair_files(".txt", complete=False)
    else:
        names, pose_length = _described(request.path)
        files, findings = list(map(_file_of, request.files)), []
        if not any(files):
            raise UsageError(
                f"{shown(request.path)}: no input has a label file. That of images/a.jpg is labels/a.txt or "
                "images/a.txt. If they lie elsewhere, give their folder to --labels"
            )
    rows = [_rows(file, len(names), pose_length) if file else [] for file in files]
    placements = list(map(request.placement, request.files))
    are_poses, on_poses = (True, []) if pose_length or not form else _are_poses(request, rows, placements)
    count = _keypoint_count(request, rows) if are_poses and request.wants_points else 0
    truths = [_boxes(own, are_poses, placement, count) for own, placement in zip(rows, placements, strict=True)]
    names = names or dict.fromkeys(range(1 + max((row.kind for own in rows for row in own), default=0)), "")
    truths, on_classes = with_model_classes(request, truths, names, names.keys()) if form else (truths, [])
    empty = [shown(image) for image, file in zip(request.files, files, strict=True) if file is None]
    findings += [NO_LABEL_FILE(count=len(empty), files=empty[:50])] if empty else []
    stamp = digest([[np.asarray(part).tolist() for part in (one.corners, one.classes, one.points)] for one in truths])
    return Labels(truths.__getitem__, stamp, count), [*findings, *on_poses, *on_classes, *cropped(placements)]


def _described(path: Path) -> tuple[dict[int, str], int | None]:
    """Return the classes, and how many numbers a pose has. Nothing else is read, least of all the `download` script."""
    root = read_nodes(path, _NESTING)
    entries = {str(key.value): value for key, value in root.value} if isinstance(root, yaml.MappingNode) else {}

    def expected(key: str, words: str) -> UsageError:
        line = entries[key].start_mark.line + 1 if key in entries else 1
        return UsageError(f"{shown(path)}, line {line}: expected `{key}`, with {words}")

    count = _count(entries.get("nc"))
    names = _names(entries["names"]) if "names" in entries else dict.fromkeys(range(count), "")
    if "nc" in entries and (not count or (names and count != len(names))):
        raise expected("nc", f"the number of classes, which is {len(names)} in `names`" if names else "a number")
    if not names:
        raise expected("names", "a list of classes or their numbers from 0; or `nc`, with how many there are")
    if "kpt_shape" not in entries:
        return names, None
    shape = list(map(_count, entries["kpt_shape"].value)) if isinstance(entries["kpt_shape"], yaml.SequenceNode) else []
    if shape[1:] not in ([2], [3]) or not shape[0]:
        raise expected("kpt_shape", "the number of keypoints and 2 or 3 values for each, such as [17, 3]")
    return names, 4 + math.prod(shape)


def _count(node: yaml.Node | None) -> int:
    """Return 0 for anything that is not a count."""
    text = node.value if isinstance(node, yaml.ScalarNode) else ""
    return int(text) if text.isdecimal() and float(text) <= _MOST_CLASSES else 0


def _names(node: yaml.Node) -> dict[int, str]:
    if isinstance(node, yaml.SequenceNode):
        return dict(enumerate(str(item.value) for item in node.value))
    pairs = node.value if isinstance(node, yaml.MappingNode) else ()
    by_number = {str(key.value): str(name.value) for key, name in pairs}
    is_whole = by_number.keys() == set(map(str, range(len(by_number))))
    return {number: by_number[str(number)] for number in range(len(by_number))} if is_whole else {}


def _file_of(image: Path) -> Path | None:
    parts = list(image.parts)
    if "images" in parts[:-1]:
        parts[len(parts) - 1 - parts[::-1].index("images")] = "labels"
    candidates = Path(*parts).with_suffix(".txt"), image.with_suffix(".txt")
    return next((one for one in candidates if one.is_file()), None)


def _rows(file: Path, classes: int, pose_length: int | None) -> list[_YoloRow]:
    rows = []
    for number, words in enumerate(map(str.split, read_text(file).split("\n")), 1):
        if not words or words[0].startswith("#"):
            continue
        place = f"{shown(file)}, line {number}"
        try:
            kind, *numbers = map(float, words)
        except ValueError:
            line = " ".join(words)[:80]
            raise UsageError(f"{place}: expected numbers with spaces between them, not {line!r}") from None
        if pose_length not in (None, len(numbers)):
            raise UsageError(f"{place}: `kpt_shape` asks for a class and {pose_length} numbers, not {len(numbers)}")
        if not (kind.is_integer() and 0 <= kind < (classes or _MOST_CLASSES)):
            raise UsageError(f"{place}: {words[0]} is not a class's number" + (f" below {classes}" if classes else ""))
        rows.append(_YoloRow(place, int(kind), tuple(numbers)))
    return rows


def _are_poses(
    request: LabelRequest, rows: Sequence[Sequence[_YoloRow]], placements: Sequence[Placement]
) -> tuple[bool, list[Finding]]:
    """Without a `kpt_shape`, long rows may be poses or outlines. The poses of a set all have one length."""
    every = [row.numbers for own in rows for row in own]
    length = len(every[0]) if len(set(map(len, every))) == 1 else 0
    if length <= 5:
        return False, []
    has_visibility = length % 3 == 1 and all(set(numbers[6::3]) <= {0, 1, 2} for numbers in every)
    if length % 2:
        return length % 3 == 1, []
    if has_visibility and any(2 in numbers[6::3] for numbers in every):
        return True, []
    if any(min(numbers) < -_SLACK for numbers in every):  # as a keypoint that is not labelled is marked
        return True, []

    def fit(number: int, outputs: Outputs, are_poses: bool) -> np.ndarray:
        truths = (_boxes(rows[number], one, placements[number]) for one in (are_poses, not are_poses))
        own, other = (detections(request, outputs, true)[1].max(axis=1, initial=0) for true in truths)
        return np.asarray((own >= other)[np.maximum(own, other) >= SAME_OBJECT])

    advice = "For poses, give a data.yaml that has their `kpt_shape`"
    return choose(request, {"as outlines": False, "as boxes with keypoints": True}, fit, advice)


def _keypoint_count(request: LabelRequest, rows: Sequence[Sequence[_YoloRow]]) -> int:
    """Return how many keypoints each pose has. Each has an x and a y, and maybe a visibility."""
    every = [row for own in rows for row in own]
    if not every:
        return 0
    length = len(every[0].numbers) - 4
    for row in every:
        if len(row.numbers) != length + 4 or length < 2:
            raise UsageError(
                f"{row.place}: expected a box and its keypoints, since the output of shape {request.output.shape} is "
                "in no known form of boxes; see --decode"
            )
    has_visibility = length % 3 == 0 and all(set(row.numbers[6::3]) <= {0, 1, 2} for row in every)
    count = length // 3 if has_visibility or length % 2 else length // 2
    try:
        request.require_points(count)
    except ValueError as error:
        raise UsageError(f"{every[0].place}: {error}") from None
    return count


def _boxes(rows: Sequence[_YoloRow], are_poses: bool, placement: Placement, points: int = 0) -> Boxes:
    """A row that is there twice counts once, as in Ultralytics. Each box keeps so many `points`."""
    distinct = {(row.kind, *_corners(row, are_poses)): row for row in rows}
    table = np.array(list(distinct), float).reshape(-1, 5)
    boxes = Boxes.of(table[:, 1:], table[:, 0])
    if points:
        boxes = replace(boxes, points=np.reshape([_points(row, points) for row in distinct.values()], (-1, points, 2)))
    return placement.boxes(boxes.scaled(np.array(placement.source)))


def _points(row: _YoloRow, count: int) -> np.ndarray:
    """One that is not labelled has a visibility of 0, or without visibilities lies at 0, 0."""
    table = np.reshape(row.numbers[4:], (count, -1))
    is_labelled = table[:, 2] > 0 if table.shape[1] == 3 else np.abs(table).sum(axis=1) > 0
    return np.where(is_labelled[:, None], table[:, :2], np.nan)


def _corners(row: _YoloRow, is_pose: bool) -> tuple[float, float, float, float]:
    numbers = row.numbers[:4] if is_pose else row.numbers
    if len(numbers) < 4 or len(numbers) % 2:
        raise UsageError(
            f"{row.place}: expected a class with a centre, a width and a height, not {len(numbers) + 1} numbers"
        )
    if not all(-_SLACK <= number <= 1 + _SLACK for number in numbers):
        raise UsageError(f"{row.place}: coordinates must be shares of the image, from 0 to 1, and not pixels")
    if len(numbers) > 4:  # an outline
        return min(numbers[::2]), min(numbers[1::2]), max(numbers[::2]), max(numbers[1::2])
    x, y, width, height = numbers
    if min(width, height) < 0:
        raise UsageError(f"{row.place}: the box has a negative width or height")
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2
