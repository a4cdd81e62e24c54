"""A labels file: which of its cells names an image, and which holds that image's label. In doubt, it is refused."""

import csv
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...core.errors import UsageError, some
from ...core.files import INPUT_SUFFIXES, MIB, read_text, shown
from ...sources.sentences import SentenceTable, read_sentence_table
from .classes import Classes, Pairing, name_key, plain

_MAX_LINE = 10_000
_LABEL_TITLES = (
    *(
        f"{word}{end}"
        for word in ("label", "class", "category", "target")
        for end in ("", " id", " name", " index", " idx")
    ),
    *("labels", "classes", "true label", "true class", "ground truth", "gt", "y", "sentiment", "polarity"),
)
_INDEX_TITLES = ("", "index", "idx", "unnamed: 0")  # as pandas writes its row numbers
_NUMBER = re.compile(r"[-\d.]+")
_SUFFIX = "|".join(map(re.escape, INPUT_SUFFIXES))
_QUOTED = re.compile(r'(?<![^\n,;\t|]) *+"((?:[^"]++|"")*+)"(?![^\n,;\t| ])')  # a whole cell
_RECORD = re.compile(rf"(?:{_QUOTED.pattern}|[^\n])*+\n")  # a line, and the next ones while a quoted cell goes on


@dataclass(frozen=True)
class _Row:
    number: int
    place: str
    cells: list[str]
    separator: str
    is_comment: bool = False


@dataclass(frozen=True)
class Table:
    labels: dict[Path, set[int]]
    unused: list[str]  # the rows that name none of the inputs, in words


def _records(path: Path) -> Iterator[tuple[int, str]]:
    """Yield each row's text, with the number of its first line."""
    number = 1
    for match in _RECORD.finditer(read_text(path, 16 * MIB) + "\n"):
        yield number, match[0].removesuffix("\n")
        number += match[0].count("\n")


def _rows(path: Path) -> Iterator[_Row]:
    for number, record in _records(path):
        place = f"{shown(path)}, line {number}"
        line = record.replace("\u00a0", " ").replace("\n", " ").strip(" ")
        if len(line) > _MAX_LINE:
            raise UsageError(f"{place}: longer than the limit of {_MAX_LINE} characters")
        is_comment = line.lstrip().startswith("#")
        line = line.lstrip("# \t") if is_comment else line
        if not line.strip():
            continue
        # The separator is whatever follows the file's name, so that a label may hold commas or spaces.
        bare = _QUOTED.sub(lambda cell: '".png"' if cell[1].lower().endswith(INPUT_SUFFIXES) else '""', line)
        after_name = re.search(rf"""(?:{_SUFFIX})["']? *([,;\t|])(?!$(?<=\t))""", bare, re.IGNORECASE)
        spaced = (
            not after_name and bare == line and re.fullmatch(rf"(.+?(?:{_SUFFIX})) +(.+)", line.strip(), re.IGNORECASE)
        )
        if spaced:
            yield _Row(number, place, list(spaced.groups()), " ", is_comment)
            continue
        marks = (mark for text in (bare.strip(), bare) for mark in "\t;,|" if mark in text)
        separator = after_name[1] if after_name else next(marks, " ")
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        yield _Row(number, place, [cell.strip() for cell in cells], separator, is_comment)


def _could_be_header(row: _Row) -> bool:
    return not any(name_key(cell).endswith(INPUT_SUFFIXES) or _NUMBER.fullmatch(cell) for cell in row.cells)


def _is_header(row: _Row, above: _Row | None, classes: Classes) -> bool:
    """Say whether a row that comes before the first input's gives the titles, in place of the row `above`."""
    if not _could_be_header(row):
        return False
    if row.is_comment:  # np.savetxt writes its titles as a comment
        return row.separator != " " and (above is None or above.is_comment)
    under_titles = above is not None and sum(map(bool, above.cells)) == len(row.cells)
    return not (under_titles and _has_one_label(row, classes))


def _has_one_label(row: _Row, classes: Classes) -> bool:
    has_title = any(plain(cell) in _LABEL_TITLES for cell in row.cells)
    return not has_title and sum(bool(classes.find(cell)) for cell in row.cells) == 1


def _titles(header: _Row | None, row: _Row) -> list[str]:
    if header is None or header.separator != row.separator:
        return []
    # R gives its row numbers no title, not even an empty one.
    is_numbered = len(row.cells) == len(header.cells) + 1 and row.cells[0].isdigit() and bool(row.cells[-1])
    return ["", *header.cells] if is_numbered else header.cells


def read_table(path: Path, classes: Classes, files: Sequence[Path]) -> Table:
    known = {name_key(name) for file in files for name in (file.name, file.stem)}
    rows = [row for row in _rows(path) if any(row.cells)]
    filled = {column for row in rows for column, cell in enumerate(row.cells) if cell and not row.is_comment}
    naming: list[tuple[_Row, int, list[str]]] = []  # rows with an input's name, each with its column and the titles
    unused: dict[int, str] = {}
    header: _Row | None = None
    for row in rows:
        titles = _titles(header, row)
        at = None if row.is_comment else _name_column(row, titles, known)
        if at is not None:
            naming.append((row, at, titles))
            continue
        if not naming and _is_header(row, header, classes):
            header = row
        is_titles = header is not None and row.cells == header.cells and not _has_one_label(row, classes)
        if not is_titles and not row.is_comment:
            unused[row.number] = next((one for one in row.cells if one.lower().endswith(INPUT_SUFFIXES)), row.cells[0])
    pairing = Pairing(path, (row.cells[at] for row, at, _ in naming), any_suffix=False)
    owners = pairing.owners(files)
    table: dict[Path, set[int]] = {}
    for row, at, titles in naming:
        name = row.cells[at]
        if name not in owners:
            unused[row.number] = name
            continue
        if at < len(titles) and sum(map(bool, titles)) > 1:
            label = _under_titles(row, at, titles, classes)
        else:
            label = _beside_name(row, at, filled, classes)
        if table.setdefault(owners[name], label) != label:
            raise UsageError(f"{row.place}: {name} gives {shown(owners[name])} another label than an earlier row does")
    if absent := [file for file in files if file not in table]:
        raise pairing.refusal(absent)
    return Table(table, [f"line {number} ({name})" for number, name in sorted(unused.items())])


def _name_column(row: _Row, titles: Sequence[str], known: Collection[str]) -> int | None:
    keys = [name_key(cell).rpartition("/")[2] for cell in row.cells]
    columns = [column for column, key in enumerate(keys) if key.endswith(INPUT_SUFFIXES)]
    if not columns:  # a name without its suffix may look just like a label or a row's number
        taken = {column for column, title in enumerate(titles) if plain(title) in (*_LABEL_TITLES, *_INDEX_TITLES)}
        columns = [column for column in range(len(keys)) if column not in taken or len(taken) == len(titles)]
    return next((column for column in columns if keys[column] in known), None)


def _require(row: _Row, at: int, column: int | None, classes: Classes) -> set[int]:
    if column is None or column >= len(row.cells) or not row.cells[column]:
        raise UsageError(f"{row.place}: {row.cells[at]} has no label")
    return classes.require(row.cells[column], row.place)


def _under_titles(row: _Row, at: int, titles: Sequence[str], classes: Classes) -> set[int]:
    columns = [column for column, title in enumerate(titles) if column != at and plain(title) not in _INDEX_TITLES]
    for wanted in _LABEL_TITLES:
        named = [column for column in columns if plain(titles[column]) == wanted]
        if named:
            return _require(row, at, named[0], classes)
    if len(columns) < 2:
        label = _require(row, at, next(iter(columns), None), classes)
        # A class's name speaks for itself, but any small number looks like a class's index.
        if _NUMBER.fullmatch(row.cells[columns[0]]):
            raise UsageError(
                f"{row.place}: {row.cells[columns[0]]} stands under `{titles[columns[0]]}`, so it may not be a class. "
                "If it is, title that column `label`"
            )
        return label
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
    others = [row.cells[c] for c in columns[1:] if (found := classes.find(row.cells[c])) and not found & label]
    if others:
        raise UsageError(
            f"{row.place}: the label of {row.cells[at]} could be {row.cells[columns[0]]} or {others[0]}. "
            "Add a row of titles, with `label` above the right column"
        )
    return label


# A table that holds the inputs too: each row has a sentence and its label.


def read_beside_sentences(path: Path, classes: Classes) -> list[set[int]]:
    table = read_sentence_table(path)
    labels = []
    for line, label in zip(table.rows, table.column(_label_column(path, table)), strict=True):
        place = f"{shown(path)}, line {line}"
        if not label:
            raise UsageError(f"{place}: the sentence has no label")
        labels.append(classes.require(label, place))
    return labels


def _label_column(path: Path, table: SentenceTable) -> int:
    titles = dict(enumerate(map(plain, table.titles)))
    for wanted in _LABEL_TITLES:
        if wanted in titles.values():
            return list(titles.values()).index(wanted)
    width = len(next(iter(table.rows.values())))
    columns = [column for column in range(width) if column not in table.text_columns and any(table.column(column))]
    columns = [column for column in columns if titles.get(column) not in _INDEX_TITLES]
    # Beside another column, one in which no value comes twice numbers or names the rows.
    columns = [column for column in columns if len(set(table.column(column))) < len(table.rows)] or columns
    if not columns:
        raise UsageError(f"{shown(path)} has no column of labels beside its sentences")
    # A class's name speaks for itself, but any small number looks like a class's index.
    if len(columns) > 1 or (titles and _NUMBER.fullmatch(table.column(columns[0])[0])):
        names = some(map(table.name_of, columns))
        raise UsageError(
            f"{shown(path)}: it is in doubt whether column {names} holds the labels. Title the right one `label`"
        )
    return columns[0]
