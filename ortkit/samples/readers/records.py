"""JSON Lines, JSON lists and Parquet: a sample for each record."""

import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

from ortkit._util.text import format_names
from ortkit.samples.readers.arrays import read_arrays, without_repeats
from ortkit.samples.readers.base import Reading, SampleConsumer, Values, library
from ortkit.samples.readers.columns import Columns
from ortkit.samples.readers.names import mentions_text
from ortkit.samples.readers.textfile import LONGEST_LINE, TextFile
from ortkit.samples.refusals import require_memory

LONGEST_LINE_OF_NUMBERS = 256_000_000

_HEAD_RECORDS = 20
_Records = Callable[[], Iterable[tuple[str, Any]]]
_BATCH_BYTES, _MOST_BATCH_ROWS = 4 << 20, 4096


def read_json_lines(file: TextFile, target: SampleConsumer) -> Reading:
    """A JSON list is read too, since files of either kind get either suffix."""
    is_list = re.match(r"\[\s*(\{|$)", next(_lines(file, target), ("", ""))[1])
    return read_json(file, target) if is_list else _read_lines(file, target)


def _lines(file: TextFile, target: SampleConsumer) -> Iterator[tuple[str, str]]:
    takes_only_text = target.takes_text and len(target.payloads) == 1
    return file.lines(LONGEST_LINE if takes_only_text else LONGEST_LINE_OF_NUMBERS)


def _read_lines(file: TextFile, target: SampleConsumer) -> Reading:
    return _read_records(lambda: _lines(file, target), _parse_line, target, "key")


def read_json(file: TextFile, target: SampleConsumer) -> Reading:
    require_memory(file.path.stat().st_size, "the file")
    try:
        document = json.loads(file.read(), object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":  # pandas and datasets give JSON Lines this suffix
            return _read_lines(file, target)
        raise
    if isinstance(document, dict) and (target.flags.columns or _holds_text(document, target)):
        document = [document]
    if not (isinstance(document, list) and _holds_records(document, target)):
        return read_arrays(file.path, target, document)
    labelled = [(f"item {number}", item) for number, item in enumerate(document, 1)]
    return _read_records(lambda: labelled, lambda item: item, target, "key")


def _holds_text(value: Any, target: SampleConsumer) -> bool:
    """Whether an object or a list has text for the tokenizer."""
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return target.tokens_input is not None and any(isinstance(item, str) for item in items)


def _holds_records(items: list[Any], target: SampleConsumer) -> bool:
    """Whether a list is of samples, and is not itself the value of the model's only input."""
    if any(isinstance(item, dict) or _holds_text(item, target) for item in items):
        return True
    if all(isinstance(item, str) for item in items):
        taker = target.text_input
        return taker.axes[-1:] in ((), (1,)) if taker else target.ids_input is not None
    lengths = {len(item) if isinstance(item, list) else None for item in items}
    return len(target.inputs) == len(target.ports) and len(lengths) > 1 and None not in lengths


def _parse_line(line: str) -> Any:
    try:
        return json.loads(line, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"not valid JSON ({error.msg}, at column {error.colno}). Write one record a line"
        ) from error


def _read_records(
    records: _Records, parse: Callable[[Any], Any], target: SampleConsumer, noun: str
) -> Reading:
    head = []
    for label, item in itertools.islice(records(), _HEAD_RECORDS):
        try:
            head.append(_start(_as_record(parse(item), target)))
        except ValueError as error:
            raise ValueError(f"{label}: {error}") from error
    if not head:
        raise ValueError("it holds no inputs")
    # A later record may set an input that the first left to be generated.
    optional = (target.ports.keys() - head[0].keys()) | target.defaults.keys()
    names = list(dict.fromkeys(key for record in head for key in record if key not in optional))
    columns = Columns(target, names, [[each.get(name) for name in names] for each in head], noun)
    is_chosen = bool(target.flags.columns)

    def load(item: Any) -> Values:
        record = _as_record(parse(item), target)
        if lacking := [names[i] for i in columns.used if names[i] not in record]:
            raise ValueError(f"it lacks {format_names(lacking)}, which another record has")
        new = record.keys() - names - optional
        if not is_chosen and target.takes_text and (texts := sorted(filter(mentions_text, new))):
            raise ValueError(
                f"it has {format_names(texts)}, which the first records lack. Give each record "
                "the same keys, or list the ones to use with --columns"
            )
        values = columns.values([record.get(name) for name in names])
        return {key: record[key] for key in record if key in optional} | values

    return Reading(records, load, columns.how)


def _start(value: Any) -> Any:
    """Only as much of a value as shows its kind."""
    if isinstance(value, list):
        return [_start(item) for item in value[:1]]
    if isinstance(value, dict):
        return {key: _start(item) for key, item in value.items()}
    return value[:200] if isinstance(value, str) else value


def _as_record(value: Any, target: SampleConsumer) -> dict[str, Any]:
    """Name a bare value for the input that takes it."""
    ports = [each.port for each in target.payloads] or list(target.ports.values())
    if isinstance(value, dict):
        is_map = len(ports) == 1 and ports[0].kind == "map" and ports[0].name not in value
        if not is_map:
            return value
    if isinstance(value, str):
        return {"text": value}
    if _holds_text(value, target) and len(value) == 2:
        return {"text": value[0], "text_pair": value[1]}
    if len(ports) != 1:
        raise ValueError('a record must be an object such as {"INPUT": [[1, 2, 3]]}')
    return {ports[0].name: value}


def read_parquet(path: Path, target: SampleConsumer) -> Reading:
    parquet = library("pyarrow.parquet", "pyarrow", "Parquet")

    def batches() -> Iterator[Any]:
        with parquet.ParquetFile(path, buffer_size=_BATCH_BYTES, pre_buffer=False) as file:
            for index in range(file.num_row_groups):
                group = file.metadata.row_group(index)
                # By the count of values too, as repeated ones take almost no room in the file.
                values = sum(group.column(n).num_values for n in range(group.num_columns))
                size = max(group.total_byte_size, 8 * values) // max(1, group.num_rows)
                require_memory(size, "a row")
                rows = max(1, min(_MOST_BATCH_ROWS, _BATCH_BYTES // max(1, size)))
                yield from file.iter_batches(rows, [index], use_threads=False)

    def records() -> Iterator[tuple[str, Any]]:
        rows = ((batch, index) for batch in batches() for index in range(batch.num_rows))
        return ((f"row {number}", row) for number, row in enumerate(rows, 1))

    return _read_records(records, _parse_row, target, "column")


def _parse_row(row: tuple[Any, int]) -> dict[str, Any]:
    batch, index = row
    [record] = batch.slice(index, 1).to_pylist()
    return {name: _plain(value) for name, value in record.items()}


def _plain(value: Any) -> Any:
    """As JSON would hold it. A date becomes text."""
    if isinstance(value, Decimal):
        return float(value)
    return value if isinstance(value, int | float | list | dict | None) else str(value)
