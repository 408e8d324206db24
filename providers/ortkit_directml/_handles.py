"""The runtime's allocation handles, through its C API, as Python has no call to make one."""

from __future__ import annotations

import functools
from ctypes import byref, c_char_p, c_uint32, c_void_p
from pathlib import Path

import onnxruntime

from ortkit.errors import ProviderError
from ortkit_directml import _com

# The runtime's tables only grow, so these slots hold in every release from this version on.
_API_VERSION = 24
_GET_API = 0  # slot of OrtApiBase
_GET_EXECUTION_PROVIDER_API = 195  # slot of OrtApi
_CREATE_GPU_ALLOCATION_FROM_D3D_RESOURCE, _FREE_GPU_ALLOCATION = 2, 3  # slots of OrtDmlApi


def wrap(resource: _com.Interface) -> int:
    """A new handle, which holds a reference to the resource until it is freed."""
    handle = c_void_p()
    slot = _CREATE_GPU_ALLOCATION_FROM_D3D_RESOURCE
    create = _com.function_at(_directml_api(), slot, c_void_p, c_void_p, c_void_p)
    if create(resource.address, byref(handle)) or not handle.value:
        raise ProviderError("ONNX Runtime could not wrap an ID3D12Resource: it is out of memory.")
    return handle.value


def free(handle: int) -> None:
    _com.function_at(_directml_api(), _FREE_GPU_ALLOCATION, c_void_p, c_void_p)(handle)


@functools.cache
def _directml_api() -> c_void_p:
    path = Path(onnxruntime.capi.__file__).with_name("onnxruntime.dll")
    get_base = _com.library(str(path)).OrtGetApiBase
    get_base.restype = c_void_p
    api = _com.function_at(get_base(), _GET_API, c_void_p, c_uint32)(_API_VERSION)
    table = c_void_p()
    if api:
        parameters = c_char_p, c_uint32, c_void_p
        get_table = _com.function_at(api, _GET_EXECUTION_PROVIDER_API, c_void_p, *parameters)
        get_table(b"DML", _API_VERSION, byref(table))
    if not table:
        raise ProviderError(
            f"{path} has no DirectML API, so another wheel has overwritten it. "
            "Run: pip install --force-reinstall onnxruntime-directml"
        )
    return table
