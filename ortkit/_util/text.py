"""Pieces of the messages that people read."""

import re
import sys
import warnings
from collections.abc import Hashable, Iterable, Mapping
from typing import TypeVar

_Value = TypeVar("_Value", bound=Hashable)

_MOST_CHOICES_LISTED = 12
_FEWEST_FOLDED = 4
_VARYING = re.compile(r"(\d+|(?<![a-z])(?:key|value|k|v)(?![a-z]|_values))")


def suggest(word: object, choices: Iterable[str], most: int = 1) -> str:
    """A sentence to follow "unknown X.": the `most` nearest choices, or else the choices."""
    import difflib

    by_folded = {choice.casefold(): choice for choice in choices}
    if not by_folded:
        return "There are none to choose from."
    if nearest := difflib.get_close_matches(str(word).casefold(), by_folded, n=most):
        return f"Did you mean {' or '.join(repr(by_folded[each]) for each in nearest)}?"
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


def fold_names(values: Mapping[str, _Value]) -> list[tuple[str, _Value]]:
    """The items, with those that are alike but for a layer's number or "key" and "value" as one.

    Its name is written as in a shell: "past.{0..5}.{key,value}".
    """
    return [(name, values[names[0]]) for name, names in fold_groups(values).items()]


def fold_groups(values: Mapping[str, Hashable]) -> dict[str, list[str]]:
    """For each name that `fold_names` gives, the names that it stands for."""
    groups: dict[object, list[str]] = {}
    for name, value in values.items():
        groups.setdefault((value, *_VARYING.split(name)[::2]), []).append(name)
    folded: dict[str, list[str]] = {}
    for names in groups.values():
        is_long = len(names) >= _FEWEST_FOLDED
        folded |= {names[0]: names} if is_long else {name: [name] for name in names}
    in_order = (folded[name] for name in values if name in folded)
    return {_in_braces(names): names for names in in_order}


def _in_braces(names: list[str]) -> str:
    def choices(parts: list[str]) -> str:
        first = int(parts[0]) if parts[0].isdecimal() else 0
        if len(parts) > 2 and parts == [str(first + offset) for offset in range(len(parts))]:
            return f"{{{parts[0]}..{parts[-1]}}}"
        return parts[0] if len(parts) == 1 else f"{{{','.join(parts)}}}"

    columns = zip(*map(_VARYING.split, names), strict=True)
    return "".join(choices(list(dict.fromkeys(column))) for column in columns)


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
