"""Direct3D 12 buffers: making them, and checking those that callers bring."""

from __future__ import annotations

import ctypes
import struct
from ctypes import c_char_p, c_uint32, c_void_p

from ortkit.errors import TensorError
from ortkit_directml import _adapters, _com
from ortkit_directml._com import Interface

RESOURCE = _com.iid("696442be-a72e-4059-bc79-5b5c98040fad")

_CREATE_COMMITTED_RESOURCE = 27  # slot of ID3D12Device
_GET_DEVICE, _GET_DESC = 7, 10  # slots of ID3D12Resource
_DEFAULT_HEAP = struct.pack("I16x", 1)  # D3D12_HEAP_PROPERTIES
_BUFFER = 1
_ROW_MAJOR = 1
_ALLOW_UNORDERED_ACCESS = 4
_STATE_UNORDERED_ACCESS = 8


class _ResourceDescription(ctypes.Structure):
    """D3D12_RESOURCE_DESC."""

    _fields_ = (
        ("dimension", ctypes.c_uint32),
        ("alignment", ctypes.c_uint64),
        ("width", ctypes.c_uint64),
        ("height", ctypes.c_uint32),
        ("depth", ctypes.c_uint16),
        ("mip_levels", ctypes.c_uint16),
        ("format", ctypes.c_uint32),
        ("sample_count", ctypes.c_uint32),
        ("sample_quality", ctypes.c_uint32),
        ("layout", ctypes.c_uint32),
        ("flags", ctypes.c_uint32),
    )


def create(device_id: int, nbytes: int) -> Interface:
    """A buffer in the heap and the state that the runtime expects."""
    description = _ResourceDescription(
        dimension=_BUFFER,
        width=nbytes,
        height=1,
        depth=1,
        mip_levels=1,
        sample_count=1,
        layout=_ROW_MAJOR,
        flags=_ALLOW_UNORDERED_ACCESS,
    )
    parameters = c_char_p, c_uint32, c_char_p, c_uint32, c_void_p, c_char_p, c_void_p
    commit = _adapters.device_of(device_id).method(_CREATE_COMMITTED_RESOURCE, *parameters)
    return _com.obtain(
        commit, _DEFAULT_HEAP, 0, bytes(description), _STATE_UNORDERED_ACCESS, None, RESOURCE
    )


def checked_size(device_id: int, resource: Interface) -> int:
    """The size in bytes of a caller's resource, if DirectML can use it on this adapter."""
    description = _ResourceDescription()
    # A method that returns a structure takes its address as a hidden parameter.
    resource.method(_GET_DESC, c_void_p, result=c_void_p)(ctypes.byref(description))
    if description.dimension != _BUFFER:
        raise TensorError("This ID3D12Resource is a texture. Copy it into a buffer first.")
    if not description.flags & _ALLOW_UNORDERED_ACCESS:
        raise TensorError(
            "DirectML cannot bind this ID3D12Resource. Create it on a default heap, with "
            "D3D12_RESOURCE_FLAG_ALLOW_UNORDERED_ACCESS."
        )
    with _com.obtain(resource.method(_GET_DEVICE, c_char_p, c_void_p), _adapters.DEVICE) as device:
        if not device.is_same_object(_adapters.device_of(device_id)):
            raise TensorError(
                f"This ID3D12Resource does not belong to the device of adapter {device_id}. "
                'Import it with the "directml:N" that made it.'
            )
    return int(description.width)
