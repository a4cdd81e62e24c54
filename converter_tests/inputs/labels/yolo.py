"""YOLO's labels: a text file for each image, and a ``data.yaml`` that names the classes."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import yaml

from ...compare.average_precision import Boxes
from ...core.errors import UsageError
from ...core.files import digest, read_text, shown, walk
from ...core.finding import FindingKind, Severity
from ...core.yaml_files import read_nodes
from ...model.exam import Labels
from .categories import model_classes
from .request import Read, Request, cropped, placed

_NESTING = 8
_SLACK = 0.05  # by which rounding and sloppy tools take a coordinate out of [0, 1]

NO_LABEL_FILE = FindingKind(
    "no-label-file", Severity.NOTE, "{count} images have no label file, so they count as showing no object: {files:5}"
)


def read(request: Request) -> Read:
    if request.path.is_dir():
        names = None
        texts = [file for file in walk(str(request.path)) if file.lower().endswith(".txt")]
        paired, findings = request.pair((one for one in texts if Path(one).name != "classes.txt"), complete=False)
        files = [Path(one) if one else None for one in paired]
    else:
        names = _names(request.path)
        files = list(map(_file_of, request.files))
        findings = []
        if not any(files):
            raise UsageError(
                f"{shown(request.path)}: no input has a label file. That of images/a.jpg is labels/a.txt or "
                "images/a.txt. If they lie elsewhere, give their folder to --labels"
            )
    truths = [_boxes(file, len(names) if names else None) for file in files]
    if names is None:
        names = dict.fromkeys(range(1 + max(int(one.classes.max(initial=0)) for one in truths)), "")
    classes = model_classes(request, names)
    frames = list(map(request.frame, request.files))
    for number, (boxes, frame) in enumerate(zip(truths, frames, strict=True)):
        own = np.array([classes[one] for one in boxes.classes], int)
        truths[number] = placed(replace(boxes, corners=boxes.corners * np.tile(frame.source, 2), classes=own), frame)
    empty = [shown(image) for image, file in zip(request.files, files, strict=True) if file is None]
    findings += [NO_LABEL_FILE(count=len(empty), files=empty[:50])] if empty else []
    stamp = digest([(one.corners.tobytes(), one.classes.tobytes()) for one in truths])
    return Labels(truths.__getitem__, stamp), [*findings, *cropped(frames)]


def _names(path: Path) -> dict[int, str]:
    """Nothing else in the file is read, least of all the script under `download`."""
    root = read_nodes(path, _NESTING)
    entries = {str(key.value): value for key, value in root.value} if isinstance(root, yaml.MappingNode) else {}
    names = entries.get("names")
    if isinstance(names, yaml.SequenceNode) and names.value:
        return dict(enumerate(str(node.value) for node in names.value))
    if isinstance(names, yaml.MappingNode) and names.value:
        by_number = {str(key.value): str(node.value) for key, node in names.value}
        if by_number.keys() == set(map(str, range(len(names.value)))):
            return {int(number): name for number, name in by_number.items()}
    line = (names.start_mark.line if names else 0) + 1
    raise UsageError(f"{shown(path)}, line {line}: expected `names`, with a list of classes or their numbers from 0")


def _file_of(image: Path) -> Path | None:
    parts = list(image.parts)
    if "images" in parts[:-1]:
        parts[len(parts) - 1 - parts[::-1].index("images")] = "labels"
    candidates = Path(*parts).with_suffix(".txt"), image.with_suffix(".txt")
    return next((one for one in candidates if one.is_file()), None)


def _boxes(file: Path | None, classes: int | None) -> Boxes:
    """Return the boxes in shares of the image."""
    lines = read_text(file).split("\n") if file else []
    rows = [
        _row(line.split(), classes, f"{shown(str(file))}, line {number}")
        for number, line in enumerate(lines, 1)
        if line.strip() and not line.lstrip().startswith("#")
    ]
    table = np.array(rows, float).reshape(-1, 5)
    return Boxes.of(table[:, 1:], table[:, 0])


def _row(words: list[str], classes: int | None, place: str) -> list[float]:
    try:
        kind, *numbers = map(float, words)
    except ValueError:
        raise UsageError(f"{place}: expected numbers with spaces between them, not {' '.join(words)[:80]!r}") from None
    if len(numbers) < 4 or len(numbers) % 2:
        raise UsageError(f"{place}: expected a class with a centre, a width and a height, not {len(words)} numbers")
    if not (math.isfinite(kind) and kind.is_integer() and 0 <= kind < (classes or 100_000)):
        raise UsageError(f"{place}: {words[0]} is not a class's number" + (f" below {classes}" if classes else ""))
    if not all(-_SLACK <= number <= 1 + _SLACK for number in numbers):
        raise UsageError(f"{place}: coordinates must be shares of the image, from 0 to 1, and not pixels")
    if len(numbers) > 4:  # an outline
        return [kind, min(numbers[::2]), min(numbers[1::2]), max(numbers[::2]), max(numbers[1::2])]
    x, y, width, height = numbers
    if min(width, height) < 0:
        raise UsageError(f"{place}: the box has a negative width or height")
    return [kind, x - width / 2, y - height / 2, x + width / 2, y + height / 2]
