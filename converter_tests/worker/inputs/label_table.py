"""A labels file: which of its cells names an image, and which holds that image's label. In doubt, it is refused."""

import csv
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...core.errors import UsageError, some
from ...core.files import INPUT_SUFFIXES, MIB, read_text, shown
from .classes import Classes, plain

_MAX_LINE = 10_000
_LABEL_TITLES = ("label", "labels", "class", "class id", "class name", "class index", "category", "target", "y")
_INDEX_TITLES = ("", "index", "unnamed: 0")  # as pandas writes its row numbers
_SUFFIX = "|".join(map(re.escape, INPUT_SUFFIXES))


@dataclass(frozen=True)
class _Row:
    place: str
    cells: list[str]
    separator: str


def _key(name: str) -> str:
    # macOS stores an accent as a character of its own, and editors do not.
    return unicodedata.normalize("NFC", name).replace("\\", "/").casefold().removeprefix("./")


def _rows(path: Path) -> Iterator[_Row]:
    for number, line in enumerate(read_text(path, 16 * MIB).split("\n"), 1):
        place, line = f"{shown(path)}, line {number}", line.replace("\u00a0", " ").strip(" ")
        if len(line) > _MAX_LINE:
            raise UsageError(f"{place}: longer than the limit of {_MAX_LINE} characters")
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        # The separator is whatever follows the file's name, so that a label may hold commas or spaces.
        after_name = re.search(rf"""(?:{_SUFFIX})["']? *([,;\t|])(?!$(?<=\t))""", line, re.IGNORECASE)
        if spaced := not after_name and re.fullmatch(rf"(.+?(?:{_SUFFIX})) +(.+)", line.strip(), re.IGNORECASE):
            yield _Row(place, list(spaced.groups()), " ")
            continue
        marks = (mark for text in (line.strip(), line) for mark in "\t;,|" if mark in text)
        separator = after_name[1] if after_name else next(marks, " ")
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        yield _Row(place, [cell.strip() for cell in cells], separator)


def _could_be_header(row: _Row) -> bool:
    return not any(_key(cell).endswith(INPUT_SUFFIXES) or re.fullmatch(r"[-\d.]+", cell) for cell in row.cells)


def read_table(path: Path, classes: Classes, files: Sequence[Path]) -> dict[Path, set[int]]:
    """Rows that name none of the inputs are passed over."""
    by_name: dict[str, list[Path]] = defaultdict(list)
    for file in files:
        for start in range(len(file.parts)):
            name = _key("/".join(file.parts[start:]).replace("//", "/"))
            for key in {name, name.removesuffix(file.suffix.casefold())}:
                by_name[key].append(file)
    rows = list(_rows(path))
    filled = {column for row in rows for column, cell in enumerate(row.cells) if cell}
    table: dict[Path, set[int]] = {}
    header: _Row | None = None
    for row in rows:
        titles = header.cells if header and header.separator == row.separator else []
        at = _name_column(row, titles, by_name)
        if at is None:
            header = row if not table and _could_be_header(row) else header
            continue
        if len(matching := by_name[_key(row.cells[at])]) > 1:
            raise UsageError(
                f"{row.place}: {row.cells[at]} could be any of {some(map(shown, matching))}; add its folder"
            )
        if at < len(titles) and len(titles) > 2:
            label = _under_titles(row, at, titles, classes)
        else:
            label = _beside_name(row, at, filled, classes)
        if table.setdefault(matching[0], label) != label:
            raise UsageError(f"{row.place}: {row.cells[at]} already has another label")
    return table


def _name_column(row: _Row, titles: Sequence[str], by_name: dict[str, list[Path]]) -> int | None:
    keys = list(map(_key, row.cells))
    columns = [column for column, key in enumerate(keys) if key.endswith(INPUT_SUFFIXES)]
    if not columns:  # a name without its suffix may look just like a label or a row's number
        taken = {column for column, title in enumerate(titles) if plain(title) in (*_LABEL_TITLES, *_INDEX_TITLES)}
        columns = [column for column in range(len(keys)) if column not in taken or len(taken) == len(titles)]
    return next((column for column in columns if keys[column] in by_name), None)


def _require(row: _Row, at: int, column: int | None, classes: Classes) -> set[int]:
    if column is None or column >= len(row.cells) or not row.cells[column]:
        raise UsageError(f"{row.place}: {row.cells[at]} has no label")
    return classes.require(row.cells[column], row.place)


def _under_titles(row: _Row, at: int, titles: Sequence[str], classes: Classes) -> set[int]:
    columns = [column for column, title in enumerate(titles) if column != at and plain(title) not in _INDEX_TITLES]
    for wanted in _LABEL_TITLES:
        if named := [column for column in columns if plain(titles[column]) == wanted]:
            return _require(row, at, named[0], classes)
    if len(columns) < 2:
        return _require(row, at, next(iter(columns), None), classes)
    if not all(classes.find(titles[column]) for column in columns):
        names = some(titles[column] for column in columns)
        raise UsageError(
            f"{row.place}: the label could be in any of the columns {names}. Title the right one `label`; "
            "or, for a column to each class, name the classes with --classes"
        )
    marks = {column: re.sub(r"\.0*$", "", cell).lower() for column, cell in enumerate(row.cells) if column in columns}
    marked = [column for column, mark in marks.items() if mark not in ("", "0", "false")]
    if len(marked) != 1 or marks[marked[0]] not in ("1", "true"):
        raise UsageError(f"{row.place}: {row.cells[at]} needs a 1 under exactly one class, and 0 under the others")
    return classes.find(titles[marked[0]])


def _beside_name(row: _Row, at: int, filled: set[int], classes: Classes) -> set[int]:
    """Without titles, the label follows the name, or else comes before it. No other cell there may be a class."""
    columns = sorted(column for column in filled if at < column < len(row.cells))
    columns = columns or sorted((column for column in filled if column < at), reverse=True)
    label = _require(row, at, next(iter(columns), None), classes)
    if others := [row.cells[c] for c in columns[1:] if (found := classes.find(row.cells[c])) and not found & label]:
        raise UsageError(
            f"{row.place}: the label of {row.cells[at]} could be {row.cells[columns[0]]} or {others[0]}. "
            "Add a row of titles, with `label` above the right column"
        )
    return label
