"""The C side of DLPack: reading, taking over and making capsules.

Capsules that leave are made by numpy and relabelled, so that their deleters are C code. A
deleter written with ctypes would crash at exit and while an exception is being raised.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64
from ctypes import c_void_p as pointer
from typing import Any, NamedTuple

import numpy as np

from ortkit.errors import TensorError
from ortkit.memory import host
from ortkit.memory.buffer import Access, Buffer
from ortkit.memory.dtypes import BY_DLPACK, Element
from ortkit.memory.spec import Shape, TensorSpec, checked_shape

MAX_VERSION = (1, 1)
CAN_MAKE_VERSIONED = np.lib.NumpyVersion(np.__version__) >= "2.1.0"

_LEGACY, _VERSIONED = b"dltensor", b"dltensor_versioned"
_USED = {_LEGACY: b"used_dltensor", _VERSIONED: b"used_dltensor_versioned"}
_READ_ONLY, _IS_COPIED, _IS_PADDED = 1, 2, 4
_MOST_DIMS = 64

# A capsule does not copy its name, and may outlive this module.
ctypes.pythonapi.Py_IncRef(ctypes.py_object(tuple(_USED.values())))


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", pointer),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Legacy(ctypes.Structure):
    _fields_ = (("tensor", _Tensor), ("context", pointer), ("deleter", pointer))


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("context", pointer),
        ("deleter", pointer),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


def _python_api(name: str, result: Any, *arguments: Any) -> Callable[..., Any]:
    # A prototype of our own: those on ctypes.pythonapi are shared with every other library.
    return ctypes.PYFUNCTYPE(result, ctypes.py_object, *arguments)((name, ctypes.pythonapi))


_get_name = _python_api("PyCapsule_GetName", c_char_p)
_get_pointer = _python_api("PyCapsule_GetPointer", pointer, c_char_p)
_set_name = _python_api("PyCapsule_SetName", ctypes.c_int, c_char_p)
_Deleter = ctypes.PYFUNCTYPE(None, pointer)


class DLPackTensor(NamedTuple):
    """What a capsule held. The memory lives as long as `owner` does."""

    address: int
    """Where its first element lies."""
    shape: Shape
    strides: Shape | None
    """In elements; None if C-contiguous."""
    element: Element
    device: tuple[int, int]
    """The DLPack device type and id."""
    access: Access
    """Whether it may be written."""
    padded: bool
    """Whether elements narrower than a byte take a byte each."""
    owner: object
    """What to hold for as long as the memory is in use."""

    @property
    def spec(self) -> TensorSpec:
        """Its shape and dtype."""
        return TensorSpec(self.shape, self.element.dtype)


def is_capsule(source: object) -> bool:
    return type(source).__name__ == "PyCapsule" and type(source).__module__ == "builtins"


def device_of(capsule: object) -> tuple[int, int]:
    tensor = _open(capsule)[1].tensor
    return tensor.device_type, tensor.device_id


def consume(capsule: object, *, legacy_access: Access) -> DLPackTensor:
    """Take over a capsule's tensor. A capsule that is refused stays as it was."""
    name, managed = _open(capsule)
    tensor = managed.tensor
    element, shape, strides = _layout(tensor)
    if not tensor.data and all(shape):
        raise TensorError("The DLPack tensor has elements, but its data pointer is NULL.")
    flags = getattr(managed, "flags", 0)
    access: Access = "read" if flags & _READ_ONLY else "write"
    _set_name(capsule, _USED[name])
    return DLPackTensor(
        address=(tensor.data or 0) + tensor.byte_offset,
        shape=shape,
        strides=strides,
        element=element,
        device=(tensor.device_type, tensor.device_id),
        access=legacy_access if name == _LEGACY else access,
        padded=bool(flags & _IS_PADDED),
        owner=_Lease(managed, capsule),
    )


def to_capsule(buffer: Buffer, versioned: bool) -> object:
    """A capsule over the buffer's memory, which it keeps alive."""
    element, memory = buffer.element, buffer.memory
    if element.dlpack_code is None:
        raise TensorError("DLPack has no strings. Use to_numpy().")
    if memory.dlpack_type is None:
        raise TensorError(
            f"DLPack cannot describe {memory.name} memory. Use to_numpy(), or ask for a copy on "
            "the host, as in np.from_dlpack(tensor, device='cpu')."
        )
    # numpy never reads this array, so it may describe packed or device memory.
    carrier: Any = host.alias(
        buffer.address, buffer.shape, np.dtype(f"u{element.itemsize}"), buffer
    )
    capsule = carrier.__dlpack__(max_version=MAX_VERSION) if versioned else carrier.__dlpack__()
    managed = _open(capsule)[1]
    tensor = managed.tensor
    tensor.code, tensor.bits = element.dlpack_code, element.bits
    tensor.device_type = memory.dlpack_type
    tensor.device_id = 0 if memory.host_readable else memory.device_id
    if versioned and buffer.access != "write":
        managed.flags |= _READ_ONLY
    return capsule


def is_copied(capsule: object) -> bool:
    """Whether its producer says that it holds a copy. A legacy capsule cannot say."""
    return bool(getattr(_open(capsule)[1], "flags", 0) & _IS_COPIED)


def mark_copied(capsule: object) -> None:
    name, managed = _open(capsule)
    if name == _VERSIONED:
        managed.flags |= _IS_COPIED


def _open(capsule: object) -> tuple[bytes, Any]:
    if not is_capsule(capsule):
        raise TensorError(f"__dlpack__ must return a capsule, not {type(capsule).__name__}.")
    name = _get_name(capsule)
    if name in _USED.values():
        raise TensorError("This DLPack capsule was already consumed. Export the tensor again.")
    if name not in _USED:
        raise TensorError(f"This capsule is named {name!r}, so it does not hold a DLPack tensor.")
    managed = (_Legacy if name == _LEGACY else _Versioned).from_address(_get_pointer(capsule, name))
    if name == _VERSIONED and managed.major != MAX_VERSION[0]:
        raise TensorError(f"This capsule is DLPack {managed.major}.x, and ortkit reads 1.x.")
    return name, managed


def _layout(tensor: _Tensor) -> tuple[Element, Shape, Shape | None]:
    element = BY_DLPACK.get((tensor.code, tensor.bits))
    # PyTorch presents packed float4 as bytes of two lanes.
    byte_of_lanes = tensor.ndim and tensor.lanes > 1 and tensor.bits * tensor.lanes == 8
    if element is None or not (tensor.lanes == 1 or byte_of_lanes):
        raise TensorError(
            f"ONNX Runtime has no tensors of this DLPack type (code {tensor.code}, {tensor.bits} "
            f"bits, {tensor.lanes} lanes). Convert it to a real or integer dtype first."
        )
    if not 0 <= tensor.ndim <= _MOST_DIMS or (tensor.ndim and not tensor.shape):
        raise TensorError(f"The DLPack tensor is malformed: {tensor.ndim} dims, or no shape.")
    shape = checked_shape(tensor.shape[: tensor.ndim] if tensor.ndim else (), element)
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else None
    if strides is not None and _is_contiguous(shape, strides):
        strides = None
    if byte_of_lanes:
        shape = (*shape[:-1], shape[-1] * tensor.lanes)
    return element, shape, strides


def _is_contiguous(shape: Shape, strides: Shape) -> bool:
    step = 1
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size > 1 and stride != step:
            return 0 in shape
        step *= size
    return True


class _Lease:
    """Tells the producer, once, that its memory is no longer needed."""

    __slots__ = ("_address", "_capsule", "_deleter")

    def __init__(self, managed: Any, capsule: object) -> None:
        self._address = ctypes.addressof(managed)
        self._deleter = _Deleter(managed.deleter) if managed.deleter else None
        self._capsule = capsule

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # At exit the producer's library may be gone already, and the memory goes anyway.
        if self._deleter is not None and not is_finalizing():
            self._deleter(self._address)
