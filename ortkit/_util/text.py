"""Pieces of the messages that people read."""

import sys
import warnings
from collections.abc import Iterable

_MOST_CHOICES_LISTED = 12


def suggest(word: object, choices: Iterable[str]) -> str:
    """A sentence to follow "unknown X.": the nearest choice, or else the choices."""
    import difflib

    by_folded = {choice.casefold(): choice for choice in choices}
    if not by_folded:
        return "There are none to choose from."
    if nearest := difflib.get_close_matches(str(word).casefold(), by_folded, n=1):
        return f"Did you mean {by_folded[nearest[0]]!r}?"
    return f"Choose from {format_names(by_folded.values())}."


def warn_caller(message: str) -> None:
    """A RuntimeWarning that points at the first line outside ortkit."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "ortkit":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RuntimeWarning, stacklevel=level)


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that it cannot steer a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def describe_error(error: BaseException) -> str:
    return printable(f"{type(error).__name__}: {error}".rstrip(". "))


def format_names(names: Iterable[str]) -> str:
    quoted = [repr(name) for name in names]
    listed = ", ".join(quoted[:_MOST_CHOICES_LISTED])
    more = len(quoted) - _MOST_CHOICES_LISTED
    return f"{listed} and {more} more" if more > 0 else listed


def format_number(value: float) -> str:
    """Three significant digits or more, with no exponent."""
    decimals = next((places for places in range(4) if abs(value) >= 10 ** (2 - places)), 4)
    return f"{value:,.{decimals}f}"


def format_bytes(count: float) -> str:
    if count < 1024:
        return f"{count:.0f} B"
    for unit in ("KiB", "MiB", "GiB", "TiB"):
        count /= 1024
        if count < 1024:
            return f"{count:.1f} {unit}"
    return f"{count:.3g} TiB"


def format_shape(shape: Iterable[int | str | None] | None) -> str:
    if shape is None:
        return "any shape"
    return "[" + ", ".join("?" if dim is None else printable(str(dim)) for dim in shape) + "]"
