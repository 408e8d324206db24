"""Host arrays in the one form that the runtime reads correctly."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from ortkit._util.text import format_bytes
from ortkit.errors import TensorError
from ortkit.memory.dtypes import STRING, Array, DType, element_of

_ALIGNMENT = 64  # a cache line; also what JAX needs to take memory without a copy


def as_array(source: object) -> Array:
    """`source` as a plain ndarray, with no copy if it already is one, and no cast."""
    if type(source) is np.ndarray:
        return source
    masked = sys.modules.get("numpy.ma")
    if masked is not None and masked.is_masked(source):
        raise TensorError("A masked array would lose its mask. Pass array.filled(value).")
    try:
        array = np.asarray(source)
        if array.dtype.kind in "US" and not isinstance(source, np.ndarray):
            # Fixed-width strings drop trailing NULs, and turn numbers into text.
            return np.array(source, dtype=object)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TensorError(f"A {type(source).__name__} is not an array here: {error}") from error
    return array


def why_not_borrowable(array: Array) -> str | None:
    """Why the runtime cannot use the array's own memory, if it cannot."""
    if not array.flags.c_contiguous:
        return "it is not C-contiguous"
    if not array.dtype.isnative:
        return "its byte order is not this machine's"
    if not array.flags.aligned:
        return "it is not aligned for its dtype"
    return None


def normalized(array: Array) -> Array:
    """The same values, C-contiguous, aligned and in native byte order; a copy only if needed."""
    element = element_of(array.dtype)
    if element is STRING:
        return _as_text(array)
    if why_not_borrowable(array) is None:
        return array
    result = empty(array.shape, element.dtype)
    np.copyto(result, array)
    return result


def empty(shape: Sequence[int], dtype: DType) -> Array:
    """An uninitialised array that starts on a cache line."""
    nbytes = math.prod(shape) * dtype.itemsize
    try:
        if dtype.kind == "O":
            return np.full(shape, "", dtype)
        block = np.empty(nbytes + _ALIGNMENT, np.uint8)
    except (MemoryError, ValueError):
        raise TensorError(f"Cannot allocate {format_bytes(nbytes)} of host memory.") from None
    return np.ndarray(shape, dtype, block, -address_of(block) % _ALIGNMENT)


def address_of(array: Array) -> int:
    return array.ctypes.data


def alias(
    address: int,
    shape: Sequence[int],
    dtype: DType,
    owner: object,
    *,
    strides: Sequence[int] | None = None,
    readonly: bool = False,
) -> Array:
    """An array over raw memory. It and every view of it keep `owner` alive."""
    if not address:  # only an empty tensor gets here, and numpy refuses NULL
        return np.empty(shape, dtype)
    interface = {
        "version": 3,
        "data": (address, readonly),
        "shape": tuple(shape),
        "strides": None if strides is None else tuple(strides),
        "typestr": f"=u{dtype.itemsize}",  # the interface cannot spell ml_dtypes' types
    }
    return np.asarray(_Lender(interface, owner)).view(dtype)


class _Lender:
    __slots__ = ("__array_interface__", "owner")

    def __init__(self, interface: dict[str, Any], owner: object) -> None:
        self.__array_interface__ = interface
        self.owner = owner


def _as_text(array: Array) -> Array:
    """Any of numpy's string layouts as `str` objects, the only one that the runtime gets right."""
    texts = empty((array.size,), STRING.dtype)
    for index, item in enumerate(array.reshape(-1).tolist()):
        if not isinstance(item, str | bytes):
            raise TensorError(
                f"Item {index} is {type(item).__name__}, and an array of objects may hold only "
                "str or UTF-8 bytes. For numbers, use a numeric dtype."
            )
        try:
            texts[index] = (item.encode() if isinstance(item, str) else item).decode()
        except UnicodeError as error:
            raise TensorError(f"Item {index} is not valid UTF-8 text: {error}.") from None
    return texts.reshape(array.shape)
