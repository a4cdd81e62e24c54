"""Which class each input shows, by its folder, its name or a table."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ...core.errors import UsageError, some
from ...core.files import digest, shown
from ...core.finding import Finding
from ...core.sample import Outputs
from ...core.task import TaskKind
from ...model.evaluation import Labels
from ...sources.sentences import is_table
from .classes import Classes, Identities, split_of
from .readings import choose
from .request import LabelRequest, Read
from .table import read_beside_sentences, read_table

# A folder for each class, as torchvision's ImageFolder reads them: with any depth below, and sorted as text.

Level = list[Path]  # for each input, the folder that may stand for its class


def identities(request: LabelRequest) -> list[str]:
    """For an embedding: the outermost folders that tell the inputs apart, and are not a data set's splits."""
    levels = _levels(request)
    names = ([folder.name for folder in level] for level in levels)
    telling = (one for one in names if len(set(one)) > 1 and not all(map(split_of, one)))
    return next(telling, [folder.name for folder in levels[-1]])


def read_folders(request: LabelRequest, classes: Classes) -> tuple[list[set[int]], list[Finding]]:
    levels = _levels(request)
    named = [level for level in levels if any(classes.is_name(folder.name) for folder in level)]
    readings: dict[str, list[set[int]]] = {}
    is_stated = False
    for level in named or levels:
        like = f"from folders such as {shown(level[-1])}"
        for words, order in () if named else _orders(level, classes.count, request.roots):
            indices = {name: index for index, name in enumerate(order)}
            if all(folder.name in indices for folder in level):
                readings.setdefault(f"{like}, {words}", [{indices[folder.name]} for folder in level])
        stated = [classes.find(folder.name) for folder in level]
        if all(stated):
            is_stated = True
            readings[f"{like}, by their {'names' if named else 'numbers'}"] = stated
    if not readings:
        for folder in (named or levels)[-1]:
            classes.require(folder.name, shown(folder))

    def fit(number: int, outputs: Outputs, reading: list[set[int]]) -> list[bool]:
        scores = outputs[request.task.places[0]]
        return [int(scores.argmax() if scores.size > 1 else scores.item() > 0.5) in reading[number]]

    advice = "List the folders' names in the model's order, and give that to --classes"
    return choose(request, readings, fit, advice, is_guess=not is_stated)


def _levels(request: LabelRequest) -> list[Level]:
    """From each --input itself down to the folders that hold the files."""
    roots = set(request.roots)
    chains = []
    for file in request.files:
        depth = next((depth for depth, folder in enumerate(file.parents) if folder in roots), 0)
        chains.append(file.parents[: depth + 1][::-1])
    levels = [[chain[depth] for chain in chains] for depth in range(min(map(len, chains)))]
    innermost = [file.parent for file in request.files]
    return levels if innermost in levels else [*levels, innermost]


def _orders(level: Level, count: int, roots: Sequence[Path]) -> Iterator[tuple[str, list[str]]]:
    """Yield the lists of all the model's classes that these folders may be taken from."""
    above = level[0].parent
    if len(set(level)) > 1 or above in roots:  # a lone folder of inputs is no class, whatever lies beside it
        # Where a split lacks some classes, the one that the model was trained on has them all.
        for split in (above, *(one for one in sorted(above.parent.glob("*/")) if split_of(one.name))):
            names = sorted(folder.name for folder in split.glob("[!.]*/") if folder.name != "__MACOSX")
            if len(names) == count:
                yield f"in ImageFolder's order for {shown(split)}", names
    if all(folder.name.isdecimal() for folder in level):
        width = min(len(folder.name) for folder in level) if any(one.name.startswith("0") for one in level) else 1
        for first in (0, 1):
            numbers = [str(number).zfill(width) for number in range(first, first + count)]
            yield f"as the numbers from {first}", numbers
            yield f"in ImageFolder's order for the numbers from {first}", sorted(numbers)


def read(request: LabelRequest) -> Read:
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
    elif request.path in files or any(map(is_table, set(files))):
        found = _beside_sentences(request, classes)
    else:
        table = read_table(request.path, classes, files)
        found = [table.labels[file] for file in files]
        findings = request.unused(table.unused)
    if request.output.size == 1:  # one score, for the second of two classes
        return Labels(lambda number: np.array([1 in found[number]]), digest(found)), findings
    return Labels(found.__getitem__, digest(found)), findings


def _beside_sentences(request: LabelRequest, classes: Classes) -> list[set[int]]:
    """Each of the table's rows is one of the inputs."""
    files = list(dict.fromkeys(request.files))
    if files == [request.path] and is_table(request.path):
        labels = read_beside_sentences(request.path, classes)
        if len(labels) == len(request.files):
            return labels
    raise UsageError(
        "sentences take their labels from their own table, with a column for each. Give that one table as both "
        f"--input and --labels, where now they are {some(map(shown, files))} and {shown(request.path)}"
    )


def _from_name(file: Path, classes: Classes) -> set[int]:
    """The longest start of the name that is a class: Egyptian_cat_02.png, 285_kitchen.png."""
    ends = [match.start() for match in re.finditer(r"[\s_.(-]|$", file.stem)]
    found = (classes.find(file.stem[:end]) for end in reversed(ends))
    return next(filter(None, found), None) or classes.require(file.stem, shown(file))
