"""Opening a saved report of any command, as the dataclass that wrote it."""

import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from ortkit._util.text import printable
from ortkit.errors import InputError
from ortkit.report.formats.bench import Report, Result
from ortkit.report.formats.compare import Comparison
from ortkit.report.formats.document import SCHEMA, Document
from ortkit.report.formats.optimize import Optimization
from ortkit.report.formats.profile import Profile
from ortkit.report.formats.tune import Tuning

_KINDS = {each.kind: each for each in (Report, Comparison, Optimization, Profile, Tuning)}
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


class _FormatError(Exception):
    """What is wrong with the document, in words that follow "damaged:"."""


def read_document(path: str | os.PathLike[str]) -> Document:
    """Keys that this release does not know are ignored. Raises InputError."""
    label = printable(os.fspath(path))
    try:
        stored = _parse(Path(path).read_bytes())
        kind = _kind_of(stored, label)
        # Not strict, since JSON has one type of number, and tools that rewrite it turn 2 into 2.0.
        document = msgspec.convert(_with_defaults(stored), kind, strict=False)
        for where, result in _results(document):
            _check_samples(result, where)
        return document
    except OSError as error:
        raise InputError(f"Cannot read {label}: {error.strerror}.") from error
    except (_FormatError, msgspec.ValidationError) as error:
        raise InputError(f"{label} is damaged: {error}. {_WRITE_AGAIN}") from None


def _parse(data: bytes) -> Any:
    if not data.strip():
        raise _FormatError("it is empty")
    try:
        return json.loads(data, parse_float=_finite, parse_constant=_finite, parse_int=_whole)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise _FormatError(f"it is cut short, or not JSON ({error.msg}: {place})") from None
    except (ValueError, RecursionError):  # not text, or beyond the parser's limits
        raise _FormatError("it is cut short, or not JSON") from None


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise _FormatError(f"it holds {text[:_LONGEST_QUOTE]}, which no report does")
    return number


def _whole(text: str) -> int:
    _finite(text)
    return int(text)


def _kind_of(stored: Any, label: str) -> type[Document]:
    if isinstance(stored, dict) and stored.keys() == {"error"}:
        raise InputError(f"{label} is no report, but what a failed run printed: {stored['error']}")
    if not isinstance(stored, dict) or "schema" not in stored:
        raise InputError(f'{label} is not an ortkit report: it has no "schema". {_WRITE_AGAIN}')
    if type(schema := stored["schema"]) not in (int, float) or schema < 1:
        raise _FormatError(f"there is no schema {json.dumps(schema)[:_LONGEST_QUOTE]}")
    if schema > SCHEMA:
        raise InputError(
            f"{label} is in format version {schema}, which is newer than this ortkit reads "
            f"({SCHEMA}). Upgrade ortkit."
        )
    if (kind := str(stored.get("kind", Report.kind))) not in _KINDS:
        raise InputError(f"{label} is a report of a newer kind, {kind!r}. Upgrade ortkit.")
    return _KINDS[kind]


def _with_defaults(stored: dict[str, Any]) -> dict[str, Any]:
    if stored.get("kind", Report.kind) != Report.kind:
        return stored
    for result in stored["results"] if isinstance(stored.get("results"), list) else ():
        if isinstance(result, dict) and isinstance(samples := result.get("samples_ms"), list):
            result.setdefault("round_sizes", [len(samples)] if samples else [])
    return _BENCH_DEFAULTS | stored


def _results(document: Document) -> Iterator[tuple[str, Result]]:
    for index, result in enumerate(document.results if isinstance(document, Report) else ()):
        yield f"results[{index}]", result
    for index, row in enumerate(document.rows if isinstance(document, Comparison) else ()):
        yield from ((f"rows[{index}].a", row.a), (f"rows[{index}].b", row.b))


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
