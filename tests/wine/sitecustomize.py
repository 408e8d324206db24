"""Makes Wine's D3D12CreateDevice behave as Windows' does. `.ci/wine directml` loads this.

Windows gives a process one device per adapter, and ONNX Runtime relies on that to pass buffers
between sessions. Wine 8 makes a new device on every call. So the function's first instructions are
replaced, in this process, by a jump to one that remembers its answers.
"""

import ctypes
import struct
from ctypes import CFUNCTYPE, POINTER, byref, c_int32, c_size_t, c_uint32, c_void_p

QUERY_INTERFACE, GET_DESC1 = 0, 10
LUID_IN_DESC1 = slice(296, 304)
PAGE_EXECUTE_READWRITE = 0x40
S_OK, S_FALSE = 0, 1

CreateDevice = CFUNCTYPE(c_int32, c_void_p, c_int32, c_void_p, c_void_p)
entry = ctypes.cast(ctypes.CDLL("d3d12").D3D12CreateDevice, c_void_p).value
devices = {}


def call(this, slot, *pointers):
    function = ctypes.cast(this, POINTER(POINTER(c_void_p)))[0][slot]
    return CFUNCTYPE(c_int32, c_void_p, *[c_void_p] * len(pointers))(function)(this, *pointers)


def luid_of(adapter):
    description = ctypes.create_string_buffer(312)
    call(adapter, GET_DESC1, description)
    return description.raw[LUID_IN_DESC1]


@CreateDevice
def create_device_once(adapter, feature_level, iid, out):
    luid = luid_of(adapter)
    if luid not in devices:
        device = c_void_p()
        ctypes.memmove(entry, original, len(original))
        status = CreateDevice(entry)(adapter, feature_level, iid, byref(device))
        ctypes.memmove(entry, jump, len(jump))
        if status != S_OK:
            return status
        devices[luid] = device
    return call(devices[luid], QUERY_INTERFACE, iid, out) if out else S_FALSE


target = ctypes.cast(create_device_once, c_void_p).value
jump = b"\x48\xb8" + struct.pack("Q", target) + b"\xff\xe0"  # mov rax, target; jmp rax
original = ctypes.string_at(entry, len(jump))
ctypes.CDLL("kernel32").VirtualProtect(
    c_void_p(entry), c_size_t(len(jump)), PAGE_EXECUTE_READWRITE, byref(c_uint32())
)
ctypes.memmove(entry, jump, len(jump))
