"""Gpu: allocating, copying and lending the buffers of one device."""

from __future__ import annotations

import weakref
from collections.abc import Iterable

from ortkit.errors import TensorError
from ortkit.plugin import Buffer, MemoryInfo, TensorSpec
from ortkit_cuda import driver
from ortkit_cuda.allocator import Allocator
from ortkit_cuda.gate import GATE
from ortkit_cuda.releases import Releases


class Gpu:
    """It is entered around every load and run."""

    def __init__(self, memory: MemoryInfo, pinned_memory: MemoryInfo) -> None:
        self.context = driver.context(memory.device_id)
        self.releases = Releases(self.context)
        self.alone = GATE.alone
        self.memory, self._pinned_memory = memory, pinned_memory
        self._allocators = {
            pinned: Allocator(self.context, self.releases, pinned) for pinned in (False, True)
        }

    def __enter__(self) -> None:
        self.releases.collect()
        self.context.__enter__()

    def __exit__(self, *exception: object) -> None:
        self.context.__exit__()

    def allocate(self, spec: TensorSpec, pinned: bool = False) -> Buffer:
        if spec.dtype.kind == "O":
            raise TensorError("Strings cannot live in CUDA's memory. Feed them as numpy arrays.")
        block = self._allocators[pinned].allocate(spec.nbytes)
        memory = self._pinned_memory if pinned else self.memory
        buffer = Buffer.from_address(block.address, spec, block, memory)
        buffer.shared = pinned  # any view of pinned memory can be given to another library's copy
        return buffer

    def wait_for(self, buffers: Iterable[Buffer], stream: int | None) -> None:
        """Our own work is always complete, but others may use a shared buffer on any stream."""
        if any(b.shared and (b.memory.pinned or not b.memory.host_readable) for b in buffers):
            self.context.wait(stream)

    def synchronize(self, stream: int | None) -> None:
        self.context.wait(stream)
        self.releases.collect(wait=stream is None)

    def copy(self, source: Buffer, target: Buffer) -> None:
        """Copy now, and return when it is done."""
        if not source.nbytes:
            return
        transfer = self.context.copy
        if source.memory.host_readable:
            transfer = self.context.upload
        elif target.memory.host_readable:
            transfer = self.context.download
        transfer(target.address, source.address, source.nbytes)

    def duplicate(self, source: Buffer) -> Buffer:
        target = self.allocate(source.spec)
        self.copy(source, target)
        return target

    def lend(self, buffer: Buffer) -> Buffer:
        """The same memory, held until the borrower has let go and its kernels have finished.

        A borrower lets go as soon as they are queued, and the runtime's arena would hand the
        memory to the next run at once.
        """
        loan = _Loan()
        weakref.finalize(loan, self.releases.defer, [buffer].clear, buffer.nbytes).atexit = False
        return Buffer.from_address(buffer.address, buffer.spec, loan, buffer.memory, buffer.access)


class _Loan:
    """Lives as long as a borrower holds the memory."""
