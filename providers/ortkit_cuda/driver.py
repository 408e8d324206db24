"""The only door to NVIDIA's driver: plain ints in and out, and exceptions for its failures."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from cuda.bindings import driver as cu

from ortkit.errors import ProviderError
from ortkit_cuda.gate import GATE

_CONTEXT_EVENTS = (12, 5)  # the first CUDA that can record all of a device's streams in one event

_FIXES = {
    "NOT_INITIALIZED": "CUDA does not survive a fork: start workers with 'spawn'.",
    "OUT_OF_MEMORY": "Free other tensors or sessions, or set arena_limit.",
    "STREAM_CAPTURE_UNSUPPORTED": "Another library is capturing a graph. Let it finish first.",
}
_POINTER_ATTRIBUTES = [
    getattr(cu.CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}")
    for name in ("MEMORY_TYPE", "IS_MANAGED", "DEVICE_ORDINAL", "RANGE_START_ADDR", "RANGE_SIZE")
]


class DriverError(ProviderError):
    """A call that the driver refused. `status` is its name for why, such as "NO_DEVICE"."""

    def __init__(self, message: str, status: str = "") -> None:
        super().__init__(message)
        self.status = status


class Allocation(NamedTuple):
    """The device memory around an address."""

    device_id: int
    managed: bool
    end: int


def version() -> tuple[int, int]:
    """The newest CUDA that the driver runs."""
    major, rest = divmod(_call(cu.cuDriverGetVersion), 1000)
    return major, rest // 10


def device_names() -> list[str]:
    """Start the driver and list its devices, without taking memory on any."""
    _call(cu.cuInit, 0)
    devices = [_call(cu.cuDeviceGet, index) for index in range(_call(cu.cuDeviceGetCount))]
    names = [_call(cu.cuDeviceGetName, 256, device) for device in devices]
    return [name.partition(b"\0")[0].decode(errors="replace") for name in names]


@functools.cache
def context(device_id: int) -> PrimaryContext:
    return PrimaryContext(device_id)


class PrimaryContext:
    """A device's primary context, which the runtime, PyTorch, CuPy and JAX all share.

    Entering it waits for any capture, and makes it current on this thread. Leaving restores the
    caller's.
    """

    def __init__(self, device_id: int) -> None:
        self.device_id = device_id
        # Never released: memory that is exported can outlive every object of ours.
        self._handle = _call(cu.cuDevicePrimaryCtxRetain, _call(cu.cuDeviceGet, device_id))
        self._idle_streams: list[int] = []

    def __enter__(self) -> None:
        GATE.enter()
        try:
            _call(cu.cuCtxPushCurrent, self._handle)
        except BaseException:
            GATE.leave()
            raise

    def __exit__(self, *exception: object) -> None:
        try:
            cu.cuCtxPopCurrent()  # a failure here would only hide the one that caused it
        finally:
            GATE.leave()

    @contextmanager
    def own_stream(self) -> Iterator[int]:
        """A stream with no other work, which does not even queue behind the default stream."""
        with self:
            try:
                stream = self._idle_streams.pop()
            except IndexError:
                stream = int(_call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
            try:
                yield stream
            finally:
                _call(cu.cuStreamSynchronize, stream)
                self._idle_streams.append(stream)

    def record_event(self) -> int:
        """An event that passes when all the work now queued on the device has finished."""
        with self:
            event = _call(cu.cuEventCreate, cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
            if version() >= _CONTEXT_EVENTS:
                _call(cu.cuCtxRecordEvent, self._handle, event)
            else:
                self.wait()  # an event that was never recorded counts as passed
        return int(event)

    def has_passed(self, event: int, *, wait: bool) -> bool:
        try:
            with self:
                _call(cu.cuEventSynchronize if wait else cu.cuEventQuery, event)
        except DriverError as error:
            if error.status != "NOT_READY":
                raise
            return False
        return True

    def destroy_event(self, event: int) -> None:
        with self:
            _call(cu.cuEventDestroy, event)

    def wait(self, stream: int | None = None) -> None:
        """Wait for the work queued on one stream, or on all of the device's."""
        with self:
            if stream is None:
                _call(cu.cuCtxSynchronize)
            else:
                _call(cu.cuStreamSynchronize, stream)

    def owns(self, stream: int) -> bool:
        with self:
            status, owner = cu.cuStreamGetCtx(stream)
        return not status and int(owner) == int(self._handle)

    def allocate(self, nbytes: int, pinned: bool) -> int:
        with self:
            if pinned:
                return int(_call(cu.cuMemHostAlloc, nbytes, cu.CU_MEMHOSTALLOC_PORTABLE))
            return int(_call(cu.cuMemAlloc, nbytes))

    def free(self, address: int, pinned: bool) -> None:
        with self:
            _call(cu.cuMemFreeHost if pinned else cu.cuMemFree, address)

    def upload(self, target: int, source: int, nbytes: int) -> None:
        self._copy(cu.cuMemcpyHtoDAsync, target, source, nbytes)

    def download(self, target: int, source: int, nbytes: int) -> None:
        self._copy(cu.cuMemcpyDtoHAsync, target, source, nbytes)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        self._copy(cu.cuMemcpyDtoDAsync, target, source, nbytes)

    def allocation_at(self, address: int) -> Allocation | None:
        """None for host memory, and for an address that the driver does not know."""
        with self:
            kind, managed, device_id, start, size = _call(
                cu.cuPointerGetAttributes, len(_POINTER_ATTRIBUTES), _POINTER_ATTRIBUTES, address
            )
        if not managed and kind != cu.CUmemorytype.CU_MEMORYTYPE_DEVICE:
            return None
        # This range, unlike cuMemGetAddressRange's, spans the pieces of a growable allocation.
        return Allocation(int(device_id), bool(managed), int(start) + int(size))

    def _copy(self, function: Callable[..., Any], target: int, source: int, nbytes: int) -> None:
        # The driver's "synchronous" copies can also return before the data has arrived.
        with self.own_stream() as stream:
            _call(function, target, source, nbytes, stream)


def _call(function: Callable[..., Any], *arguments: object) -> Any:
    status, *results = function(*arguments)
    if status:
        name = status.name.removeprefix("CUDA_ERROR_")
        message = f"The CUDA driver failed in {function.__name__} with {status.name}."
        # In a local, it would form a cycle that keeps the callers' tensors until a collection.
        raise DriverError(f"{message} {_FIXES.get(name, '')}".rstrip(), name)
    return results[0] if results else None
