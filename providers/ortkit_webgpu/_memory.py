"""WGPUBuffers, and the checks that the library leaves out."""

import functools
import os

import numpy as np

from ortkit.errors import TensorError
from ortkit.plugin import Buffer, TensorSpec, explain_error
from ortkit_webgpu import _adapter, _library

_WORD = TensorSpec((4,), np.dtype(np.uint8))
# The check costs a round trip to the device, which only a large buffer's use outweighs.
_CHECKED_FROM_BYTES = 16 * 2**20


def allocate(spec: TensorSpec) -> Buffer:
    _adapter.start()
    buffer = Buffer.allocate(spec, _library.memory())
    if buffer.nbytes >= _CHECKED_FROM_BYTES and not _holds_data(buffer):
        raise TensorError(
            f"Cannot allocate {spec}: WebGPU is out of memory, or {buffer.nbytes} bytes are more "
            "than one of its buffers can hold. Use smaller tensors."
        )
    return buffer


def borrow(handle: int, spec: TensorSpec, owner: object) -> Buffer:
    _adapter.start()
    return Buffer.from_address(handle, spec, owner, _library.memory())


def copy(source: Buffer, target: Buffer) -> None:
    import onnxruntime

    _adapter.start()
    try:
        onnxruntime.copy_tensors([source.value], [target.value])
    except Exception as error:
        raise TensorError(f"WebGPU cannot copy {source.spec}: {explain_error(error)}.") from error


def wait() -> None:
    """A run only queues its work. The library has no fence, but a download queues behind it."""
    if _adapter.is_started():
        copy(*_fence())


@functools.cache
def _fence() -> tuple[Buffer, Buffer]:
    return allocate(_WORD), Buffer.allocate(_WORD)


def _holds_data(buffer: Buffer) -> bool:
    """A failed allocation gives no error, but a buffer that loses whatever is written to it."""
    first_word = borrow(buffer.address, _WORD, buffer)
    written = np.frombuffer(os.urandom(4), np.uint8)
    read = ~written
    try:
        copy(Buffer.from_array(written), first_word)
        copy(first_word, Buffer.from_array(read))
    except TensorError:
        return False
    return bool((read == written).all())
