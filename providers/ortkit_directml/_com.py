"""The little of COM that Direct3D needs, through ctypes.

64-bit Windows has one calling convention, so the portable CDLL and CFUNCTYPE serve.
"""

from __future__ import annotations

import ctypes
import functools
import struct
import uuid
from ctypes import POINTER, byref, c_char_p, c_int32, c_size_t, c_uint32, c_void_p
from typing import Any, Self

_QUERY_INTERFACE, _RELEASE = 0, 2
_THIS_PROCESS = c_void_p(-1)
_PAGE_PROTECTION = struct.Struct("36xI8x")  # in MEMORY_BASIC_INFORMATION
_EXECUTABLE = 0xF0


def iid(text: str) -> bytes:
    return uuid.UUID(text).bytes_le


UNKNOWN = iid("00000000-0000-0000-c000-000000000046")


class ComError(OSError):
    """A call returned a failing HRESULT."""

    def __init__(self, status: int) -> None:
        super().__init__(f"HRESULT {status & 0xFFFFFFFF:#010x}")


class Interface:
    """A COM pointer. Used as a context manager, it gives up one reference on exit."""

    def __init__(self, address: int) -> None:
        self.address = address

    def method(self, slot: int, *parameters: Any, result: Any = c_int32) -> Any:
        """The method at `slot` of the virtual table, bound to this object."""
        table = c_void_p.from_address(self.address)
        return functools.partial(
            function_at(table, slot, result, c_void_p, *parameters), self.address
        )

    def query(self, wanted: bytes) -> Interface:
        """A new reference to another of this object's interfaces."""
        return obtain(self.method(_QUERY_INTERFACE, c_char_p, c_void_p), wanted)

    def offers(self, wanted: bytes) -> bool:
        try:
            with self.query(wanted):
                return True
        except ComError:
            return False

    def is_same_object(self, other: Interface) -> bool:
        with self.query(UNKNOWN) as mine, other.query(UNKNOWN) as theirs:
            return mine.address == theirs.address

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.method(_RELEASE, result=c_uint32)()


@functools.cache
def library(name: str) -> ctypes.CDLL:
    return ctypes.CDLL(name)


def function_at(table: int | c_void_p, slot: int, result: Any, *parameters: Any) -> Any:
    """An entry in a table of C function pointers."""
    return ctypes.CFUNCTYPE(result, *parameters)(ctypes.cast(table, POINTER(c_void_p))[slot])


def check(status: int) -> None:
    if status < 0:
        raise ComError(status)


def obtain(function: Any, *arguments: object) -> Interface:
    """Call a function that returns a new reference through its last parameter."""
    out = c_void_p()
    check(function(*arguments, byref(out)))
    assert out.value
    return Interface(out.value)


def is_object(address: int) -> bool:
    """Whether `address` leads to a table of code, as a COM pointer does and data does not."""
    code = _read_pointer(_read_pointer(address))
    page = ctypes.create_string_buffer(_PAGE_PROTECTION.size)
    library("kernel32").VirtualQuery(c_void_p(code), page, c_size_t(len(page)))
    return bool(_PAGE_PROTECTION.unpack(page)[0] & _EXECUTABLE)


def _read_pointer(address: int) -> int:
    """The pointer stored at `address`, or 0 if that memory cannot be read."""
    stored = c_void_p()
    size = c_size_t(ctypes.sizeof(stored))
    library("kernel32").ReadProcessMemory(
        _THIS_PROCESS, c_void_p(address), byref(stored), size, None
    )
    return stored.value or 0
