"""Numbers as spreadsheets write them, with a decimal point or a decimal comma."""

import re
from collections.abc import Iterable
from typing import Any

from ortkit.samples.flags import parse_values

_WORDS = {
    "true": True,
    "false": False,
    **dict.fromkeys(("", "na", "n/a", "#n/a", "nan", "null", "none")),
    **{f"{sign}{word}": float(sign + word) for sign in "+-" for word in ("inf", "infinity")},
    "inf": float("inf"),
    "infinity": float("inf"),
}
_SPACES = " \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}'\N{RIGHT SINGLE QUOTATION MARK}"
_PATTERNS = {
    mark: re.compile(
        rf"[-+]?(?=[{mark}]?\d)(\d*|[1-9]\d{{0,2}}([{other}{_SPACES}]\d{{3}})+)"
        rf"([{mark}]\d*)?([eE][-+]?\d+)?"
    )
    for mark, other in (".,", ",.")
}


def parse_cell(cell: str, marks: str) -> Any:
    """A number, a list, or None for a missing value. `marks` are the possible decimal marks."""
    if cell.lower() in _WORDS:
        return _WORDS[cell.lower()]
    if cell.startswith("[") and cell.endswith("]"):
        return parse_values(cell, "a list", is_text=False)
    readings = [*dict.fromkeys(n for mark in marks if (n := _number(cell, mark)) is not None)]
    if len(readings) > 1:
        raise ValueError(
            f"{cell!r} could be {readings[0]} or {readings[1]}, and no other value shows which. "
            "Save the file with commas between values, and no thousands separators"
        )
    if not readings:
        raise ValueError(f"{cell!r:.40} is not a number. Write plain ones, all in one style")
    return readings[0]


def is_value(cell: str) -> bool:
    """Whether a cell is anything but text, by either decimal mark."""
    is_list = re.fullmatch(r"\[[-+\d.,eE\s\[\]]*\]", cell)
    return (
        bool(is_list) or cell.lower() in _WORDS or any(_number(cell, m) is not None for m in ".,")
    )


def decimal_marks(cells: Iterable[str], delimiter: str) -> str:
    """The mark that the first telling cell has, or both if it matters and none tells."""
    has_commas = False
    for cell in cells:
        if "," in cell or "." in cell:
            fitting = [mark for mark in ".," if _number(cell, mark) is not None]
            if len(fitting) == 1:
                return fitting[0]
            has_commas |= bool(fitting) and "," in cell
    return ".," if has_commas or delimiter == ";" else "."


def _number(cell: str, mark: str) -> int | float | None:
    cell = cell.replace("\N{MINUS SIGN}", "-")
    if not _PATTERNS[mark].fullmatch(cell):
        return None
    plain = re.sub(rf"[^-+\deE{mark}]", "", cell).replace(",", ".")
    return int(plain) if plain.lstrip("+-").isdecimal() else float(plain)
