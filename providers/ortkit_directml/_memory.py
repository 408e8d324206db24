"""Buffers over Direct3D 12 resources, ours or a caller's, and their release."""

from __future__ import annotations

import functools
import weakref
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from ortkit.errors import TensorError
from ortkit.plugin import Buffer, TensorSpec
from ortkit_directml import _com, _handles, _queue, _resources
from ortkit_directml._com import ComError, Interface
from ortkit_directml._identity import memory_of

_WORD = 4  # shaders read and write whole words, even past the end of a tensor


class _Extent(NamedTuple):
    device_id: int
    nbytes: int


class _Allocation:
    """A resource under the runtime's handle, released when no buffer is left over it.

    Only buffers may keep one, never a traceback: the core lets go of those under its lock.
    """

    def __init__(self, resource: Interface, extent: _Extent) -> None:
        _queue.of(extent.device_id)  # now, so that a finaliser never has to load a session
        self.handle = _handles.wrap(resource)
        weakref.finalize(self, _release, self.handle).atexit = False
        _extents[self.handle] = extent
        _by_handle[self.handle] = _by_resource[resource.address] = self


_extents: dict[int, _Extent] = {}
_by_handle: weakref.WeakValueDictionary[int, _Allocation] = weakref.WeakValueDictionary()
# One handle per resource, as equal handles are how overlapping tensors are recognised.
_by_resource: weakref.WeakValueDictionary[int, _Allocation] = weakref.WeakValueDictionary()


def allocate(device_id: int, spec: TensorSpec) -> Buffer:
    _check_dtype(spec.dtype)
    # Not from the runtime, whose standalone values all lie on adapter 0 and are never given back.
    extent = _Extent(device_id, max(_bytes_needed(spec), _WORD))
    try:
        resource = _resources.create(*extent)
    except ComError as error:
        raise TensorError(
            f"Cannot allocate {spec} on DirectML adapter {device_id} ({error}). "
            "Close tensors and sessions that are no longer needed."
        ) from error
    with resource:
        allocation = _Allocation(resource, extent)
    return Buffer.from_address(allocation.handle, spec, allocation, memory_of(device_id))


def borrow(
    device_id: int, address: int, spec: TensorSpec, owner: object, kind: str | None
) -> Buffer:
    if kind not in (None, "resource", "allocation"):
        raise TensorError(
            f"DirectML has no pointers of kind {kind!r}. Use 'resource' for an ID3D12Resource*, "
            "or 'allocation' for the runtime's handle."
        )
    _check_dtype(spec.dtype)
    if not (address or spec.nbytes):
        return allocate(device_id, spec)
    if not _com.is_object(address):
        raise TensorError(
            f"{address:#x} is neither an ID3D12Resource* nor an allocation handle. DirectML has no "
            "plain pointers: use from_host for host memory."
        )
    if kind == "allocation":
        return _borrow_handle(device_id, address, spec, owner)
    return _borrow_resource(device_id, address, spec, owner)


def _borrow_resource(device_id: int, address: int, spec: TensorSpec, owner: object) -> Buffer:
    pointer = Interface(address)
    if not pointer.offers(_resources.RESOURCE):
        raise TensorError(
            f"{address:#x} is not an ID3D12Resource*. If it is the runtime's handle, as a "
            "data_ptr is, pass kind='allocation'."
        )
    with pointer.query(_resources.RESOURCE) as resource:
        extent = _Extent(device_id, _resources.checked_size(device_id, resource))
        _check_fits(device_id, spec, extent)
        allocation = _by_resource.get(resource.address) or _Allocation(resource, extent)
    return Buffer.from_address(allocation.handle, spec, (owner, allocation), memory_of(device_id))


def _borrow_handle(device_id: int, handle: int, spec: TensorSpec, owner: object) -> Buffer:
    if Interface(handle).offers(_resources.RESOURCE):
        raise TensorError(f"{handle:#x} is an ID3D12Resource*, not a handle. Leave `kind` out.")
    if handle in _extents:  # otherwise the runtime made it, and keeps its size to itself
        _check_fits(device_id, spec, _extents[handle])
    return Buffer.from_address(handle, spec, (owner, _by_handle.get(handle)), memory_of(device_id))


@functools.cache
def _check_dtype(dtype: np.dtype[Any]) -> None:
    """Fail now, and not when there is an allocation for the traceback to keep."""
    try:
        Buffer.from_address(0, TensorSpec((0,), dtype), None, memory_of(0))
    except RuntimeError:
        raise TensorError(f"onnxruntime-directml has no {dtype} tensors. Convert it.") from None


def _check_fits(device_id: int, spec: TensorSpec, extent: _Extent) -> None:
    if extent.device_id != device_id:
        raise TensorError(
            f"This memory is on adapter {extent.device_id}, not {device_id}. "
            "Move its tensor with tensor.to(device)."
        )
    if (needed := _bytes_needed(spec)) > extent.nbytes:
        raise TensorError(
            f"{spec} needs {needed} bytes (DirectML rounds up to a multiple of {_WORD}), and the "
            f"resource has only {extent.nbytes}."
        )


def _bytes_needed(spec: TensorSpec) -> int:
    nbytes = spec.nbytes
    if nbytes > _queue.MOST_BYTES:
        raise TensorError(f"{spec} is too large: DirectML's tensors stay under 4 GiB. Split it.")
    return nbytes + -nbytes % _WORD


def _release(handle: int) -> None:
    device_id = _extents.pop(handle).device_id
    # Direct3D does not hold a resource for queued work, which an interrupted run leaves behind.
    with suppress(RuntimeError):  # a lost device has no work left
        _queue.of(device_id).wait()
    _handles.free(handle)
