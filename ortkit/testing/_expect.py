"""Checks that explain themselves, as pytest does not rewrite an installed package's asserts."""

from __future__ import annotations

import ctypes
import itertools
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from ortkit.device import Device, Tensor
from ortkit.errors import OrtkitError, TensorError
from ortkit.memory.dtypes import Array
from ortkit.memory.spec import DLPACK_CPU, MemoryInfo
from ortkit.testing import _samples

__tracebackhide__ = True

_FALSE = "False memory info"
_BLOCK_BYTES = 2048  # fits in a pipe, and is too large for numpy's cache of small blocks


def expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise AssertionError(otherwise)


def expect_data(actual: Array | Tensor, wanted: Array, what: str) -> None:
    """The same shape, dtype and bytes."""
    got = actual.to_numpy() if isinstance(actual, Tensor) else actual
    expect(
        (got.shape, got.dtype) == (wanted.shape, wanted.dtype),
        f"{what}: expected {wanted.dtype} {wanted.shape}, got {got.dtype} {got.shape}.",
    )
    got, wanted = (np.ascontiguousarray(array).reshape(-1) for array in (got, wanted))
    bits = f"u{wanted.itemsize}"
    wrong = np.flatnonzero(got.view(bits) != wanted.view(bits))
    if wrong.size:
        first = wrong[0]
        raise AssertionError(
            f"{what}: wrong bytes in {wrong.size} of {wanted.size} elements. "
            f"Element {first} is {got[first]}, and should be {wanted[first]}."
        )


@contextmanager
def expect_refusal(what: str, kind: type[OrtkitError] = TensorError) -> Iterator[None]:
    try:
        yield
    except kind as refusal:
        expect(str(refusal), f"{what} was refused without a reason. Give the error a message.")
    else:
        raise AssertionError(f"{what} must be refused with a {kind.__name__}, and was accepted.")


def check_memory_info(device: Device) -> None:
    """Whether a device's memory is what its MemoryInfo says, found out without touching it."""
    memory = device.memory_info
    _check_record(memory, device.info.device_id)
    expect(not memory.pinned, f"{_FALSE}: pinned is set, though pinned=False was asked for.")
    tensors = [device.empty((_BLOCK_BYTES,), np.uint8) for _ in range(4)]
    check_placed(tensors[0], memory.host_readable)
    # Handles are equal or unrelated. Only addresses can overlap in part.
    apart = _BLOCK_BYTES if memory.host_readable or memory.dlpack_type else 1
    for first, second in itertools.combinations(tensors, 2):
        expect(
            abs(first.data_ptr - second.data_ptr) >= apart,
            "Dropped owner: two live tensors from device.empty share memory. ortkit_allocate "
            "must return new memory, in a Buffer that holds its owner.",
        )
    if memory.host_readable:
        sample = _samples.rows()
        tensor = device.from_host(sample)
        expect(
            _peek(tensor.data_ptr, sample.nbytes) == sample.tobytes(),
            f"{_FALSE}, or wrong bytes from ortkit_import_host: host_readable is set, but the "
            "data given to from_host is not at the tensor's address.",
        )


def check_placed(tensor: Tensor, host_readable: bool) -> None:
    """The tensor is on the host or off it, as the runtime and the operating system see it."""
    place = tensor.ort_value.device_name()
    expect(
        (place == "cpu") == host_readable,
        f"{_FALSE}: host_readable is {host_readable}, but the runtime finds the memory on {place}.",
    )
    expect(
        not host_readable or _peek(tensor.data_ptr, min(tensor.nbytes, _BLOCK_BYTES)) is not None,
        f"{_FALSE}: host_readable is set, but the host cannot read at {tensor.data_ptr:#x}.",
    )


def _check_record(memory: MemoryInfo, device_id: int) -> None:
    expect(memory.name, f"{_FALSE}: it has no name.")
    if memory.host_readable:
        expect(
            memory.dlpack_type == DLPACK_CPU,
            f"{_FALSE}: host-readable memory needs dlpack_type={DLPACK_CPU} (kDLCPU), not "
            f"{memory.dlpack_type}. Return HOST_MEMORY, or a dataclasses.replace of it.",
        )
        return
    expect(
        memory.dlpack_type != DLPACK_CPU and memory.device_type != "cpu",
        f"{_FALSE}: host_readable is False, but dlpack_type or device_type says it is the CPU's.",
    )
    expect(
        memory.device_id == device_id,
        f"{_FALSE}: device {device_id} says that its memory is on device {memory.device_id}.",
    )


def _peek(address: int, count: int) -> bytes | None:
    """The bytes at an address. The kernel reads them, and reports a bad one without a crash."""
    if sys.platform == "win32":
        copy = ctypes.create_string_buffer(count)
        this_process, source = ctypes.c_void_p(-1), ctypes.c_void_p(address)
        read = ctypes.windll.kernel32.ReadProcessMemory
        return copy.raw if read(this_process, source, copy, ctypes.c_size_t(count), None) else None
    reader, writer = os.pipe()
    try:
        written = os.write(writer, (ctypes.c_char * count).from_address(address))
        return os.read(reader, count) if written == count else None
    except OSError:
        return None
    finally:
        os.close(reader)
        os.close(writer)
