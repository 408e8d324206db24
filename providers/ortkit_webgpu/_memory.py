"""WGPUBuffers, and the checks that the library leaves out."""

import functools
import os
from typing import Literal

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
    # WebGPU writes whole words, which would change up to 3 bytes of what follows the shape.
    is_writable = spec.nbytes % _WORD.nbytes == 0 or getattr(owner, "nbytes", None) == spec.nbytes
    access: Literal["write", "read"] = "write" if is_writable else "read"
    buffer = Buffer.from_address(handle, spec, owner, _library.memory(), access)
    # The core has checked the shape against a Tensor that owns the buffer.
    if buffer.nbytes and not isinstance(owner, Buffer) and not _can_be_read(buffer):
        raise TensorError(
            f"WebGPU cannot read {buffer.nbytes} bytes from this buffer, as {spec} needs. "
            "Pass a buffer that is large enough, and has the usage CopySrc."
        )
    return buffer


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


def _can_be_read(buffer: Buffer) -> bool:
    """A copy from beyond a buffer's end gives no error, but leaves its target as it was."""
    target = allocate(buffer.spec)
    marker = _write_marker(target)
    try:
        copy(buffer, target)
    except TensorError:
        return False
    return not _starts_with(target, marker)


def _holds_data(buffer: Buffer) -> bool:
    """A failed allocation gives no error, but a buffer that loses whatever is written to it."""
    try:
        return _starts_with(buffer, _write_marker(buffer))
    except TensorError:
        return False


def _write_marker(buffer: Buffer) -> bytes:
    marker = os.urandom(_WORD.nbytes)
    copy(Buffer.from_array(np.frombuffer(marker, np.uint8)), _first_word(buffer))
    return marker


def _starts_with(buffer: Buffer, marker: bytes) -> bool:
    read = ~np.frombuffer(marker, np.uint8)
    copy(_first_word(buffer), Buffer.from_array(read))
    return read.tobytes() == marker


def _first_word(buffer: Buffer) -> Buffer:
    return Buffer.from_address(buffer.address, _WORD, buffer, buffer.memory)
