"""Labelled images: which class each one shows."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..core.errors import UsageError, some
from ..core.files import shown
from ..core.finding import Finding, FindingKind, Severity
from ..core.model_settings import Recipe
from .classes import Classes
from .label_table import read_table

LABELS_UNUSED = FindingKind(
    "labels-unused", Severity.UNCHECKED, "{count} of the rows in {subject}, which name no input: {rows:5}"
)


def read_labels(recipe: Recipe, files: Sequence[Path], count: int) -> tuple[list[set[int]], list[Finding]]:
    """Return each file's right classes, and a finding on the labels that have no file."""
    if not files:
        raise UsageError("--labels needs images: give them with --input")
    classes = Classes(count, recipe.classes)
    if recipe.labels == "folder":
        return [classes.require(file.parent.name, shown(file)) for file in files], []
    if recipe.labels == "filename":
        return [_from_name(file, classes) for file in files], []
    table = read_table(Path(recipe.labels), classes, files)
    absent = [shown(file) for file in files if file not in table.labels]
    if absent:
        raise UsageError(f"{shown(recipe.labels)} has no label for {some(absent)}")
    unused = LABELS_UNUSED(shown(recipe.labels), count=len(table.unused), rows=list(table.unused))
    return [table.labels[file] for file in files], [unused] if table.unused else []


def _from_name(file: Path, classes: Classes) -> set[int]:
    """The longest start of the name that is a class: Egyptian_cat_02.png, 285_kitchen.png."""
    ends = [match.start() for match in re.finditer(r"[\s_.(-]|$", file.stem)]
    found = (classes.find(file.stem[:end]) for end in reversed(ends))
    return next(filter(None, found), None) or classes.require(file.stem, shown(file))


def class_count(scores: np.ndarray) -> int:
    if scores.size < 2 or scores.size != max(scores.shape):
        raise UsageError(f"--labels needs a classifier, but the model's first output has shape {scores.shape}")
    return scores.size
