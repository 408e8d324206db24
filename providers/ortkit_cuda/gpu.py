"""Gpu: allocating, copying and lending the buffers of one device."""

from __future__ import annotations

import weakref
from contextlib import suppress

from ortkit.errors import TensorError
from ortkit.plugin import Buffer, TensorSpec
from ortkit_cuda import driver, settings
from ortkit_cuda.allocator import Allocator


class Gpu:
    def __init__(self, device_id: int) -> None:
        self.context = driver.context(device_id)
        self.memory = settings.memory_info(device_id, pinned=False)
        self._pinned_memory = settings.memory_info(device_id, pinned=True)
        self._allocators = {pinned: Allocator(self.context, pinned) for pinned in (False, True)}

    def allocate(self, spec: TensorSpec, pinned: bool = False) -> Buffer:
        if spec.dtype.kind == "O":
            raise TensorError("Strings cannot live in CUDA's memory. Feed them as numpy arrays.")
        block = self._allocators[pinned].allocate(spec.nbytes)
        memory = self._pinned_memory if pinned else self.memory
        return Buffer.from_address(block.address, spec, block, memory)

    def copy(self, source: Buffer, target: Buffer, stream: int | None = None) -> None:
        """Copy after the work on `stream`, or on every stream, and return when it is done."""
        if not source.nbytes:
            return
        transfer = self.context.copy
        if source.memory.host_readable:
            transfer = self.context.upload
        elif target.memory.host_readable:
            transfer = self.context.download
        self.context.wait(stream)
        transfer(target.address, source.address, source.nbytes)

    def duplicate(self, source: Buffer, stream: int | None = None) -> Buffer:
        target = self.allocate(source.spec)
        self.copy(source, target, stream)
        return target

    def lend(self, buffer: Buffer) -> Buffer:
        """The same memory, held until the borrower has let go and its kernels have finished.

        A borrower lets go as soon as they are queued, and the runtime's arena would hand the
        memory to the next run at once.
        """
        loan = _Loan()
        # The finaliser holds the buffer, as its argument, until it has returned.
        weakref.finalize(loan, self._take_back, buffer).atexit = False
        return Buffer.from_address(buffer.address, buffer.spec, loan, buffer.memory, buffer.access)

    def _take_back(self, held: Buffer) -> None:
        with suppress(driver.DriverError):  # a device that has failed runs nothing more
            self.context.wait()


class _Loan:
    """Lives as long as a borrower holds the memory."""
