"""The user's values in an input's own dtype. Rounding a float is the only change allowed."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ortkit.analysis.ports import Port
from ortkit.errors import InputError


def convert(value: Any, port: Port, where: str) -> Any:
    """`value` as the array, list of arrays or dict that `port` takes."""
    if port.kind == "sequence":
        if not isinstance(value, list) and not np.ndim(value):
            raise InputError(f"{where}: the input is a sequence. Give a list of tensors.")
        return [to_array(item, port, where) for item in value]
    if port.kind == "map":
        return _to_map(value, port, where)
    return to_array(value, port, where)


def to_array(value: Any, port: Port, where: str) -> NDArray[Any]:
    array = value if isinstance(value, np.ndarray) else _from_lists(value, where)
    if port.category == "text":
        return _to_text(array, where)
    if array.dtype.kind == "O":
        array = _to_numbers(array, port, where)
    if array.dtype.kind in "USMmc" or array.dtype.name.startswith("void"):
        raise InputError(f"{where}: the input takes {port.dtype}, not {array.dtype}.")
    if array.dtype == port.dtype:
        return np.asarray(array, order="C")
    with np.errstate(all="ignore"):
        wide = array if array.dtype.kind in "biu" else array.astype(np.float64)
        _refuse_any(wide, _misfits(wide, port), port, where)
        return wide.astype(port.dtype, order="C")


def _from_lists(value: Any, where: str) -> NDArray[Any]:
    try:
        array = np.array(value, dtype=object)
        if not any(isinstance(item, list) for item in array.ravel()):
            return array
    except (ValueError, RuntimeError):
        pass
    raise InputError(f"{where}: the rows differ in length or depth. Pad them to one shape.")


def _to_text(array: NDArray[Any], where: str) -> NDArray[Any]:
    texts = []
    for item in array.ravel().tolist():
        try:
            texts.append(item.decode() if isinstance(item, bytes) else item)
        except UnicodeDecodeError:
            raise InputError(f"{where}: {item[:20]!r} is not UTF-8 text.") from None
        if not isinstance(texts[-1], str):
            raise InputError(f"{where}: the input takes strings, and {item!r:.40} is not one.")
    return np.array(texts, object).reshape(array.shape)


def _to_numbers(array: NDArray[Any], port: Port, where: str) -> NDArray[Any]:
    items = array.ravel().tolist()
    for item in items:
        if not isinstance(item, int | float):
            raise InputError(f"{where}: the input takes numbers, and {item!r:.40} is not one.")
    if port.category != "float":
        # Checked as Python's numbers, since no one numpy dtype holds them all exactly.
        low, high = _bounds(port)
        misfits = [not (low <= item <= high and item == int(item)) for item in items]
        _refuse_any(array, np.array(misfits, bool).reshape(array.shape), port, where)
        return np.array([int(item) for item in items], port.dtype).reshape(array.shape)
    try:
        return array.astype(np.float64)
    except OverflowError:
        raise InputError(f"{where}: a number is too large for {port.dtype}.") from None


def _misfits(array: NDArray[Any], port: Port) -> Any:
    if port.category == "float":
        largest = float(port.limits.max)
        # Just past the largest value still rounds to it, as "-3.4028235e38" must.
        return np.isfinite(array) & (np.abs(array.astype(np.float64)) > largest * (1 + 1e-7))
    low, high = _bounds(port)
    if array.dtype.kind == "f":
        return ~((array >= float(low)) & (array < float(high + 1)) & (array == np.floor(array)))
    extremes = (array.min(), array.max()) if array.size else ()
    return np.isin(array, [each for each in extremes if not low <= int(each) <= high])


def _bounds(port: Port) -> tuple[int, int]:
    if port.category == "bool":
        return 0, 1
    return int(port.limits.min), int(port.limits.max)


def _refuse_any(array: NDArray[Any], misfits: Any, port: Port, where: str) -> None:
    if np.any(misfits):
        first = array[misfits].tolist()[0]
        fix = "Give smaller values."
        if port.category != "float":
            fix = "Give whole numbers from {} to {}.".format(*_bounds(port))
        raise InputError(f"{where}: {first!r:.40} does not fit the input's {port.dtype}. {fix}")


def _to_map(value: Any, port: Port, where: str) -> dict[Any, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{where}: the input is a map. Give a JSON object.")
    try:
        keys = [key if port.has_text_keys else int(key) for key in value]
    except ValueError:
        raise InputError(f"{where}: the map's keys must be whole numbers.") from None
    values = to_array(list(value.values()), port, where)
    if values.ndim != 1:
        raise InputError(f"{where}: the map takes one value for each key, not a list.")
    return dict(zip(keys, values.tolist(), strict=True))
