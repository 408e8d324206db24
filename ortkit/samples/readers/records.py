"""JSON Lines and JSON lists: a sample for each record."""

import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from ortkit._util.text import format_names
from ortkit.samples.memory import require_memory
from ortkit.samples.readers.arrays import read_arrays
from ortkit.samples.readers.base import Entry, Reading, SampleConsumer, Values, lines
from ortkit.samples.readers.columns import Columns

_Records = Callable[[], Iterator[tuple[str, Callable[[], Any]]]]


def read_json_lines(path: Path, target: SampleConsumer) -> Reading:
    """A JSON list is read too, since files of either kind get either suffix."""
    is_list = re.match(r"\[\s*(\{|$)", next(lines(path), (0, ""))[1])
    return read_json(path, target) if is_list else _read_lines(path, target)


def _read_lines(path: Path, target: SampleConsumer) -> Reading:
    def records() -> Iterator[tuple[str, Callable[[], Any]]]:
        return ((f"line {number}", partial(_parse_line, line)) for number, line in lines(path))

    return _read_records(records, target)


def read_json(path: Path, target: SampleConsumer) -> Reading:
    require_memory(path.stat().st_size, "the file")
    try:
        document = json.loads(path.read_bytes())
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":  # pandas and datasets give JSON Lines this suffix
            return _read_lines(path, target)
        raise
    if not (isinstance(document, list) and _holds_records(document, target)):
        return read_arrays(path, target)

    def records() -> Iterator[tuple[str, Callable[[], Any]]]:
        indices = range(len(document))
        return ((f"item {index + 1}", partial(document.__getitem__, index)) for index in indices)

    return _read_records(records, target)


def _holds_records(items: list[Any], target: SampleConsumer) -> bool:
    """Whether a list is of samples, and is not itself the value of the model's only input."""
    if any(isinstance(item, dict) for item in items):
        return True
    if all(isinstance(item, str) for item in items):
        taker = target.text_input
        return taker.axes[-1:] in ((), (1,)) if taker else target.ids_input is not None
    lengths = {len(item) if isinstance(item, list) else None for item in items}
    return len(target.inputs) == len(target.ports) and len(lengths) > 1 and None not in lengths


def _parse_line(line: str) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"not valid JSON ({error.msg}, at column {error.colno}). Write one record a line"
        ) from error


def _read_records(records: _Records, target: SampleConsumer) -> Reading:
    label, parse = next(records(), (None, dict))
    if label is None:
        return Reading(lambda: iter(()), "")
    try:
        first = _as_record(parse(), target)
    except ValueError as error:
        raise ValueError(f"{label}: {error}") from error
    names = [key for key in first if key not in target.defaults]
    columns = Columns(target, names, [[first[name] for name in names]], "key")

    def load(parse: Callable[[], Any]) -> Values:
        record = _as_record(parse(), target)
        if lacking := [names[i] for i in columns.used if names[i] not in record]:
            raise ValueError(f"it lacks {format_names(lacking)}, which the first record has")
        values = columns.values([record.get(name) for name in names])
        # A later record may set an input that the first left to be generated.
        more = (record.keys() - first.keys()) & target.ports.keys()
        return {
            key: record[key] for key in record if key in more or key in target.defaults
        } | values

    return Reading(lambda: (Entry(label, partial(load, p)) for label, p in records()), columns.how)


def _as_record(value: Any, target: SampleConsumer) -> dict[str, Any]:
    """Name a bare value for the input that takes it."""
    ports = [each.port for each in target.payloads] or list(target.ports.values())
    if isinstance(value, dict):
        is_map = len(ports) == 1 and ports[0].kind == "map" and ports[0].name not in value
        if not is_map:
            return value
    if isinstance(value, str):
        return {"text": value}
    if len(ports) != 1:
        raise ValueError('a record must be an object such as {"INPUT": [[1, 2, 3]]}')
    return {ports[0].name: value}
