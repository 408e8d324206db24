"""Foreign: one description of another library's tensor, whichever protocol it came by."""

from __future__ import annotations

import math
import operator
from typing import Any, Literal, NamedTuple

import numpy as np

from ortkit.errors import TensorError
from ortkit.plugin import DLPackTensor

_NEWEST_INTERFACE = 3


class Foreign(NamedTuple):
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    """In bytes; None if C-contiguous."""
    dtype: np.dtype[Any]
    device_id: int
    access: Literal["write", "read", "unknown"]
    owner: object
    managed: bool = False
    packed: bool = False
    """Whether several elements share a byte, as in the runtime."""
    padded: bool = False
    """Whether elements that could share a byte have one each."""

    @classmethod
    def from_dlpack(cls, tensor: DLPackTensor, managed: bool) -> Foreign:
        element = tensor.element
        return cls(
            tensor.address,
            tensor.shape,
            tensor.strides and tuple(_signed(step * element.itemsize) for step in tensor.strides),
            element.dtype,
            tensor.device[1],
            tensor.access,
            tensor.owner,
            managed=managed,
            packed=element.packed and not tensor.padded,
            padded=element.packed and tensor.padded,
        )

    @classmethod
    def from_interface(cls, interface: Any, owner: object, device_id: int) -> Foreign:
        """From a `__cuda_array_interface__`, which does not say what device it is on."""
        try:
            address, readonly = interface["data"]
            address = operator.index(address or 0)
            dtype = np.dtype(interface["typestr"])
            shape = tuple(map(operator.index, interface["shape"]))
            if min(shape, default=0) < 0 or interface.get("version", 0) > _NEWEST_INTERFACE:
                raise ValueError("a negative dim, or a version after 3")
            strides = _unless_dense(interface.get("strides"), shape, dtype.itemsize)
        except (KeyError, TypeError, ValueError) as error:
            raise TensorError(f"This __cuda_array_interface__ is malformed: {error!r}.") from None
        if interface.get("mask") is not None:
            raise TensorError("A masked array would lose its mask. Fill it in first.")
        if dtype.kind not in "biuf":
            raise TensorError(f"A GPU tensor of {dtype} cannot be imported. Convert it first.")
        return cls(
            address, shape, strides, dtype, device_id, "read" if readonly else "write", owner
        )

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape

    @property
    def extent(self) -> tuple[int, int]:
        """The lowest address that it covers, and the first beyond it."""
        if self.strides is None:
            return self.address, self.address + math.prod(self.shape) * self.dtype.itemsize
        reaches = [(size - 1) * step for size, step in zip(self.shape, self.strides, strict=True)]
        return (
            self.address + sum(reach for reach in reaches if reach < 0),
            self.address + sum(reach for reach in reaches if reach > 0) + self.dtype.itemsize,
        )

    def why_not_usable_on(self, device_id: int) -> str | None:
        """Why the runtime cannot use this very memory there, if it cannot."""
        if self.is_empty:
            return None
        if self.device_id != device_id and not self.managed:
            return f"it is on cuda:{self.device_id}"
        if self.strides is not None:
            return "it is not C-contiguous"
        if self.address % self.dtype.itemsize:
            return "it is not aligned for its dtype"
        if self.padded or not self.dtype.isnative:
            return f"the runtime lays out {self.dtype} differently"
        return None


def _signed(step: int) -> int:
    """Wrapped as C would. CuPy 14.2 exports negative strides that are right only then."""
    return (step + 2**63) % 2**64 - 2**63


def _unless_dense(strides: Any, shape: tuple[int, ...], itemsize: int) -> tuple[int, ...] | None:
    if strides is None:
        return None
    steps = tuple(map(operator.index, strides))
    gaps = [
        size > 1 and step != itemsize * math.prod(shape[axis + 1 :])
        for axis, (size, step) in enumerate(zip(shape, steps, strict=True))
    ]
    return steps if any(gaps) else None
