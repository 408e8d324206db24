"""Opening a saved report of any command, as the dataclass that wrote it."""

import json
import math
import os
import sys
import types
import typing
from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from ortkit._util.text import printable
from ortkit.errors import InputError
from ortkit.report.formats.bench import Report, Result
from ortkit.report.formats.compare import Comparison
from ortkit.report.formats.document import SCHEMA, Document
from ortkit.report.formats.optimize import Optimization
from ortkit.report.formats.profile import Profile
from ortkit.report.formats.tune import Tuning

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

_Record = TypeVar("_Record", bound="DataclassInstance")

_KINDS = {each.kind: each for each in (Report, Comparison, Optimization, Profile, Tuning)}
_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_LONGEST_QUOTE = 40
_LONGEST_CALL_MS = 1e12  # 30 years: no call takes it, and no ratio of such times overflows
_WRITE_AGAIN = "Write it again with --output."
# For the keys that a minimal bench report may leave out.
_BENCH_DEFAULTS = {
    "complete": True,
    "device": {"name": "unknown", "software": False},
    "placement": {},
    "fallbacks": {},
    "unapplied": {},
    "settings": {},
    "guesses": [],
    "created": "",
}
_hints = cache(typing.get_type_hints)


class _FormatError(Exception):
    """What is wrong with the document, in words that follow "damaged:"."""


def read_document(path: str | os.PathLike[str]) -> Document:
    """Keys that this release does not know are ignored. Raises InputError."""
    label = printable(os.fspath(path))
    try:
        stored = _parse(Path(path).read_bytes())
        return _read_record(_kind_of(stored, label), _with_defaults(stored), "")
    except OSError as error:
        raise InputError(f"Cannot read {label}: {error.strerror}.") from error
    except _FormatError as error:
        raise InputError(f"{label} is damaged: {error}. {_WRITE_AGAIN}") from None


def _parse(data: bytes) -> Any:
    if not data.strip():
        raise _FormatError("it is empty")
    try:
        return json.loads(data, parse_float=_finite, parse_constant=_finite)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise _FormatError(f"it is cut short, or not JSON ({error.msg}: {place})") from None
    except (ValueError, RecursionError):  # not text, or beyond the parser's limits
        raise _FormatError("it is cut short, or not JSON") from None


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise _FormatError(f"it holds {text[:_LONGEST_QUOTE]}, which no report does")
    return number


def _kind_of(stored: Any, label: str) -> type[Document]:
    if isinstance(stored, dict) and stored.keys() == {"error"}:
        raise InputError(f"{label} is no report, but what a failed run printed: {stored['error']}")
    if not isinstance(stored, dict) or "schema" not in stored:
        raise InputError(f'{label} is not an ortkit report: it has no "schema". {_WRITE_AGAIN}')
    if (schema := _read(int, stored["schema"], "schema")) > SCHEMA:
        raise InputError(
            f"{label} is in format version {schema}, which is newer than this ortkit reads "
            f"({SCHEMA}). Upgrade ortkit."
        )
    if schema < 1:
        raise _FormatError(f"there is no schema {schema}")
    if (kind := _read(str, stored.get("kind", Report.kind), "kind")) not in _KINDS:
        raise InputError(f"{label} is a report of a newer kind, {kind!r}. Upgrade ortkit.")
    return _KINDS[kind]


def _with_defaults(stored: dict[str, Any]) -> dict[str, Any]:
    if stored.get("kind", Report.kind) != Report.kind:
        return stored
    for result in stored["results"] if isinstance(stored.get("results"), list) else ():
        if isinstance(result, dict) and isinstance(samples := result.get("samples_ms"), list):
            result.setdefault("round_sizes", [len(samples)] if samples else [])
    return _BENCH_DEFAULTS | stored


def _read(hint: Any, value: Any, where: str) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hint in (object, Any):
        return value
    if origin in (types.UnionType, typing.Union):
        [hint] = (each for each in arguments if each is not types.NoneType)
        return None if value is None else _read(hint, value, where)
    if origin is Literal:
        return _expect(value in arguments, f"one of {', '.join(arguments)}", value, where)
    if origin is tuple:
        items = _expect(isinstance(value, list), "a list", value, where)
        return tuple(_read(arguments[0], item, f"{where}[{n}]") for n, item in enumerate(items))
    if origin is Mapping:
        items = _expect(isinstance(value, dict), "an object", value, where).items()
        return {key: _read(arguments[1], item, f"{where}[{key!r}]") for key, item in items}
    if isinstance(hint, type) and is_dataclass(hint):
        stored = _expect(isinstance(value, dict), "an object", value, where)
        return _read_record(hint, stored, where)
    return _read_scalar(hint, value, where)


def _read_scalar(hint: type, value: Any, where: str) -> Any:
    # JSON has one type of number, and tools that rewrite it turn 2.0 into 2 and back.
    if hint in (int, float) and type(value) in (int, float):
        fits = abs(value) <= sys.float_info.max and (hint is float or value == int(value))
        return hint(_expect(fits, _WORDS[hint], value, where))
    return _expect(type(value) is hint, _WORDS[hint], value, where)


def _read_record(record_type: type[_Record], stored: dict[str, Any], where: str) -> _Record:
    values = {}
    for item in fields(record_type):
        place = f"{where}.{item.name}" if where else item.name
        if item.name in stored:
            values[item.name] = _read(_hints(record_type)[item.name], stored[item.name], place)
        elif item.default is MISSING and item.default_factory is MISSING:
            raise _FormatError(f"{place} is missing")
    record = record_type(**values)
    if isinstance(record, Result):
        _check_samples(record, where)
    return record


def _check_samples(result: Result, where: str) -> None:
    count, sizes = len(result.samples_ms), result.round_sizes
    if result.iterations != count:
        raise _FormatError(f"{where} has {count:,} samples for {result.iterations:,} iterations")
    if sum(sizes) != count or min(sizes, default=1) < 1:
        raise _FormatError(f"{where}.round_sizes do not add up to its {count:,} samples")
    if min(result.samples_ms, default=0) < 0:
        raise _FormatError(f"{where}.samples_ms holds a negative time")
    if max(result.samples_ms, default=0) > _LONGEST_CALL_MS:
        raise _FormatError(f"{where}.samples_ms holds a time that no call takes")


def _expect(is_right: bool, wanted: str, value: Any, where: str) -> Any:
    if not is_right:
        raise _FormatError(f"{where} must be {wanted}, not {json.dumps(value)[:_LONGEST_QUOTE]}")
    return value
