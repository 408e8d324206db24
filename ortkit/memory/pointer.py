"""What can be checked about borrowed memory: a raw pointer, and a tensor that PyTorch lent."""

from __future__ import annotations

import ctypes
import operator
import sys
from typing import Any

import numpy as np

from ortkit.errors import TensorError
from ortkit.memory import host
from ortkit.memory.buffer import Access, Buffer
from ortkit.memory.dtypes import STRING, Element
from ortkit.memory.spec import HOST_MEMORY, MemoryInfo, Shape, TensorSpec

_ADDRESS_SPACE = 2 * (sys.maxsize + 1)
_NULL_PAGE = 4096


def checked_address(address: Any, shape: Shape, element: Element, nbytes: int | None) -> int:
    """An int or a ctypes pointer as an int, if a tensor of this shape can lie there."""
    if isinstance(address, ctypes.c_void_p | ctypes._Pointer):  # noqa: SLF001
        address = ctypes.cast(address, ctypes.c_void_p).value
    try:
        address = operator.index(0 if address is None else address)
        available = None if nbytes is None else operator.index(nbytes)
    except TypeError:
        raise TensorError(
            f"An address is an int or a ctypes pointer, and nbytes an int: "
            f"got {type(address).__name__} and {type(nbytes).__name__}."
        ) from None
    needed = element.nbytes(shape)
    if element is STRING:
        raise TensorError("Strings cannot be read from a pointer. Use from_host.")
    if 0 <= address < _NULL_PAGE and needed:
        raise TensorError(f"The address {address:#x} is NULL, or an offset from NULL.")
    if address < 0 or address + needed >= _ADDRESS_SPACE:
        raise TensorError(f"{needed} bytes at {address:#x} overflow the address space.")
    if address % element.itemsize:
        raise TensorError(
            f"The address {address:#x} is not aligned: {element.dtype} needs a multiple of "
            f"{element.itemsize}."
        )
    if available is not None and available < needed:
        raise TensorError(f"The shape needs {needed} bytes, and nbytes is only {available}.")
    return int(address)


def check_within(address: int, spec: TensorSpec, start: int, size: int) -> bool:
    """Whether the address lies in an owner's memory. If so, the whole tensor must."""
    left = start + size - address
    if 0 <= left <= size and spec.nbytes > left:
        raise TensorError(
            f"The shape needs {spec.nbytes} bytes, and the owner has only {left} from that address."
        )
    return 0 <= left <= size


def import_host(
    address: int, spec: TensorSpec, owner: object, memory: MemoryInfo = HOST_MEMORY
) -> Buffer:
    """Borrow host memory. An owner that exposes it is bounds-checked and cannot unmap it."""
    access: Access = "write"
    if isinstance(owner, np.ndarray) and not owner.flags.writeable:
        access = "read"
    block = _exposed_block(owner)
    if block is not None and check_within(address, spec, host.address_of(block), block.size):
        access = "write" if block.flags.writeable else "read"
        # A tuple frees from its end, so the owner can close once the export is gone.
        owner = (owner, block)
    return Buffer.from_address(address, spec, owner, memory, access)


def _exposed_block(owner: Any) -> np.ndarray[Any, np.dtype[np.uint8]] | None:
    """The owner's bytes, held as an export, which stops it from closing or resizing."""
    if getattr(owner, "closed", None) is True or getattr(owner, "buf", ...) is None:
        raise TensorError("The owner is closed, so its memory is gone. Open it again.")
    try:
        if isinstance(owner, np.ndarray) and owner.flags.forc:
            return owner.ravel(order="K").view(np.uint8)
        return np.frombuffer(memoryview(getattr(owner, "buf", owner)), np.uint8)
    except (TypeError, ValueError, BufferError):
        return None


def watch(buffer: Buffer, source: Any) -> None:
    """Set `buffer.check_owner`, if it borrows from a PyTorch tensor or from its `numpy()`."""
    while isinstance(source, np.ndarray):
        source = source.base
    if not hasattr(source, "untyped_storage"):
        return
    storage = source.untyped_storage()

    def layout() -> tuple[int, int, int, bool]:
        return source.data_ptr(), storage.nbytes(), source.numel(), source.is_contiguous()

    def check(what: str) -> None:
        if layout() != borrowed:
            raise TensorError(
                f"{what} borrows the memory of a PyTorch tensor that has since been moved or "
                "resized, as by share_memory_, resize_ or sending it to another process. Bind or "
                "import that tensor again, and give it new values with copy_."
            )

    borrowed = layout()
    if 0 <= buffer.address - storage.data_ptr() < storage.nbytes():  # or else it is a copy
        buffer.check_owner = check
