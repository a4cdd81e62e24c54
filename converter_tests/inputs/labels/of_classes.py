"""Which class each input shows, by its folder, its name or a table."""

import re
from pathlib import Path

import numpy as np

from ...core.files import digest, shown
from ...core.finding import Finding
from ...core.task import TaskKind
from ...model.exam import Labels
from .classes import Classes, Identities
from .folders import identities, read_folders
from .request import Read, Request
from .table import read_table


def read(request: Request) -> Read:
    """Each label is a set, since a name may stand for several classes."""
    files = request.files
    is_embedding = request.task.kind is TaskKind.EMBEDDING
    classes = Identities() if is_embedding else Classes(max(request.output.size, 2), request.class_names)
    findings: list[Finding] = []
    if request.source == "folder" and is_embedding:
        found = list(map(classes.find, identities(request)))
    elif request.source == "folder":
        found, findings = read_folders(request, classes)
    elif request.source == "filename" and is_embedding:  # alice_02.png
        found = [classes.require(re.sub(r"[\s_.(-]+[0-9]*\)?$", "", file.stem), shown(file)) for file in files]
    elif request.source == "filename":
        found = [_from_name(file, classes) for file in files]
    else:
        table = read_table(request.path, classes, files)
        found = [table.labels[file] for file in files]
        findings = request.unused(table.unused)
    if request.output.size == 1:  # one score, for the second of two classes
        return Labels(lambda number: np.array([1 in found[number]]), digest(found)), findings
    return Labels(found.__getitem__, digest(found)), findings


def _from_name(file: Path, classes: Classes) -> set[int]:
    """The longest start of the name that is a class: Egyptian_cat_02.png, 285_kitchen.png."""
    ends = [match.start() for match in re.finditer(r"[\s_.(-]|$", file.stem)]
    found = (classes.find(file.stem[:end]) for end in reversed(ends))
    return next(filter(None, found), None) or classes.require(file.stem, shown(file))
