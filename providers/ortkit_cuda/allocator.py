"""Device and pinned memory, of which a little is kept for reuse: the driver's calls are slow."""

from __future__ import annotations

import weakref
from contextlib import suppress

from ortkit.errors import TensorError
from ortkit_cuda.driver import DriverError, PrimaryContext

_MOST_IDLE_BYTES = 256 * 2**20
_MOST_IDLE_BLOCKS = 64
_SMALLEST = 512


class Block:
    """Memory that goes back to its allocator when this object does."""

    def __init__(self, address: int) -> None:
        self.address = address


class Allocator:
    """It has no lock, as blocks come back in finalisers. Each change to `_idle` is atomic."""

    def __init__(self, context: PrimaryContext, pinned: bool) -> None:
        self._context = context
        self._pinned = pinned
        self._idle: list[tuple[int, int]] = []
        """Sizes and addresses, oldest first."""

    def allocate(self, nbytes: int) -> Block:
        size = _rounded(nbytes)
        try:
            block = Block(self._reuse(size) or self._fresh(size))
        except DriverError as error:
            if error.status != "OUT_OF_MEMORY":
                raise
            where = "pinned memory" if self._pinned else f"cuda:{self._context.device_id}"
            raise TensorError(f"Cannot allocate {nbytes:,} bytes in {where}. {error}") from None
        # At exit the driver may be gone already, and the memory goes anyway.
        weakref.finalize(block, self._release, size, block.address).atexit = False
        return block

    def _reuse(self, size: int) -> int | None:
        for entry in self._idle[::-1]:
            if entry[0] == size:
                with suppress(ValueError):  # another thread took it
                    self._idle.remove(entry)
                    self._context.wait()  # a kernel that its last user queued may still be running
                    return entry[1]
        return None

    def _fresh(self, size: int) -> int:
        try:
            return self._context.allocate(size, self._pinned)
        except DriverError:
            self._trim(0)
            return self._context.allocate(size, self._pinned)

    def _release(self, size: int, address: int) -> None:
        with suppress(DriverError):  # as in a forked child, where there is nothing to free
            if size > _MOST_IDLE_BYTES:
                self._free(address)
            else:
                self._idle.append((size, address))
                self._trim(_MOST_IDLE_BYTES)

    def _trim(self, most_bytes: int) -> None:
        with suppress(IndexError):  # another thread emptied it
            while len(self._idle) > _MOST_IDLE_BLOCKS or self._idle_bytes() > most_bytes:
                self._free(self._idle.pop(0)[1])

    def _idle_bytes(self) -> int:
        return sum(size for size, _ in self._idle)

    def _free(self, address: int) -> None:
        self._context.wait()
        self._context.free(address, self._pinned)


def _rounded(nbytes: int) -> int:
    """Up by at most an eighth, so that tensors of nearly one size can share blocks."""
    step = max(_SMALLEST, 1 << max(0, nbytes.bit_length() - 4))
    return max(1, -(-nbytes // step)) * step
