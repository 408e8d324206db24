"""Keeping columns' types through Ray Data's numpy batches.

Ray converts each block to numpy before it calls a predictor, and guesses Arrow types for the arrays
that come back. That rounds integers that have nulls, drops time zones, and gives a column another
type in each batch. Ray has no setting for this, so within a predictor's actor both conversions are
wrapped: an array that comes back as it was handed out is replaced by the column that it came from.
"""

import functools
import importlib
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Makes a one-column table of an array under the given name, or gives None to leave that to Ray.
_Converter = Callable[[str, NDArray[Any]], Any]

_converters: dict[int, _Converter] = {}  # by the id of an array, for as long as it lives


@functools.cache
def wrap_conversions() -> None:
    """From now on, the batches that Ray Data makes in this process keep their columns' types."""
    accessor = _accessor()
    to_batch, to_block = accessor.to_batch_format, accessor.batch_to_arrow_block

    def to_batch_format(self: Any, batch_format: str | None) -> Any:
        batch = to_batch(self, batch_format)
        return _traced(batch, self.to_block()) if batch_format == "numpy" else batch

    accessor.to_batch_format = to_batch_format
    accessor.batch_to_arrow_block = staticmethod(lambda batch: to_table(batch, to_block))

    # With zero_copy_batch=False, some versions copy each array before they hand it out.
    batching: Any = importlib.import_module("ray.data._internal.block_batching.util")
    if copy := getattr(batching, "_copy_batch", None):
        batching._copy_batch = lambda batch: _traced_alike(copy(batch), batch)  # noqa: SLF001


def to_arrays(table: Any) -> dict[str, NDArray[Any]]:
    """An Arrow table as Ray would hand it out. `to_table` restores its columns."""
    return _traced(_accessor().for_block(table).to_numpy(), table)


def to_table(batch: Mapping[str, Any], convert_rest: Callable[[Any], Any] | None = None) -> Any:
    """A batch as an Arrow table. Ray converts the arrays about which nothing is known."""
    convert_rest = convert_rest or _accessor().batch_to_arrow_block
    known = {
        name: table
        for name, array in batch.items()
        if id(array) in _converters and (table := _converters[id(array)](name, array)) is not None
    }
    if not known:
        return convert_rest(batch)
    rest = convert_rest({name: array for name, array in batch.items() if name not in known})
    tables = {name: known.get(name, rest) for name in batch}
    arrow = importlib.import_module("pyarrow")
    schema = arrow.schema([table.field(name) for name, table in tables.items()])
    return arrow.Table.from_arrays([table[name] for name, table in tables.items()], schema=schema)


def with_free_shape(rows: NDArray[Any]) -> NDArray[Any]:
    """The same rows, to be stored with a free shape even if they all have one shape."""
    return _register(rows, _free_shaped)


def _accessor() -> Any:
    return importlib.import_module("ray.data.block").BlockAccessor


def _register(array: NDArray[Any], converter: _Converter) -> NDArray[Any]:
    view = array.view()  # the block may hold the array itself, which would then never be dropped
    _converters[id(view)] = converter
    weakref.finalize(view, _converters.pop, id(view))
    return view


def _traced(batch: dict[str, Any], block: Any) -> dict[str, Any]:
    return {
        name: _register(array, functools.partial(_original, block, name))
        if isinstance(array, np.ndarray) and not _is_numpy_already(block[name])
        else array
        for name, array in batch.items()
    }


def _is_numpy_already(column: Any) -> bool:
    """Of a pandas column. Going through Arrow's conversion would turn its NaNs into nulls."""
    dtype = getattr(column, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype.kind != "O"


def _traced_alike(copies: Any, batch: Any) -> Any:
    for name, array in batch.items() if isinstance(batch, dict) else ():
        if id(array) in _converters:
            copies[name] = _register(copies[name], _converters[id(array)])
    return copies


def _original(block: Any, column: str, name: str, array: NDArray[Any]) -> Any:
    accessor = _accessor().for_block(_accessor().for_block(block).select([column]))
    try:
        # A subclass may have edited the array in place.
        is_unchanged = _same(array, accessor.to_numpy()[column])
        return accessor.to_arrow().rename_columns([name]) if is_unchanged else None
    except Exception:  # Python objects that cannot be compared, or that Arrow cannot hold
        return None


def _same(a: Any, b: Any) -> bool:
    if type(a) is not type(b):
        return False
    if isinstance(a, np.ndarray):
        if (a.dtype, a.shape) != (b.dtype, b.shape):
            return False
        if a.dtype == object:
            return all(map(_same, a.flat, b.flat))
        return bool(a.__array_interface__ == b.__array_interface__ or a.tobytes() == b.tobytes())
    if isinstance(a, dict):
        return _same(list(a.items()), list(b.items()))
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return a is b or bool(a == b) or bool(a != a and b != b)  # NaN is unequal to itself


def _free_shaped(name: str, rows: NDArray[Any]) -> Any:
    cells = list(rows)
    ranks = {cell.ndim if isinstance(cell, np.ndarray) else 0 for cell in cells}
    if len(ranks) != 1 or 0 in ranks or cells[0].dtype.type.__module__ != "numpy":
        return None  # scalars, maps, and what Arrow has no tensors for, such as bfloat16
    arrow = importlib.import_module("pyarrow")
    if cells[0].dtype != object:
        tensors = importlib.import_module("ray.data.extensions").ArrowVariableShapedTensorArray
        return arrow.table({name: tensors.from_numpy(cells)})
    text = arrow.string()  # Ray's tensors cannot hold Python strings
    for _ in range(cells[0].ndim):
        text = arrow.list_(text)
    return arrow.table({name: arrow.array([cell.tolist() for cell in cells], text)})
