"""CSV and its kin: finding the delimiter, and splitting lines into cells."""

import csv
import itertools
from collections.abc import Iterator, Sequence
from functools import partial

from ortkit.samples.readers import names as usual
from ortkit.samples.readers.base import Reading, SampleConsumer
from ortkit.samples.readers.numbers import is_value
from ortkit.samples.readers.table import Row, commonest, could_be_name, head_of, read_rows
from ortkit.samples.readers.textfile import LONGEST_LINE, TextFile

MOST_COLUMNS = 500_000

_DELIMITERS = "\t;|,"  # a comma comes last, as it is also found inside numbers and sentences
_ONE_COLUMN = "\x1f"
_SELDOM_QUOTED = ("\t", _ONE_COLUMN)


class _BadQuote(ValueError):
    pass


def read_delimited(file: TextFile, target: SampleConsumer) -> Reading:
    delimiter = _find_delimiter(file, takes_text=target.takes_text)
    rows = partial(_rows, file, delimiter, _has_quoting(file, delimiter))
    return read_rows(rows, target, noun="line", marks=".," if delimiter == ";" else ".")


def is_table(lines: Sequence[str]) -> bool:
    """Whether the first lines of a file of text have tabs between columns, or a header."""
    tabs = [line.count("\t") for line in lines]
    if (count := commonest(tabs)) and 2 * tabs.count(count) > len(tabs):
        return True
    headers = ([c.strip('" ') for c in line.split(d)] for line in lines[:1] for d in _DELIMITERS)
    return any(
        len(cells) > 1 and all(map(could_be_name, cells)) and any(map(usual.is_usual, cells))
        for cells in headers
    )


def _split(file: TextFile, delimiter: str, has_quoting: bool, *, strict: bool) -> Iterator[Row]:
    def checked() -> Iterator[str]:
        for number, line in enumerate(file.whole_lines(), 1):
            if len(line) > MOST_COLUMNS and line.count(delimiter) >= MOST_COLUMNS:
                raise ValueError(
                    f"line {number} is over the limit of {MOST_COLUMNS:,} columns. "
                    "Save samples this large as .npz files"
                )
            yield line

    quote = '"' if has_quoting else None
    reader = csv.reader(
        checked(), delimiter=delimiter, skipinitialspace=True, quotechar=quote, strict=strict
    )
    while True:
        line = reader.line_num + 1
        # The limit is the whole process's, so it is put back before any other code runs.
        limit = csv.field_size_limit(LONGEST_LINE)
        try:
            cells = next(reader, None)
        except csv.Error as error:
            # Within one line, it is only text after a closing quote, which swallows no row.
            if strict and reader.line_num == line and delimiter not in _SELDOM_QUOTED:
                continue
            raise _BadQuote(
                f"line {line} has a quote that is not closed. Close it, and write any quote "
                "within a value twice"
            ) from error
        finally:
            csv.field_size_limit(limit)
        if cells is None:
            return
        yield Row(line, cells)


def _has_quoting(file: TextFile, delimiter: str) -> bool:
    """Many files of tabs or of one column are written without it, so their quotes are text."""
    try:
        for _ in _split(file, delimiter, has_quoting=True, strict=True):
            pass
    except _BadQuote:
        if delimiter in _SELDOM_QUOTED:
            return False
        raise
    return True


def _rows(file: TextFile, delimiter: str, has_quoting: bool = True) -> Iterator[Row]:
    """Those that are not empty."""
    for line, cells in _split(file, delimiter, has_quoting, strict=False):
        if delimiter == " " and cells[:1] == ["#"]:  # as np.savetxt starts a header
            del cells[0]
        cells = [cell.strip() for cell in cells]
        if any(cells) and not (line == 1 and cells[0].startswith("sep=")):
            yield Row(line, cells)


def _find_delimiter(file: TextFile, *, takes_text: bool) -> str:
    """The one that gives the most rows one same number of cells."""
    shares: dict[str, float] = {}
    for delimiter in _DELIMITERS + " " * (not takes_text):
        if delimiter == " " and shares:
            break
        head = head_of(_rows(file, delimiter))
        widths = [len(row.cells) for row in head]
        if (width := commonest(widths)) > 1 and (
            not takes_text or delimiter == "\t" or _splits_text(file, delimiter, head, width)
        ):
            shares[delimiter] = widths.count(width) / len(widths)
    return max(shares, key=shares.__getitem__, default=_ONE_COLUMN)


def _splits_text(file: TextFile, delimiter: str, head: Sequence[Row], width: int) -> bool:
    """Sentences hold commas too, but with a space after them, and not as many in each."""
    first = next((row for row in head if len(row.cells) == width and row.length > 1), head[-1])
    has_numbers = any(cell and is_value(cell) for cell in first.cells)
    lines = (line for _, line in itertools.islice(file.lines(), len(head)))
    is_prose = all(line.count(delimiter) == line.count(f"{delimiter} ") for line in lines)
    is_even = all(len(row.cells) == width for row in head) and (len(head) > 3 or not is_prose)
    return has_numbers or is_even or all(map(could_be_name, first.cells))
