"""CSV and its kin: a sample for each row."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ortkit.samples.readers.base import Entry, Reading, SampleConsumer, Values, lines, open_text
from ortkit.samples.readers.columns import Columns
from ortkit.samples.readers.numbers import decimal_marks, is_value, parse_cell

_DELIMITERS = "\t;|,"  # a comma comes last, as it is also found inside numbers and sentences
_ONE_COLUMN = "\x1f"
_HEAD_ROWS = 50
_MOST_TITLE_ROWS = 10
_TOTAL = re.compile(r"((grand |sub)?totals?|sum|average|mean):?", re.IGNORECASE)
_NAME = re.compile(r"[\w-]{0,24}")


class _Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def length(self) -> int:
        """Without the empty cells at its end."""
        return max(index for index, cell in enumerate(self.cells, 1) if cell)


def read_table(path: Path, target: SampleConsumer) -> Reading:
    delimiter = _find_delimiter(path, takes_text=bool(target.text_input or target.ids_input))
    has_quoting = _has_quoting(path, delimiter)
    head = _without_titles(_head(path, delimiter, has_quoting)) if next(lines(path), None) else []
    if not head:
        return Reading(lambda: iter(()), "")
    if has_header := _is_header(head[0], head[1:], target):
        header, *head = head
        if not head:
            raise ValueError("it has a header and no rows")
    width = header.length if has_header else max(row.length for row in head)
    names = _padded(header.cells, width) if has_header else [""] * width
    names[0] = names[0].removeprefix("#").strip()  # as np.savetxt writes a header

    def rows() -> Iterator[_Row]:
        body = (row for row in _rows(path, delimiter, has_quoting) if row.line >= head[0].line)
        return (row for row in body if not has_header or row.cells != header.cells)

    marks = decimal_marks((cell for row in rows() for cell in row.cells), delimiter)
    typed = [[_typed(cell) for cell in _padded(row.cells, width)] for row in head]
    columns = Columns(target, names, typed, "column")

    def load(row: _Row) -> Values:
        if len(row.cells) < width or row.length > width:
            raise ValueError(
                f"the table has {width} columns, and this row {len(row.cells)}. "
                "Give each row all of them, and quote a value that holds the delimiter"
            )
        return columns.values(row.cells, partial(parse_cell, marks=marks))

    def is_sample(row: _Row) -> bool:
        cells = _padded(row.cells, width)
        is_blank = columns.texts and not any(cells[index] for index in columns.texts)
        first = next((index for index, cell in enumerate(cells) if cell), 0)
        is_total = first not in columns.used and _TOTAL.fullmatch(cells[first])
        return len(row.cells) < width or not (is_blank or is_total)

    how = columns.how + "; numbers have decimal commas" * (marks == ",")
    if skipped := sum(not is_sample(row) for row in rows()):
        how += f"; rows of totals or with no text left out: {skipped:,}"
    return Reading(
        lambda: (Entry(f"line {r.line}", partial(load, r)) for r in rows() if is_sample(r)), how
    )


def _has_quoting(path: Path, delimiter: str) -> bool:
    """Many files of tabs or of one column are written without it, so their quotes are text."""
    with open_text(path) as file:
        reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=True)
        while True:
            line = reader.line_num + 1
            try:
                next(reader)
            except StopIteration:
                return True
            except csv.Error as error:
                if delimiter in ("\t", _ONE_COLUMN):
                    return False
                if reader.line_num > line:
                    raise ValueError(
                        f"line {line} has a quote that is not closed. Close it, and write "
                        "any quote within a value twice"
                    ) from error


def _rows(path: Path, delimiter: str, has_quoting: bool) -> Iterator[_Row]:
    """Those that are not empty."""
    quote, line = '"' if has_quoting else None, 1
    with open_text(path) as file:
        reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True, quotechar=quote)
        for cells in reader:
            if delimiter == " " and cells[:1] == ["#"]:  # as np.savetxt starts a header
                del cells[0]
            if any(cells := [cell.strip() for cell in cells]):
                yield _Row(line, cells)
            line = reader.line_num + 1


def _head(path: Path, delimiter: str, has_quoting: bool = True) -> list[_Row]:
    rows = itertools.islice(_rows(path, delimiter, has_quoting), _HEAD_ROWS)
    return [row for row in rows if not (row.line == 1 and row.cells[0].startswith("sep="))]


def _find_delimiter(path: Path, *, takes_text: bool) -> str:
    """The one that gives the most rows one same number of cells."""
    shares = {}
    for delimiter in _DELIMITERS + " " * (not takes_text):
        head = _head(path, delimiter)
        widths = [len(row.cells) for row in head]
        if (usual := _commonest(widths)) > 1:
            shares[delimiter] = widths.count(usual) / len(widths)
            if takes_text and not _splits_text(head, usual):
                del shares[delimiter]
    if len(shares) > 1:
        shares.pop(" ", None)
    return max(shares, key=shares.__getitem__, default=_ONE_COLUMN)


def _splits_text(head: Sequence[_Row], width: int) -> bool:
    """Sentences hold commas too, so these delimit only under a header or beside numbers."""
    first = next((row for row in head if len(row.cells) == width and row.length > 1), head[-1])
    has_numbers = any(cell and is_value(cell) for cell in first.cells)
    is_even = all(len(row.cells) == width for row in head)
    return has_numbers or all(map(_NAME.fullmatch, first.cells)) or (is_even and len(head) > 3)


def _without_titles(head: list[_Row]) -> list[_Row]:
    """Drop the short rows of text above the table, and the upper row of a header of two."""
    usual = _commonest([row.length for row in head])

    def is_title(row: _Row) -> bool:
        return row.length < usual and not all(map(is_value, row.cells))

    titles = list(itertools.takewhile(is_title, head[:_MOST_TITLE_ROWS]))
    head = head[len(titles) :]
    is_two_rows = len(head) > 2 and any(cell and is_value(cell) for cell in head[2].cells)
    if is_two_rows and not any(cell and is_value(cell) for row in head[:2] for cell in row.cells):
        upper, lower = (row.cells[: row.length] for row in head[:2])
        # Its cells span several columns, so they are saved as empty or repeated ones.
        if len(set(filter(None, upper))) < len(set(filter(None, lower))) == len(lower):
            return head[1:]
    return head


def _is_header(first: _Row, rest: Sequence[_Row], target: SampleConsumer) -> bool:
    cells = first.cells[: first.length]
    numbered = [cell for cell in cells if cell]
    if len(numbered) > 1 and numbered == [str(index) for index in range(len(numbered))]:
        # pandas's default names, unless they could well be a row of whole numbers.
        return not cells[0] or any(re.search("[.,]", cell) for row in rest for cell in row.cells)
    if any(cell in target.ports for cell in cells):
        return True
    if not rest and len(numbered) < 2:
        return False
    for index, cell in enumerate(cells):
        below = [row.cells[index] for row in rest if index < len(row.cells) and row.cells[index]]
        if not is_value(cell) and 2 * sum(map(is_value, below)) > len(below):
            return True
    return all(_NAME.fullmatch(cell) and not is_value(cell) for cell in numbered)


def _typed(cell: str) -> Any:
    """A stand-in that shows only what kind of value a cell holds."""
    if not is_value(cell):
        return cell
    return [] if cell.startswith("[") else 0 if cell else None


def _padded(cells: list[str], width: int) -> list[str]:
    return (cells + [""] * width)[:width]


def _commonest(sizes: Sequence[int]) -> int:
    counts = Counter(sizes)
    return max(counts, key=lambda size: (counts[size], size), default=0)
