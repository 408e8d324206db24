"""The only door to NVIDIA's driver: plain ints in and out, and exceptions for its failures."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from cuda.bindings import driver as cu

from ortkit.errors import ProviderError

LEGACY_STREAM = 1
_THREAD_STREAM = 2  # each thread has its own, so one thread's copy need not queue behind another's

_FIXES = {
    "NOT_INITIALIZED": "CUDA does not survive a fork: start workers with 'spawn'.",
    "OUT_OF_MEMORY": "Free other tensors or sessions, or set arena_limit.",
    "STREAM_CAPTURE_UNSUPPORTED": "Let the first run of a captured Binding finish on its own.",
}
_POINTER_ATTRIBUTES = [
    getattr(cu.CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}")
    for name in ("MEMORY_TYPE", "IS_MANAGED", "DEVICE_ORDINAL", "RANGE_START_ADDR", "RANGE_SIZE")
]


class DriverError(ProviderError):
    """A call that the driver refused. `status` is its name for why, such as "NO_DEVICE"."""

    status = ""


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

    Entering it makes it current on this thread, and leaving restores the caller's.
    """

    def __init__(self, device_id: int) -> None:
        self.device_id = device_id
        # Never released: memory that is exported can outlive every object of ours.
        self._handle = _call(cu.cuDevicePrimaryCtxRetain, _call(cu.cuDeviceGet, device_id))

    def __enter__(self) -> None:
        _call(cu.cuCtxPushCurrent, self._handle)

    def __exit__(self, *exception: object) -> None:
        cu.cuCtxPopCurrent()  # a failure here would only hide the one that caused it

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
        with self:
            _call(function, target, source, nbytes, _THREAD_STREAM)
            _call(cu.cuStreamSynchronize, _THREAD_STREAM)


def _call(function: Callable[..., Any], *arguments: object) -> Any:
    status, *results = function(*arguments)
    if status:
        name = status.name.removeprefix("CUDA_ERROR_")
        message = f"The CUDA driver failed in {function.__name__} with {status.name}."
        error = DriverError(f"{message} {_FIXES.get(name, '')}".rstrip())
        error.status = name
        raise error
    return results[0] if results else None
