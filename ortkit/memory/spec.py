"""Descriptions of values and of the memory that they live in."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np

from ortkit._util.text import format_shape
from ortkit.errors import TensorError
from ortkit.memory.dtypes import DType, Element, element_of
from ortkit.runtime import Place

Shape: TypeAlias = tuple[int, ...]
"""The size of each axis."""

DLPACK_CPU = 1
_MOST_DIMS = 32  # numpy 1's limit


@dataclass(frozen=True)
class TensorSpec:
    """The shape and dtype of a value.

    A dim is a size, a name, or None if nothing is known; `shape` is None if the rank is unknown.
    Strings have dtype `object`. For a sequence or a map, `dtype` is that of its items, and
    `key_dtype` is set for maps and for sequences of maps.
    """

    shape: tuple[int | str | None, ...] | None
    """Its dims, or None if the rank is unknown."""
    dtype: DType
    """That of a tensor, or of a container's items."""
    _: KW_ONLY
    kind: Literal["tensor", "sequence", "map"] = "tensor"
    """What sort of value it is."""
    optional: bool = False
    """Whether the value may be None."""
    key_dtype: DType | None = None
    """That of a map's keys."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", np.dtype(self.dtype))
        if self.shape is not None:
            object.__setattr__(self, "shape", tuple(self.shape))

    @property
    def nbytes(self) -> int:
        """The size in the runtime's layout, which packs int4 and its kin. Dims must be fixed."""
        element = element_of(self.dtype)
        return element.nbytes(checked_shape(self.shape, element))

    def admits(self, shape: Sequence[int]) -> bool:
        """Whether `shape` has this rank and these fixed dims."""
        if self.shape is None:
            return True
        return len(shape) == len(self.shape) and all(
            size == dim for size, dim in zip(shape, self.shape, strict=True) if isinstance(dim, int)
        )

    def __str__(self) -> str:
        text = "string" if self.dtype.kind == "O" else self.dtype.name
        if self.key_dtype is not None:
            text = f"map from {'string' if self.key_dtype.kind == 'O' else 'int'} to {text}"
        if self.kind == "sequence":
            text = f"sequence of {text}"
        elif self.kind == "tensor":
            text = f"{text} {format_shape(self.shape)}"
        return f"optional {text}" if self.optional else text


@dataclass(frozen=True, kw_only=True)
class MemoryInfo:
    """One kind of memory on one device. Equal records mean that buffers can be shared."""

    name: str
    """What users see, such as "Cpu"."""
    device_id: int = 0
    """The number in "provider:1"."""
    vendor: str = ""
    """The maker's name, for people."""
    host_readable: bool = False
    """Whether an address in it is one that the host can read."""
    pinned: bool = False
    """Whether it is page-locked."""
    device_type: Literal["cpu", "gpu", "npu"] = "gpu"
    """With `vendor_id` and `device_id`, how the runtime identifies the device."""
    vendor_id: int = 0
    """The maker's PCI id."""
    runtime_device_id: int | None = None
    """The id that the runtime knows the device by, if that is not `device_id`."""
    dlpack_type: int | None = None
    """The DLDeviceType under which addresses may be exported, or None if they may not."""
    allocator: Any = field(default=None, compare=False, repr=False)
    """The OrtMemoryInfo to allocate from, for providers in a plugin library."""

    @property
    def place(self) -> Place:
        if self.host_readable:
            return Place()
        known_as = self.device_id if self.runtime_device_id is None else self.runtime_device_id
        return Place(self.device_type, self.vendor_id, known_as)


HOST_MEMORY = MemoryInfo(name="Cpu", host_readable=True, device_type="cpu", dlpack_type=DLPACK_CPU)
"""The MemoryInfo of ordinary host memory."""


def shapes_conflict(one: Sequence[object] | None, other: Sequence[object] | None) -> bool:
    """Whether two shapes differ in a known rank or in a fixed dim."""
    if one is None or other is None:
        return False
    return len(one) != len(other) or any(
        isinstance(a, int) and isinstance(b, int) and a != b
        for a, b in zip(one, other, strict=True)
    )


def checked_shape(shape: object, element: Element) -> Shape:
    """A shape that a caller gave, as plain ints whose size in bytes cannot overflow."""
    given: Any = (shape,) if isinstance(shape, int | np.integer) else shape
    try:
        dims = tuple(operator.index(dim) for dim in given)
    except TypeError:
        raise TensorError(f"A shape is a sequence of whole numbers, not {shape!r}.") from None
    if any(dim < 0 for dim in dims):
        raise TensorError(f"The shape {format_shape(dims)} has a negative dim. Give every size.")
    if len(dims) > _MOST_DIMS:
        raise TensorError(f"A shape has at most {_MOST_DIMS} dims, and this one has {len(dims)}.")
    if math.prod(dim for dim in dims if dim) * element.itemsize > sys.maxsize:
        raise TensorError(f"The shape {format_shape(dims)} overflows the address space.")
    return dims
