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
    if array.dtype.kind in "USMmc" or array.dtype.name.startswith("void"):
        raise InputError(f"{where}: the input takes {port.dtype}, not {array.dtype}.")
    if array.dtype == port.dtype:
        return np.asarray(array, order="C")
    for item in array.flat if array.dtype.kind == "O" else ():
        if not isinstance(item, int | float):
            raise InputError(f"{where}: the input takes numbers, and {item!r:.40} is not one.")
    with np.errstate(all="ignore"):
        widen = _to_floats if port.category == "float" else _to_integers
        return widen(array.ravel(), port, where).astype(port.dtype).reshape(array.shape)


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


def _to_floats(flat: NDArray[Any], port: Port, where: str) -> NDArray[Any]:
    try:
        wide = flat.astype(np.float64)
    except OverflowError:
        raise InputError(f"{where}: a number is too large for {port.dtype}.") from None
    # Just past the largest value still rounds to it, as "-3.4028235e38" must.
    is_beyond = np.isfinite(wide) & (np.abs(wide) > float(port.limits.max) * (1 + 1e-7))
    _refuse_any(wide[is_beyond][:1].tolist(), port, where, "Give smaller values.")
    return wide


def _to_integers(flat: NDArray[Any], port: Port, where: str) -> NDArray[Any]:
    low, high = (0, 1) if port.category == "bool" else (int(port.limits.min), int(port.limits.max))
    flat = flat if flat.dtype.kind in "biuO" else flat.astype(np.float64)
    # Compared as Python's numbers, since no one numpy dtype holds them all exactly.
    extremes = flat[[flat.argmin(), flat.argmax()]].tolist() if flat.size else []
    misfits = flat[flat % 1 != 0][:1].tolist() + [n for n in extremes if not low <= n <= high]
    _refuse_any(misfits, port, where, f"Give whole numbers from {low} to {high}.")
    return flat.astype(np.int64 if low < 0 else np.uint64)


def _refuse_any(misfits: list[Any], port: Port, where: str, fix: str) -> None:
    if misfits:
        first = repr(misfits[0])[:40]
        raise InputError(f"{where}: {first} does not fit the input's {port.dtype}. {fix}")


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
