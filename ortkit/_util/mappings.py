"""Turning this process's mappings of a file into memory of its own, on Linux."""

import ctypes
import mmap
import os
import sys
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

_MAPS = Path("/proc/self/maps")
_MOVE_TO_ADDRESS = 3  # MREMAP_MAYMOVE | MREMAP_FIXED
_HUGE_PAGES = 14  # MADV_HUGEPAGE
_MAP_FAILED = ctypes.c_void_p(-1).value
_PART_BYTES = 16 * 2**20  # the most that is ever held twice


class Mapping(NamedTuple):
    start: int
    end: int
    offset: int
    """Where it starts in its file."""
    file: Path


def can_list() -> bool:
    return sys.platform == "linux" and _MAPS.exists()


def private_mappings(files: Collection[Path]) -> set[Mapping]:
    """The readable mappings of these resolved paths, apart from those that write to the file."""
    listed = {os.fsencode(file).replace(b"\n", rb"\012"): file for file in files}
    found = set()
    for line in _MAPS.read_bytes().split(b"\n")[:-1]:
        addresses, access, offset, _, _, *name = line.split(maxsplit=5)
        if name and name[0] in listed and access in (b"rw-p", b"r--p"):
            start, end = (int(each, 16) for each in addresses.split(b"-"))
            found.add(Mapping(start, end, int(offset, 16), listed[name[0]]))
    return found


def detach(mapping: Mapping) -> None:
    """Put a copy of the mapping at its own addresses, where its owner will unmap it as usual.

    Writing to each page would not do: truncating the file discards even those copies.
    """
    pointer, size, number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.argtypes = pointer, size, number, number, number, ctypes.c_long
    libc.mremap.argtypes = pointer, size, size, number, pointer
    libc.madvise.argtypes = pointer, size, number
    libc.mmap.restype = libc.mremap.restype = pointer
    access, kind = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    end = min(mapping.end, mapping.start + mapping.file.stat().st_size - mapping.offset)
    for start in range(mapping.start, end, _PART_BYTES):
        length = min(_PART_BYTES, end - start)
        copy = _checked(libc.mmap(None, length, access, kind, -1, 0))
        libc.madvise(copy, length, _HUGE_PAGES)  # only a hint, which makes the copy much quicker
        ctypes.memmove(copy, start, length)
        _checked(libc.mremap(copy, length, length, _MOVE_TO_ADDRESS, start))


def _checked(address: int) -> int:
    if address == _MAP_FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return address
