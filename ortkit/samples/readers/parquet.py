"""Parquet: a sample for each row, whose columns are matched as a record's keys are."""

from collections.abc import Callable, Iterator
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any

from ortkit.samples.memory import require_memory
from ortkit.samples.readers.base import Reading, SampleConsumer, library
from ortkit.samples.readers.records import read_records

_BATCH_BYTES, _MOST_BATCH_ROWS = 4 << 20, 4096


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

    def records() -> Iterator[tuple[str, Callable[[], Any]]]:
        rows = ((batch, index) for batch in batches() for index in range(batch.num_rows))
        return ((f"row {number}", partial(_record, *row)) for number, row in enumerate(rows, 1))

    return read_records(records, target, "column")


def _record(batch: Any, index: int) -> dict[str, Any]:
    [record] = batch.slice(index, 1).to_pylist()
    return {name: _plain(value) for name, value in record.items()}


def _plain(value: Any) -> Any:
    """As JSON would hold it. A date becomes text."""
    if isinstance(value, Decimal):
        return float(value)
    return value if isinstance(value, int | float | list | dict | None) else str(value)
