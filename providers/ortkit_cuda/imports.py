"""Other people's device memory: by DLPack, by `__cuda_array_interface__` and by pointer.

Each route returns only when the work that fills the memory has finished. Ordering on the device
would not do: the runtime's own stream is out of reach, and it reads some inputs from the host.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ortkit.errors import TensorError
from ortkit.plugin import Buffer, TensorSpec, dlpack_device, take_dlpack
from ortkit_cuda import driver
from ortkit_cuda.foreign import Foreign
from ortkit_cuda.gpu import Gpu
from ortkit_cuda.settings import DLPACK_CUDA

_DLPACK_HOST = (1, 3, 11)
_DLPACK_MANAGED = 13


def from_producer(gpu: Gpu, source: Any, copy: bool | None, stream: int | None) -> Buffer | None:
    """None for host memory, which the core uploads."""
    if not hasattr(source, "__dlpack__") and hasattr(source, "__cuda_array_interface__"):
        return _adopt(gpu, _by_interface(gpu, source), copy)
    kind, device_id = dlpack_device(source)
    if kind in _DLPACK_HOST:
        return None
    if kind not in (DLPACK_CUDA, _DLPACK_MANAGED):
        raise TensorError(
            f"This tensor is not in CUDA's memory (its DLPack type is {kind}). "
            "Move it to the host first."
        )
    if copy is not False and hasattr(source, "is_contiguous") and not source.is_contiguous():
        source, copy = source.contiguous(), None  # PyTorch can do this without leaving the device
    home = driver.context(device_id)
    # The session's stream means nothing to a producer on another device.
    ready_on = stream if device_id == gpu.context.device_id else None
    return _adopt(gpu, _by_dlpack(home, source, copy, ready_on), copy)


def from_pointer(gpu: Gpu, address: int, spec: TensorSpec, owner: object) -> Buffer:
    buffer = Buffer.from_address(address, spec, owner, gpu.memory)
    if buffer.nbytes:
        allocation = _allocation(gpu, address, address + buffer.nbytes)
        if allocation.device_id != gpu.context.device_id and not allocation.managed:
            raise TensorError(
                f"The address {address:#x} is on cuda:{allocation.device_id}, not "
                f"cuda:{gpu.context.device_id}. Import it with that device."
            )
        gpu.context.wait()
    return buffer


def _by_dlpack(
    home: driver.PrimaryContext, source: Any, copy: bool | None, stream: int | None
) -> Foreign:
    # The producer makes our stream wait for its own. PyTorch exports only from the current device.
    with home.own_stream() as ours:
        tensor = take_dlpack(source, copy=copy, stream=stream or ours)
    if tensor.device[0] not in (DLPACK_CUDA, _DLPACK_MANAGED):
        raise TensorError("This producer says that it is on a GPU, and its capsule is not.")
    if not hasattr(source, "__dlpack__"):  # a bare capsule cannot be asked to order anything
        home.wait()
    elif stream:
        home.wait(stream)
    return Foreign.from_dlpack(tensor, managed=tensor.device[0] == _DLPACK_MANAGED)


def _by_interface(gpu: Gpu, source: Any) -> Foreign:
    interface = source.__cuda_array_interface__
    foreign = Foreign.from_interface(interface, source, gpu.context.device_id)
    stream = interface.get("stream")
    if stream is not None and (type(stream) is not int or stream < 1):
        raise TensorError(f"__cuda_array_interface__ has the stream {stream!r}, which is invalid.")
    if not foreign.is_empty:
        allocation = _allocation(gpu, *foreign.extent)
        foreign = foreign._replace(device_id=allocation.device_id, managed=allocation.managed)
        # No stream should mean no pending work, but before version 3 it meant nothing.
        driver.context(foreign.device_id).wait(stream)
    return foreign


def _allocation(gpu: Gpu, start: int, end: int) -> driver.Allocation:
    """The allocation that holds all of a range."""
    allocation = gpu.context.allocation_at(start) if 0 < start < 2**64 else None
    if allocation is None:
        raise TensorError(
            f"The address {start:#x} is not in a GPU's memory. For host memory, use from_host."
        )
    if end > allocation.end:
        raise TensorError(
            f"The shape needs {end - start} bytes, and the allocation has only "
            f"{allocation.end - start} from that address."
        )
    return allocation


def _adopt(gpu: Gpu, foreign: Foreign, copy: bool | None) -> Buffer:
    reason = foreign.why_not_usable_on(gpu.context.device_id)
    if reason is None:
        address = 0 if foreign.is_empty else foreign.address
        spec = TensorSpec(foreign.shape, foreign.dtype)
        buffer = Buffer.from_address(address, spec, foreign.owner, gpu.memory, foreign.access)
        return gpu.duplicate(buffer) if copy else buffer
    if copy is False:
        raise TensorError(
            f"This tensor cannot be used without a copy: {reason}. "
            "Allow a copy, or pass dense, C-ordered memory on the same device."
        )
    return gpu.duplicate(Buffer.from_array(_download(foreign)))


def _download(foreign: Foreign) -> np.ndarray[Any, Any]:
    """Slow, but numpy can rearrange any layout, and the driver cannot."""
    if foreign.packed:
        raise TensorError(f"Packed {foreign.dtype} must be contiguous, and on this device.")
    start, end = foreign.extent
    span = np.empty(end - start, np.uint8)
    driver.context(foreign.device_id).download(span.ctypes.data, start, span.size)
    return np.ndarray(foreign.shape, foreign.dtype, span, foreign.address - start, foreign.strides)
