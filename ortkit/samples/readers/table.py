"""Rows of cells, from a file of text or a spreadsheet: the header, and a sample for each row."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from ortkit._util.text import format_names
from ortkit.samples.readers import names as usual
from ortkit.samples.readers.base import Reading, SampleConsumer, Values
from ortkit.samples.readers.columns import Columns
from ortkit.samples.readers.numbers import decimal_marks, is_value, parse_cell, stand_in

_HEAD_ROWS, _HEAD_CELLS, _FEWEST_HEAD_ROWS = 50, 100_000, 3
_MOST_TITLE_ROWS = 10
_YEARS = range(1900, 2100)
_TOTAL = re.compile(r"(grand |sub)?totals?:?", re.IGNORECASE)
_NAME = re.compile(r"(?=.{0,40}$)[^\s,!?]*( [^\s,!?]+){0,2}(?<!\.)")


class Row(NamedTuple):
    number: int
    cells: list[Any]
    """Strings, which are empty for an empty cell. A spreadsheet also has numbers."""

    @property
    def length(self) -> int:
        """Without the empty cells at its end."""
        return next(n for n in range(len(self.cells), 0, -1) if self.cells[n - 1] != "")


def read_rows(
    rows: Callable[[], Iterator[Row]], target: SampleConsumer, *, noun: str, marks: str
) -> Reading:
    """`noun` is what a row is called, and `marks` the decimal marks to expect if no cell tells."""
    if not (top := head_of(rows())):
        raise ValueError("it holds no inputs")
    titles, header, head = _divide(top, target, noun)
    if not head:
        raise ValueError("it has a header and no rows")
    width = max(row.length for row in head)
    if header:  # a column may lack a name, if every row has room for it
        width = max(header.length, min(width, len(header.cells)))
    names = [str(cell) for cell in _padded(header.cells if header else [], width)]
    names[0] = re.sub(r"^#\s*(?=\S)", "", names[0])  # as np.savetxt writes a header
    typed = [[stand_in(cell) for cell in _padded(row.cells, width)] for row in head]
    columns = Columns(target, names, typed, "column")
    # Joined files repeat their header. A header of one word, or of numbers, could be a sample too.
    can_repeat = header and width > 1 and not all(map(is_value, header.cells))
    repeated = header.cells if header and can_repeat else None

    def body() -> Iterator[Row]:
        return (row for row in rows() if row.number >= head[0].number and row.cells != repeated)

    numeric = [i for i in columns.used if any(not isinstance(row[i], str) for row in typed)]
    cells = (row.cells[i] for row in body() for i in numeric if i < len(row.cells))
    marks = decimal_marks(cells if numeric else (), marks)

    def load(row: Row) -> Values:
        if len(row.cells) < width or row.length > width:
            raise ValueError(
                f"the table has {width} columns, and this row {len(row.cells)}. "
                "Give each row all of them, and quote a value that holds the delimiter"
            )
        return columns.values(row.cells, partial(parse_cell, marks=marks), str)

    how = columns.how + "; numbers have decimal commas" * (marks == ",")
    if titles:
        how += f"; the table starts at {noun} {(header or head[0]).number}"
    first_cells = ((row.number, str(row.cells[0])) for row in body())
    if total := next((each for each in first_cells if _TOTAL.fullmatch(each[1])), None):
        how += f"; {noun} {total[0]} is read as a sample, though it starts with {total[1]!r}"
    return Reading(lambda: ((f"{noun} {row.number}", row) for row in body()), load, how)


def head_of(rows: Iterable[Row]) -> list[Row]:
    """The first rows. Fewer are taken if they are large."""
    head, size = [], 0
    for row in itertools.islice(rows, _HEAD_ROWS):
        head.append(row)
        size += sum(1 + len(str(cell)) // 50 for cell in row.cells)
        if size > _HEAD_CELLS and len(head) >= _FEWEST_HEAD_ROWS:
            break
    return head


def commonest(sizes: Iterable[int]) -> int:
    counts = Counter(sizes)
    return max(counts, key=lambda size: (counts[size], size), default=0)


def could_be_name(cell: Any) -> bool:
    """Up to three words that are neither a number nor a sentence."""
    return cell == "" or (not is_value(cell) and bool(_NAME.fullmatch(cell)))


def _divide(
    top: list[Row], target: SampleConsumer, noun: str
) -> tuple[list[Row], Row | None, list[Row]]:
    """The titles, the header and the samples. A row that could be a sample is never a title."""
    length = commonest(row.length for row in top)

    def is_short(row: Row) -> bool:
        return row.length < length and not all(map(is_value, row.cells))

    start = sum(1 for _ in itertools.takewhile(is_short, top[:_MOST_TITLE_ROWS]))
    if _is_upper_header(top[start:]):
        start += 1
    for index in dict.fromkeys((start, 0)):
        # A header is short if its last column has no name, but a title has just one cell.
        is_title = index < start and sum(cell != "" for cell in top[index].cells) < 2
        if not is_title and _is_header(top[index], top[index + 1 :], target):
            return top[:index], top[index], top[index + 1 :]

    def is_misfit(row: Row) -> bool:
        is_lone = sum(cell != "" for cell in row.cells) == 1
        return is_lone and (len(row.cells) < length or _count_names(row, top[start:]) > 0)

    titles = list(itertools.takewhile(is_misfit, top[:start]))
    first, *rest = top[len(titles) :]
    if not target.flags.columns and _may_be_header(first, rest):
        raise ValueError(
            f"{noun} {first.number}, with {format_names(first.cells[: first.length])}, could be "
            "the header or a sample. List the columns to use with --columns: by name if it is the "
            "header, or else by number, as in --columns 1"
        )
    return titles, None, [first, *rest]


def _is_upper_header(rows: Sequence[Row]) -> bool:
    """The upper of two rows of names. Its cells span columns, and are saved empty or repeated."""
    if len(rows) < 3 or not all(_count_names(row, rows[2:]) for row in rows[:2]):
        return False
    upper, lower = ({*row.cells} - {""} for row in rows[:2])
    return not any(map(is_value, upper | lower)) and len(upper) < len(lower)


def _count_names(row: Row, below: Sequence[Row]) -> int:
    """How many of its cells are text over a column of numbers."""

    def is_over_numbers(index: int) -> bool:
        cells = [cell for each in below for cell in each.cells[index : index + 1] if cell != ""]
        return 2 * sum(map(is_value, cells)) > len(cells)

    return sum(not is_value(cell) and is_over_numbers(i) for i, cell in enumerate(row.cells))


def _is_header(first: Row, rest: Sequence[Row], target: SampleConsumer) -> bool:
    texts = [cell for cell in first.cells if not is_value(cell)]
    numbers = [n for cell in first.cells if is_value(cell) and (n := stand_in(cell)) is not None]
    chosen = {
        part.strip().casefold() for c in target.flags.columns for part in (c, *re.split("[=:]", c))
    }
    if any(cell in target.ports or cell.casefold() in chosen for cell in texts):
        return True
    if len(numbers) > 1 and numbers == list(range(len(numbers))) and not texts:
        # pandas's default names. It writes an index under no name, and floats with a point.
        below = [cell for row in rest for cell in row.cells if cell != ""]
        is_float = bool(below) and all(re.search("[.,]", str(cell)) for cell in below)
        return first.cells[0] == "" or is_float
    names = _count_names(first, rest)
    if numbers:
        return names > len(numbers) or (bool(texts) and _are_names(numbers, texts, names))
    if names or not all(map(could_be_name, texts)):
        return names > 0
    return any(map(usual.is_usual, texts)) or (
        not rest and len(texts) > 1 and not target.takes_text
    )


def _are_names(numbers: Sequence[Any], texts: Sequence[str], over_numbers: int) -> bool:
    """Years and wavelengths name columns. But one stray word among numbers is a fault in a row."""
    if len(numbers) < 2 or [] in numbers or not all(map(could_be_name, texts)):
        return over_numbers > 0 and any(map(usual.is_usual, texts))
    steps = {after - before for before, after in itertools.pairwise(numbers)}
    are_years = steps == {1} and numbers[0] in _YEARS
    are_words = all(text[0].isalpha() for text in texts)
    return are_years or (over_numbers > 0 and are_words and min(steps) > 0)


def _may_be_header(first: Row, rest: Sequence[Row]) -> bool:
    """In a table that is all text, only the look of the first row sets it apart."""
    cells = first.cells[: first.length]
    recurs = any(a == b for row in rest for a, b in zip(cells, row.cells, strict=False))
    if not rest or recurs or not all(map(could_be_name, cells)):
        return False
    if len(cells) > 1:
        return True
    is_over_prose = all(" " in str(row.cells[0]) for row in rest)
    return usual.mentions_text(cells[0]) or (" " not in cells[0] and is_over_prose)


def _padded(cells: list[Any], width: int) -> list[Any]:
    return (cells + [""] * width)[:width]
