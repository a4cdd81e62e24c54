"""Labelled images: which class each one shows, and how often each model says so."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ...core.case import Recipe
from ...core.errors import UsageError, some
from ...core.files import shown
from ...core.result import Recognition
from .classes import Classes
from .label_table import read_table


def read_labels(
    recipe: Recipe, files: Sequence[Path], count: int, unchecked: list[str] | None = None
) -> list[set[int]]:
    """Return each file's right classes. A line on the labels that have no file is added to `unchecked`."""
    if not files:
        raise UsageError("--labels needs images: give them with --input")
    classes = Classes(count, recipe.classes)
    if recipe.labels == "folder":
        return [classes.require(file.parent.name, shown(file)) for file in files]
    if recipe.labels == "filename":
        return [_from_name(file, classes) for file in files]
    table = read_table(Path(recipe.labels), classes, files)
    if absent := [shown(file) for file in files if file not in table.labels]:
        raise UsageError(f"{shown(recipe.labels)} has no label for {some(absent)}")
    if table.unused and unchecked is not None:
        rows = some(table.unused, 5)
        unchecked.append(f"{len(table.unused)} of the rows in {shown(recipe.labels)}, which name no input: {rows}")
    return [table.labels[file] for file in files]


def _from_name(file: Path, classes: Classes) -> set[int]:
    """The longest start of the name that is a class: Egyptian_cat_02.png, 285_kitchen.png."""
    ends = [match.start() for match in re.finditer(r"[\s_.(-]|$", file.stem)]
    found = (classes.find(file.stem[:end]) for end in reversed(ends))
    return next(filter(None, found), None) or classes.require(file.stem, shown(file))


def class_count(scores: np.ndarray) -> int:
    if scores.size < 2 or scores.size != max(scores.shape):
        raise UsageError(f"--labels needs a classifier, but the model's first output has shape {scores.shape}")
    return scores.size


def recognise(
    labels: Sequence[set[int]], expected: Sequence[np.ndarray], actual: Sequence[np.ndarray], max_errors: int | None
) -> Recognition:
    """Inputs past the labelled ones were derived, and do not count."""
    wanted, found = ([int(np.argmax(scores)) for scores in side[: len(labels)]] for side in (expected, actual))
    right, converted = (sum(a in label for a, label in zip(side, labels, strict=True)) for side in (wanted, found))
    agreeing = sum(a == b for a, b in zip(wanted, found, strict=True))
    return Recognition(
        len(labels), right, converted, agreeing, len(labels) - right if max_errors is None else max_errors
    )
