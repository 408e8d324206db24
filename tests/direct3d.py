"""Direct3D 12 as an application would use it, written apart from the provider that it tests."""

import ctypes
import struct
import uuid
from ctypes import CFUNCTYPE, POINTER, byref, c_int32, c_size_t, c_uint32, c_void_p, cast

import numpy as np

FACTORY = uuid.UUID("c1b6694f-ff09-44a9-b03c-77900a0a1d17").bytes_le
DEVICE = uuid.UUID("189819f1-1db6-4b57-be54-1821339b85f7").bytes_le
RESOURCE = uuid.UUID("696442be-a72e-4059-bc79-5b5c98040fad").bytes_le

ADD_REF, RELEASE = 1, 2
ENUM_ADAPTERS1, ENUM_ADAPTER_BY_GPU_PREFERENCE = 12, 29
GET_DESC1 = 10
CREATE_COMMITTED_RESOURCE = 27
MAP = 8

GPU_HEAP = struct.pack("I16x", 1)
SHARED_HEAP = struct.pack("3I8x", 4, 3, 1)  # custom: write-back pages of system memory
ALLOW_UNORDERED_ACCESS, STATE_UNORDERED_ACCESS = 4, 8
NOT_FOUND = c_int32(0x887A0002).value

_replacements = []  # a patched table points into these for the rest of the process


def call(this, slot, *arguments):
    """Call a COM method. Every argument travels in a register or stack slot of a pointer's size."""
    function = cast(this, POINTER(POINTER(c_void_p)))[0][slot]
    return CFUNCTYPE(c_int32, c_void_p, *[c_void_p] * len(arguments))(function)(this, *arguments)


def made_by(function, *arguments):
    out = c_void_p()
    status = function(*arguments, byref(out))
    assert status == 0, hex(status & 0xFFFFFFFF)
    return out.value


def factory():
    return made_by(ctypes.CDLL("dxgi").CreateDXGIFactory1, FACTORY)


def device_of(number):
    adapter = made_by(call, factory(), ENUM_ADAPTERS1, number)
    return made_by(ctypes.CDLL("d3d12").D3D12CreateDevice, c_void_p(adapter), 0xB000, DEVICE)


class Resource:
    """An ID3D12Resource on the adapter of an ortkit Device."""

    def __init__(self, device, width, *, heap=GPU_HEAP, bindable=True, texture=False):
        flags, state = (ALLOW_UNORDERED_ACCESS, STATE_UNORDERED_ACCESS) if bindable else (0, 0)
        dimension, float32, layout = (3, 41, 0) if texture else (1, 0, 1)
        fields = dimension, 0, width, 1, 1, 1, float32, 1, 0, layout, flags
        description = struct.pack("IQQIHHIIIII4x", *fields)
        arguments = CREATE_COMMITTED_RESOURCE, heap, 0, description, state, None, RESOURCE
        self.address = made_by(call, device_of(device.info.device_id), *arguments)

    def references(self):
        call(self.address, ADD_REF)
        return self.release()

    def release(self):
        return call(self.address, RELEASE)

    def mapped(self, shape):
        """The floats of a resource on the shared heap, as the host sees them right now."""
        data = made_by(call, self.address, MAP, 0, None)
        return np.ctypeslib.as_array(cast(data, POINTER(ctypes.c_float)), shape)


def pretend_adapters(changes, fastest_first):
    """Make DXGI list adapter 0 once for each dict in `changes`, under another name and LUID.

    A dict may set `flags`, or `ids` (vendor and model). Under Wine each copy gets a device of its
    own, so buffers cannot pass between them. It cannot be undone: use it in a child process.
    """
    numbers = {}  # by the address of the adapter object, which is new on each enumeration

    def enum_adapters(original, this, number, out):
        if number >= len(changes):
            return NOT_FOUND
        status = original(this, 0, out)
        adapter = c_void_p.from_address(out).value
        call(adapter, ADD_REF)  # so that no other adapter object gets its address
        numbers[adapter] = number
        return status

    def enum_by_preference(original, this, rank, preference, iid, out):
        return (
            call(this, ENUM_ADAPTERS1, fastest_first[rank], out)
            if rank < len(changes)
            else NOT_FOUND
        )

    def get_description(original, this, out):
        status, number = original(this, out), numbers.get(this)
        if number is None:  # DirectML looks up a device's adapter by its true LUID
            return status
        raw = (ctypes.c_char * 312).from_address(out)
        struct.pack_into("256s", raw, 0, f"Adapter №{number}".encode("utf-16-le"))
        struct.pack_into("QI", raw, 296, 5000 + number, changes[number].get("flags", 0))
        if "ids" in changes[number]:
            struct.pack_into("II", raw, 256, *changes[number]["ids"])
        return status

    dxgi = factory()
    _replace(made_by(call, dxgi, ENUM_ADAPTERS1, 0), GET_DESC1, get_description, c_void_p)
    _replace(dxgi, ENUM_ADAPTERS1, enum_adapters, c_uint32, c_void_p)
    parameters = c_uint32, c_uint32, c_void_p, c_void_p
    _replace(dxgi, ENUM_ADAPTER_BY_GPU_PREFERENCE, enum_by_preference, *parameters)


def _replace(instance, slot, method, *parameters):
    """Change a method for every object of the instance's class."""
    entry = c_void_p.from_address(c_void_p.from_address(instance).value + 8 * slot)
    signature = CFUNCTYPE(c_int32, c_void_p, *parameters)
    original = signature(entry.value)
    _replacements.append(signature(lambda *arguments: method(original, *arguments)))
    writable = 0x40
    ctypes.CDLL("kernel32").VirtualProtect(byref(entry), c_size_t(8), writable, byref(c_uint32()))
    entry.value = cast(_replacements[-1], c_void_p).value
