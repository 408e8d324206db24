"""The Python side of DLPack: asking producers for their memory."""

from __future__ import annotations

from typing import Any

import numpy as np

from ortkit.errors import OrtkitError, TensorError
from ortkit.memory import capsule, host
from ortkit.memory.buffer import Access, Buffer
from ortkit.memory.capsule import DLPackTensor
from ortkit.memory.dtypes import STRING, Array, element_of
from ortkit.memory.spec import DLPACK_CPU, HOST_MEMORY, MemoryInfo

_HOST_TYPES = (DLPACK_CPU, 3, 11)  # also the page-locked host memory of two GPU vendors


def is_producer(source: object) -> bool:
    return hasattr(source, "__dlpack__") or capsule.is_capsule(source)


def device_of(source: Any) -> tuple[int, int]:
    """The DLPack device type and id of a producer or a capsule."""
    if isinstance(source, np.ndarray):
        return DLPACK_CPU, 0
    if capsule.is_capsule(source):
        return capsule.device_of(source)
    if not hasattr(source, "__dlpack__"):
        raise TensorError(
            f"A {type(source).__name__} is not a DLPack producer or capsule. "
            "For other host data, use from_host."
        )
    if not hasattr(source, "__dlpack_device__"):
        return DLPACK_CPU, 0  # the capsule is checked again before its memory is read
    try:
        device_type, device_id = source.__dlpack_device__()
        return int(device_type), int(device_id)
    except Exception as error:
        raise _refusal(source, error) from error


def is_on_host(source: object) -> bool:
    return device_of(source)[0] in _HOST_TYPES


def take(source: Any, *, copy: bool | None = None, stream: int | None = None) -> DLPackTensor:
    """Take over the memory of a producer or a capsule, on whatever device it is.

    The producer orders its pending work before `stream`. `copy=False` refuses a source that has
    to be copied before it can be exported.
    """
    if capsule.is_capsule(source):
        return _consume(source, copy, "write")
    # PyTorch negates lazily, and exports the bytes as if it did not.
    if hasattr(source, "resolve_neg") and source.is_neg():
        refuse_copy(copy, "it is a lazily negated view")
        source = source.resolve_neg()
    try:
        exported = _export(source, copy, stream)
    except OrtkitError:
        raise
    except Exception as error:
        raise _refusal(source, error, copy) from error
    return _consume(exported, copy, "unknown")


def _export(source: Any, copy: bool | None, stream: int | None) -> object:
    """Call `__dlpack__` with as many of the newer keywords as it takes."""
    oldest: dict[str, object] = {} if stream is None else {"stream": stream}
    versioned = oldest | {"max_version": capsule.MAX_VERSION}
    # copy=True is not passed on: the importer copies, which works with every producer.
    for keywords in [versioned | {"copy": False}, versioned] if copy is False else [versioned]:
        try:
            return source.__dlpack__(**keywords)
        except TypeError as error:
            if type(error) is not TypeError:  # a refusal, and not an unknown keyword
                raise
    return source.__dlpack__(**oldest)


def _consume(exported: object, copy: bool | None, legacy_access: Access) -> DLPackTensor:
    if copy is False and capsule.is_copied(exported):
        refuse_copy(copy, "its producer exported a copy")
    return capsule.consume(exported, legacy_access=legacy_access)


def import_host(
    source: object, copy: bool | None = None, memory: MemoryInfo = HOST_MEMORY
) -> Buffer:
    """A buffer over a host producer's memory, with `copy` as in the array API."""
    if isinstance(source, np.ndarray):
        # numpy's own export refuses read-only, byte-swapped and ml_dtypes arrays.
        return _import_array(host.as_array(source), copy, memory)
    _check_on_host(device_of(source))
    exported = take(source, copy=copy)
    _check_on_host(exported.device)
    element, readonly = exported.element, exported.access == "read"
    if element.packed and not exported.padded:
        if exported.strides is not None:
            raise TensorError(f"Packed {element.dtype} must be contiguous. Make it so first.")
        buffer = Buffer.from_address(
            exported.address, exported.spec, exported.owner, memory, exported.access
        )
        return Buffer.from_array(buffer.read(), memory) if copy else buffer
    strides = exported.strides and [stride * element.itemsize for stride in exported.strides]
    array = host.alias(
        exported.address,
        exported.shape,
        element.dtype,
        exported.owner,
        strides=strides,
        readonly=readonly,
    )
    buffer = _import_array(array, copy, memory)
    if buffer.address == exported.address:
        buffer.access = exported.access
    return buffer


def host_buffer(source: object) -> Buffer:
    """A buffer over any host data: by DLPack where that is offered, and otherwise by numpy."""
    if is_producer(source):
        return import_host(source)
    return Buffer.from_array(host.as_array(source))


def refuse_copy(copy: bool | None, reason: str | None) -> None:
    """Raise if there is a `reason` to copy and the caller has ruled that out."""
    if copy is False and reason is not None:
        raise TensorError(
            f"This tensor cannot be used without a copy: {reason}. "
            "Allow a copy, or pass dense, C-ordered memory on the same device."
        )


def _import_array(array: Array, copy: bool | None, memory: MemoryInfo) -> Buffer:
    element = element_of(array.dtype)
    reason = host.why_not_borrowable(array)
    if element.packed or element is STRING:
        reason = f"the runtime lays out {array.dtype} differently"
    refuse_copy(copy, reason)
    if copy and reason is None:
        duplicate = host.empty(array.shape, array.dtype)
        np.copyto(duplicate, array)
        array = duplicate
    return Buffer.from_array(array, memory)


def _check_on_host(device: tuple[int, int]) -> None:
    if device[0] not in _HOST_TYPES:
        raise TensorError(
            f"This tensor is on another device (DLPack type {device[0]}, id {device[1]}). "
            "Import it with that device, or move it to the host first."
        )


def _refusal(source: object, error: Exception, copy: bool | None = None) -> TensorError:
    how = "by DLPack without a copy" if copy is False else "by DLPack"
    return TensorError(f"The {type(source).__name__} could not be exported {how}: {error}")
