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
_SIMPLE = re.compile(r"-?[0-9]+(\.[0-9]+(?:e[-+]?[0-9]+)?)?")
_CURRENCY = re.compile(r"^([-+]?)[$€£¥₹]\s?|\s?[$€£¥₹]$")
_AMOUNT = re.compile(r"(?:\W*|[A-Z]{3} |[A-Z]{1,2}\$)(\d(?:[\d.,'\s]*\d)?)\D{0,12}")
_LONGEST_NUMBER, _LONGEST_STAND_IN = 400, 200


def parse_cell(cell: Any, marks: str) -> Any:
    """A number, a list, or None for a missing value. `marks` are the possible decimal marks."""
    if not isinstance(cell, str):
        return cell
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


def stand_in(cell: Any) -> Any:
    """Enough of a cell to show what kind it is: a number, None, [] or the start of its text."""
    if not isinstance(cell, str):
        return cell
    if cell.startswith("[") and re.fullmatch(r"\[[-+\d.,eE\s\[\]]*\]", cell):
        return []
    if (start := cell[:_LONGEST_STAND_IN]).lower() in _WORDS:
        return _WORDS[start.lower()]
    return next((n for mark in ".," if (n := _number(cell, mark)) is not None), start)


def is_value(cell: Any) -> bool:
    """Whether a cell is anything but text, by either decimal mark."""
    return not isinstance(stand_in(cell), str)


def is_amount(text: str) -> bool:
    """Whether it is a number that cannot be read as it stands, such as "12%", "3 kg" or "yes"."""
    found = _AMOUNT.fullmatch(text[:_LONGEST_NUMBER])
    return is_value(found[1] if found else text) or text.lower() in ("yes", "no", "y", "n")


def decimal_marks(cells: Iterable[Any], expected: str) -> str:
    """The mark that the first telling cell has, or both if it matters and none tells."""
    has_commas = False
    for cell in cells:
        if isinstance(cell, str) and ("," in cell or "." in cell):
            fitting = [mark for mark in ".," if _number(cell, mark) is not None]
            if len(fitting) == 1:
                return fitting[0]
            has_commas |= bool(fitting) and "," in cell
    return ".," if has_commas else expected


def _number(cell: str, mark: str) -> int | float | None:
    if len(cell) > _LONGEST_NUMBER:
        return None
    if mark == "." and (simple := _SIMPLE.fullmatch(cell)):  # most cells, several times as fast
        return float(cell) if simple[1] else int(cell)
    cell = _CURRENCY.sub(r"\1", cell.replace("\N{MINUS SIGN}", "-"), count=1)
    if not _PATTERNS[mark].fullmatch(cell):
        return None
    plain = re.sub(rf"[^-+\deE{mark}]", "", cell).replace(",", ".")
    return int(plain) if plain.lstrip("+-").isdecimal() else float(plain)
