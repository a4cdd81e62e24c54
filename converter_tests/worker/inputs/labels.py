"""Labelled images: which class each one shows, and how often each model says so."""

import csv
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ...core.case import Recipe
from ...core.errors import UsageError, some, suggest
from ...core.files import INPUT_SUFFIXES, MIB, read_text, shown
from ...core.result import Recognition


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name.casefold()).strip()


class Classes:
    """Class indices by number or by name. Case, and spaces against underscores, do not matter."""

    def __init__(self, count: int, file: Path | None) -> None:
        self._count = count
        names: Sequence[str] = ()
        if file:
            names = [line.strip() for line in read_text(file, 16 * MIB).splitlines() if line.strip()]
            if len(names) != count:
                raise UsageError(f"{shown(file)} names {len(names)} classes, but the model has {count}")
        elif count == 1000:
            from torchvision.models import ResNet18_Weights

            names = ResNet18_Weights.IMAGENET1K_V1.meta["categories"]
        self._indices: dict[str, set[int]] = defaultdict(set)
        for index, name in enumerate(names):
            # ImageNet's own list reads "n02124075 Egyptian cat" and "tabby, tabby cat".
            for synonym in (name, *re.sub(r"^(n\d{8}) ", r"\1,", name).split(",")):
                self._indices[_plain(synonym)].add(index)

    def find(self, label: str) -> set[int]:
        """ImageNet has two classes called maillot, so a name can stand for several."""
        if named := self._indices.get(_plain(label)):
            return named
        number = re.fullmatch(r"([0-9]{1,9})(\.0*)?", label.strip())
        return {int(number[1])} if number and int(number[1]) < self._count else set()

    def require(self, label: str, place: str) -> set[int]:
        if found := self.find(label):
            return found
        hint = suggest(_plain(label), self._indices) if self._indices else " --classes gives the names."
        raise UsageError(f"{place}: {label!r} is neither a class name nor an index below {self._count}.{hint}")


def read_labels(recipe: Recipe, files: Sequence[Path], count: int) -> list[set[int]]:
    if not files:
        raise UsageError("--labels needs images: give them with --input")
    classes = Classes(count, recipe.classes)
    if recipe.labels == "folder":
        return [classes.require(file.parent.name, shown(file)) for file in files]
    if recipe.labels == "filename":
        return [_from_name(file, classes) for file in files]
    table = _read_table(Path(recipe.labels), classes, files)
    if absent := [file.name for file in files if file not in table]:
        raise UsageError(f"{shown(recipe.labels)} has no label for {some(absent)}")
    return [table[file] for file in files]


def _from_name(file: Path, classes: Classes) -> set[int]:
    """The longest start of the name that is a class: Egyptian_cat_02.png, 285_kitchen.png."""
    ends = [match.start() for match in re.finditer(r"[\s_.(-]|$", file.stem)]
    found = (classes.find(file.stem[:end]) for end in reversed(ends))
    return next(filter(None, found), None) or classes.require(file.stem, shown(file))


def _cells(line: str) -> list[str]:
    line = line.replace("\u00a0", " ").strip()
    # The separator is whatever follows the file's name, so that a label may hold commas or spaces.
    suffix = "|".join(map(re.escape, INPUT_SUFFIXES))
    after_name = re.search(rf"""(?:{suffix})["']? *([,;\t|])""", line, re.IGNORECASE)
    if spaced := not after_name and re.fullmatch(rf"(.+?(?:{suffix})) +(.+)", line, re.IGNORECASE):
        return list(spaced.groups())
    separator = after_name[1] if after_name else next((mark for mark in "\t;,|" if mark in line), " ")
    cells = (cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), []))
    return [cell for cell in cells if cell]


def _read_table(path: Path, classes: Classes, files: Sequence[Path]) -> dict[Path, set[int]]:
    """Rows of a file name and a label. Rows that name none of the inputs, such as a header, are passed over."""
    by_name: dict[str, list[Path]] = defaultdict(list)
    for file in files:
        for start in range(len(file.parts)):
            name = "/".join(file.parts[start:]).casefold().replace("//", "/")
            for key in {name, name.removesuffix(file.suffix.casefold())}:
                by_name[key].append(file)
    table: dict[Path, set[int]] = {}
    for number, line in enumerate(read_text(path, 16 * MIB).split("\n"), 1):
        place = f"{shown(path)}, line {number}"
        if len(line) > 10_000:
            raise UsageError(f"{place}: longer than the limit of 10000 characters")
        cells = [] if line.lstrip().startswith("#") else _cells(line)
        keys = [cell.replace("\\", "/").casefold().removeprefix("./") for cell in cells]
        named = [index for index, key in enumerate(keys) if key in by_name]
        if not named:
            continue
        at = next((index for index in named if keys[index].endswith(INPUT_SUFFIXES)), named[0])
        if len(matching := by_name[keys[at]]) > 1:
            raise UsageError(f"{place}: {cells[at]} could be any of {some(map(shown, matching))}; add its folder")
        if len(cells) < 2:
            raise UsageError(f"{place}: {cells[at]} has no label")
        label = classes.require(cells[at + 1] if at + 1 < len(cells) else cells[at - 1], place)
        if table.setdefault(matching[0], label) != label:
            raise UsageError(f"{place}: {cells[at]} already has another label")
    return table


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
