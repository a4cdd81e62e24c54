"""Reads users' sentences: one a line, or a column of a table, as data sets of text are published."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ..core.errors import UsageError, some
from ..core.files import MIB, read_text, refuse_lfs_pointer, shown

Text = str | tuple[str, str]  # a sentence, or a pair that the model reads together
Cells = dict[int, list[str]]  # the cells of each row, by the number of its first line

TABLE_SUFFIXES = (".csv", ".tsv")
_MAX_BYTES = 64 * MIB
_SEPARATORS = "\t;|,"  # the rarest in a sentence first
_ABOVE_TITLES = 10  # rows, such as a heading or a comment
_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?")
# The titles of the columns that the model reads, without case or spaces. The first that a table has are taken.
_TEXT_TITLES = (
    *(
        (f"{word}{first}", f"{word}{second}")
        for word in ("sentence", "text", "question")
        for first, second in ("12", "ab")
    ),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    *((word,) for word in ("sentence", "text", "review", "tweet", "comment", "content", "question")),
)


@dataclass(frozen=True)
class SentenceTable:
    titles: list[str]  # empty if it has none
    rows: Cells  # all of one width
    text_columns: tuple[int, ...]

    def column(self, place: int) -> list[str]:
        return [cells[place] for cells in self.rows.values()]

    def name_of(self, column: int) -> str:
        return f"`{self.titles[column]}`" if self.titles and self.titles[column] else str(column + 1)

    @property
    def texts(self) -> dict[int, Text]:
        first, *second = self.text_columns
        return {line: (row[first], row[second[0]]) if second else row[first] for line, row in self.rows.items()}


def read_sentences(file: Path) -> dict[int, Text]:
    """Return the sentences by the numbers of their lines."""
    if is_table(file):
        return read_sentence_table(file).texts
    lines = _lines(file)
    if not lines:
        raise UsageError(f"{shown(file)} holds no text; write one sentence a line")
    return {number: line.strip() for number, line in lines.items()}


def is_table(file: Path) -> bool:
    """A .txt file is one if a tab parts each of its lines."""
    if file.suffix.lower() != ".txt":
        return file.suffix.lower() in TABLE_SUFFIXES
    lines = _lines(file).values()
    return bool(lines) and all("\t" in line.strip() for line in lines)


def _lines(file: Path) -> dict[int, str]:
    return {number: line for number, line in enumerate(read_text(file, _MAX_BYTES).split("\n"), 1) if line.strip()}


def read_sentence_table(file: Path) -> SentenceTable:
    refuse_lfs_pointer(file)
    rows = _split(read_text(file, _MAX_BYTES), usual="," if file.suffix.lower() == ".csv" else "\t")
    titles, rows = _without_titles(rows)
    if not rows:
        raise UsageError(f"{shown(file)} holds no text; write one sentence a row")
    width = len(titles) or _usual_width(rows)
    for line, cells in rows.items():
        if any(cells[width:]):
            raise UsageError(
                f"{shown(file)}, line {line} has {len(cells)} cells, where the table has {width}. "
                "Put a sentence that holds the separator in double quotes"
            )
    rows = {line: (cells + [""] * width)[:width] for line, cells in rows.items()}
    table = SentenceTable(titles, rows, _titled_text(titles) or _likeliest_text(rows))
    if not table.text_columns:
        raise UsageError(f"{shown(file)} has no column of sentences")
    if len(table.text_columns) > 1 and not _titled_text(titles):
        columns = some(map(table.name_of, table.text_columns))
        raise UsageError(
            f"{shown(file)}: the sentences could be in any of the columns {columns}. "
            "Title the right one `text`, or a pair `sentence1` and `sentence2`"
        )
    for line, cells in rows.items():
        if not all(cells[column] for column in table.text_columns):
            raise UsageError(f"{shown(file)}, line {line} has no sentence")
    return table


def _split(text: str, usual: str) -> Cells:
    """Split it at the separator that gives most rows one width. Of equals, one that sets numbers apart wins."""
    readings = {separator: _split_at(text, separator) for separator in _SEPARATORS}
    tables = [rows for rows in readings.values() if _evenness(rows) > 0.5]
    return max(tables, key=lambda rows: (_evenness(rows), _has_numbers(rows)), default=readings[usual])


def _split_at(text: str, separator: str) -> Cells:
    quoted, plain = (_rows(text, separator, has_quotes) for has_quotes in (True, False))
    # Published TSV files have no quoting, and a sentence that starts with a quote must not swallow the next ones.
    swallows = separator == "\t" and len(plain) > len(quoted) and _evenness(plain) >= max(_evenness(quoted), 0.5)
    return plain if swallows or not quoted else quoted


def _rows(text: str, separator: str, has_quotes: bool) -> Cells:
    """Return the rows that are not blank, or none if the text cannot be read that way."""
    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if has_quotes else csv.QUOTE_NONE
    reader = csv.reader(io.StringIO(text), delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True)
    rows = {}
    line = 1
    try:
        for cells in reader:
            rows[line] = [cell.strip() for cell in cells]
            line = reader.line_num + 1
    except csv.Error:
        return {}
    return {line: cells for line, cells in rows.items() if any(cells)}


def _usual_width(rows: Cells) -> int:
    widths = Counter(map(len, rows.values()))
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _evenness(rows: Cells) -> float:
    """Return the share of rows that have the usual width, if that is more than one cell."""
    width = _usual_width(rows)
    return list(map(len, rows.values())).count(width) / len(rows) if width > 1 else 0.0


def _has_numbers(rows: Cells) -> bool:
    return any(_mostly(_NUMBER.fullmatch, column) for column in zip(*rows.values(), strict=False))


def _without_titles(rows: Cells) -> tuple[list[str], Cells]:
    """Return the titles, and the rows under them. A heading above the titles has fewer cells."""
    lines = list(rows)
    filled = _usual_width({line: list(filter(None, cells)) for line, cells in rows.items()})
    for place, line in enumerate(lines[:_ABOVE_TITLES]):
        cells = rows[line]
        below = {later: rows[later] for later in lines[place + 1 :] if rows[later] != cells}
        if _are_titles(cells, below):
            # R gives its row numbers no title, not even an empty one.
            lacks_index = _usual_width(below) == len(cells) + 1 and all(row[0].isdigit() for row in below.values())
            return [""] * lacks_index + cells, below
        if sum(map(bool, cells)) >= filled:
            break
    return [], rows


def _are_titles(cells: list[str], below: Cells) -> bool:
    """Unknown titles are told by a column of numbers or of classes, among which they have no like."""
    if any(map(_NUMBER.fullmatch, cells)):
        return False
    if _titled_text(cells):
        return True
    if sum(map(bool, cells)) < 2 or any(len(cell.split()) > 2 for cell in cells):
        return False
    columns = zip(*below.values(), strict=False)
    return any(
        title and title not in column and (_mostly(_NUMBER.fullmatch, column) or not _are_distinct(column))
        for title, column in zip(cells, columns, strict=False)
    )


def _titled_text(titles: Sequence[str]) -> tuple[int, ...]:
    keys = [re.sub(r"[\W_]", "", title.casefold()) for title in titles]
    return next((tuple(map(keys.index, wanted)) for wanted in _TEXT_TITLES if set(wanted) <= set(keys)), ())


def _likeliest_text(rows: Cells) -> tuple[int, ...]:
    """Sentences are no numbers. Unlike names they mostly have spaces, and unlike classes they mostly differ."""
    columns = dict(enumerate(zip(*rows.values(), strict=True)))
    places = [place for place, cells in columns.items() if _mostly(lambda x: x and not _NUMBER.fullmatch(x), cells)]
    spaced = [place for place in places if _mostly(lambda cell: len(cell.split()) > 1, columns[place])]
    return tuple([place for place in spaced or places if _are_distinct(columns[place])] or spaced)


def _mostly(holds: Callable[[str], object], cells: Sequence[str]) -> bool:
    return 2 * sum(bool(holds(cell)) for cell in cells) > len(cells)


def _are_distinct(cells: Sequence[str]) -> bool:
    counts = Counter(cells)
    return not _mostly(lambda cell: counts[cell] > 1, cells)
