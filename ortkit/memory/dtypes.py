"""The one table of element types, and the packing of those narrower than a byte."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from ortkit.errors import TensorError

Array: TypeAlias = "np.ndarray[Any, np.dtype[Any]]"
"""A numpy array."""
DType: TypeAlias = "np.dtype[Any]"
"""A numpy dtype, which may be one of ml_dtypes'."""


@functools.cache
def _dtype_named(name: str) -> DType:
    return np.dtype(name)


class Element(NamedTuple):
    """One element type, under each of its names."""

    numpy_name: str
    runtime_name: str
    code: int  # onnx.TensorProto.DataType
    bits: int
    dlpack_code: int | None
    in_numpy: bool = True  # otherwise it comes from ml_dtypes

    @property
    def dtype(self) -> DType:
        if self.in_numpy:
            return _dtype_named(self.numpy_name)
        import ml_dtypes  # slow to import, and most models never need it

        scalar: type[np.generic] = getattr(ml_dtypes, self.numpy_name)
        return np.dtype(scalar)

    @property
    def packed(self) -> bool:
        """Whether the runtime keeps several in a byte, where numpy keeps one."""
        return self.bits < 8

    @property
    def itemsize(self) -> int:
        return max(1, self.bits // 8)

    def nbytes(self, shape: Sequence[int]) -> int:
        return (math.prod(shape) * self.bits + 7) // 8


STRING = Element("object", "string", 8, 8 * np.dtype(object).itemsize, None)
ELEMENTS = (
    Element("float32", "float", 1, 32, 2),
    Element("uint8", "uint8", 2, 8, 1),
    Element("int8", "int8", 3, 8, 0),
    Element("uint16", "uint16", 4, 16, 1),
    Element("int16", "int16", 5, 16, 0),
    Element("int32", "int32", 6, 32, 0),
    Element("int64", "int64", 7, 64, 0),
    STRING,
    Element("bool", "bool", 9, 8, 6),
    Element("float16", "float16", 10, 16, 2),
    Element("float64", "double", 11, 64, 2),
    Element("uint32", "uint32", 12, 32, 1),
    Element("uint64", "uint64", 13, 64, 1),
    Element("bfloat16", "bfloat16", 16, 16, 4, in_numpy=False),
    Element("float8_e4m3fn", "float8e4m3fn", 17, 8, 10, in_numpy=False),
    Element("float8_e4m3fnuz", "float8e4m3fnuz", 18, 8, 11, in_numpy=False),
    Element("float8_e5m2", "float8e5m2", 19, 8, 12, in_numpy=False),
    Element("float8_e5m2fnuz", "float8e5m2fnuz", 20, 8, 13, in_numpy=False),
    Element("uint4", "uint4", 21, 4, 1, in_numpy=False),
    Element("int4", "int4", 22, 4, 0, in_numpy=False),
    Element("float4_e2m1fn", "float4e2m1", 23, 4, 17, in_numpy=False),
    Element("float8_e8m0fnu", "float8e8m0", 24, 8, 14, in_numpy=False),
    Element("uint2", "uint2", 25, 2, 1, in_numpy=False),
    Element("int2", "int2", 26, 2, 0, in_numpy=False),
)
BY_NUMPY_NAME = {element.numpy_name: element for element in ELEMENTS}
BY_RUNTIME_NAME = {element.runtime_name: element for element in ELEMENTS}
BY_CODE = {element.code: element for element in ELEMENTS}
BY_DLPACK = {(element.dlpack_code, element.bits): element for element in ELEMENTS}


def element_of(dtype: DTypeLike) -> Element:
    """The element type of a numpy dtype or its name, whatever its byte order."""
    if isinstance(dtype, str) and dtype in BY_NUMPY_NAME:
        return BY_NUMPY_NAME[dtype]
    try:
        if dtype is None:  # numpy would read it as float64
            raise TypeError
        resolved = np.dtype(dtype)
    except (TypeError, ValueError):
        raise TensorError(f"{dtype!r} is not a numpy dtype. Give one such as np.float32.") from None
    return _element_of(resolved)


@functools.lru_cache(maxsize=256)
def _element_of(dtype: DType) -> Element:
    if dtype.kind in "USTO":
        return STRING
    if dtype.name not in BY_NUMPY_NAME:
        raise TensorError(f"ONNX Runtime has no tensors of {dtype}. Convert with .astype(...).")
    return BY_NUMPY_NAME[dtype.name]


def pack(array: Array, bits: int) -> Array:
    """One element a byte to the runtime's flat layout, the first in the lowest bits."""
    per_byte = 8 // bits
    items = array.reshape(-1).view(np.uint8) & np.uint8((1 << bits) - 1)
    packed = items[::per_byte].copy()
    for slot in range(1, per_byte):
        part = items[slot::per_byte]
        packed[: part.size] |= part << np.uint8(slot * bits)
    return packed


def unpack(packed: Array, element: Element, shape: Sequence[int]) -> Array:
    shifts = np.arange(0, 8, element.bits, dtype=np.uint8)
    items = (packed[:, None] >> shifts) & np.uint8((1 << element.bits) - 1)
    return items.reshape(-1)[: math.prod(shape)].view(element.dtype).reshape(shape)
