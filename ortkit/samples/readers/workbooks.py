"""Excel workbooks: a sample for each row of one sheet."""

import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from ortkit._util.text import format_bytes, format_names, suggest
from ortkit.samples.readers.base import Reading, SampleConsumer, library
from ortkit.samples.readers.numbers import is_value
from ortkit.samples.readers.table import Row, read_rows
from ortkit.samples.refusals import require_memory

MOST_UNPACKED_BYTES = 512 << 20


def read_workbook(path: Path, target: SampleConsumer) -> Reading:
    """--columns names a sheet as a formula does: Sheet2!a,b,c, or Sheet2! for all its columns."""
    first, *more = target.flags.columns or [""]
    name, _, first = first.rpartition("!")
    columns = [first, *more] if first else more
    takes_text = target.takes_text or any(p.category == "text" for p in target.ports.values())
    try:
        name, rows = _read_sheet(path, name.strip("'"), takes_text)
    except (zipfile.BadZipFile, KeyError, SyntaxError, TypeError) as error:
        raise ValueError(f"it cannot be read as a workbook ({error}). Save it as .xlsx") from error
    target = replace(target, flags=replace(target.flags, columns=columns))
    reading = read_rows(lambda: iter(rows), target, noun="row", marks=".")
    return replace(reading, how=f"sheet {name!r}, {reading.how}")


def _read_sheet(path: Path, name: str, takes_text: bool) -> tuple[str, list[Row]]:
    with zipfile.ZipFile(path) as archive:
        size = sum(each.file_size for each in archive.infolist() if each.filename.endswith(".xml"))
    if size > MOST_UNPACKED_BYTES:
        raise ValueError(
            f"it unpacks to {format_bytes(size)}, and the limit is "
            f"{format_bytes(MOST_UNPACKED_BYTES)}. Save it as CSV"
        )
    require_memory(size, "the workbook")
    load = library("openpyxl", "openpyxl", "workbooks").load_workbook
    # Formulas are read beside their results, as a formula with no result looks like an empty cell.
    with (
        warnings.catch_warnings(action="ignore"),  # about styles and extensions, which are not used
        closing(load(path, read_only=True, data_only=True)) as results,
        closing(load(path, read_only=True)) as formulas,
    ):
        name = name or _only_sheet(results, takes_text)
        if name not in results.sheetnames:
            raise ValueError(f"it has no sheet {name!r}. {suggest(name, results.sheetnames)}")
        rows, pairs = [], zip(_cells(results[name]), _cells(formulas[name]), strict=True)
        for number, pair in enumerate(pairs, 1):
            cells = [_value(*each) for each in zip(*pair, strict=True)]
            while cells and cells[-1] == "":
                cells.pop()
            if cells:
                rows.append(Row(number, cells))
    width = max((len(row.cells) for row in rows), default=0)
    require_memory(8 * width * len(rows), "the sheet")
    return name, [Row(number, cells + [""] * (width - len(cells))) for number, cells in rows]


def _only_sheet(book: Any, takes_text: bool) -> str:
    """A sheet of notes, with no number in it, cannot hold samples for a model of numbers."""

    def holds_data(sheet: Any) -> bool:
        values = (cell.value for row in _cells(sheet) for cell in row if cell.value is not None)
        return any(takes_text or is_value(str(value)) for value in values)

    shown = (sheet for sheet in book.worksheets if sheet.sheet_state == "visible")
    names: list[str] = [sheet.title for sheet in shown if holds_data(sheet)]
    if len(names) > 1:
        raise ValueError(
            f"the sheets {format_names(names)} all hold data. Choose one, as in "
            f"--columns '{names[0]}!'"
        )
    return names[0] if names else str(book.sheetnames[0])


def _cells(sheet: Any) -> Iterator[Any]:
    sheet.reset_dimensions()  # the size that a file states may be too small, or vast
    yield from sheet.iter_rows()


def _value(result: Any, formula: Any) -> Any:
    if result.value is None:
        if formula.data_type == "f" and result.data_type == "n":
            raise ValueError(
                f"the formula in {formula.coordinate} has no saved result. Open the file in a "
                "spreadsheet, and save it again"
            )
        return ""
    return result.value if isinstance(result.value, int | float) else str(result.value).strip()
