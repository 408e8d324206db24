"""Device and pinned memory, of which a little is kept for reuse: the driver's calls are slow."""

from __future__ import annotations

import functools
import threading
import weakref

from ortkit.errors import TensorError
from ortkit_cuda.driver import DriverError, PrimaryContext
from ortkit_cuda.releases import Releases

_MOST_IDLE_BYTES = 256 * 2**20
_SMALLEST = 512


class Block:
    """Memory that goes back to its allocator after this object does."""

    def __init__(self, address: int) -> None:
        self.address = address


class Allocator:
    def __init__(self, context: PrimaryContext, releases: Releases, pinned: bool) -> None:
        self._context = context
        self._releases = releases
        self._pinned = pinned
        self._lock = threading.Lock()
        self._idle: dict[int, list[int]] = {}
        """Addresses by size. The size that has gone longest without a release is first."""
        self._idle_bytes = 0

    def allocate(self, nbytes: int) -> Block:
        size = _rounded(nbytes)
        try:
            self._releases.collect()
            block = Block(self._reuse(size) or self._fresh(size))
        except DriverError as error:
            if error.status != "OUT_OF_MEMORY":
                raise
            where = "pinned memory" if self._pinned else f"cuda:{self._context.device_id}"
            raise TensorError(f"Cannot allocate {nbytes:,} bytes in {where}. {error}") from None
        keep = functools.partial(self._keep, size, block.address)
        weakref.finalize(block, self._releases.defer, keep, size).atexit = False
        return block

    def _reuse(self, size: int) -> int | None:
        with self._lock:
            return self._take(size) if size in self._idle else None

    def _fresh(self, size: int) -> int:
        try:
            return self._context.allocate(size, self._pinned)
        except DriverError:
            self._releases.collect(wait=True)
            self._trim(0)
            return self._context.allocate(size, self._pinned)

    def _keep(self, size: int, address: int) -> None:
        if size > _MOST_IDLE_BYTES:
            self._context.free(address, self._pinned)
            return
        with self._lock:
            addresses = self._idle[size] = self._idle.pop(size, [])
            addresses.append(address)
            self._idle_bytes += size
        self._trim(_MOST_IDLE_BYTES)

    def _trim(self, most_bytes: int) -> None:
        with self._context, self._lock:
            while self._idle_bytes > most_bytes:
                self._context.free(self._take(next(iter(self._idle))), self._pinned)

    def _take(self, size: int) -> int:
        address = self._idle[size].pop()
        self._idle_bytes -= size
        if not self._idle[size]:
            del self._idle[size]
        return address


def _rounded(nbytes: int) -> int:
    """Up by at most an eighth, so that tensors of nearly one size can share blocks."""
    step = max(_SMALLEST, 1 << max(0, nbytes.bit_length() - 4))
    return max(1, -(-nbytes // step)) * step
