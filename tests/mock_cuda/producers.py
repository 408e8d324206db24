"""Arrays of other GPU libraries, as the mock's tests need them."""

import ctypes
import functools
from ctypes import POINTER, c_char_p, c_int, c_uint64, c_void_p

import numpy as np

from mock_cuda import DEFAULT_STREAM
from ortkit.plugin import Buffer, MemoryInfo, TensorSpec, to_capsule


class Producer:
    """Another library's GPU array, whose values are still queued on a stream of its own."""

    def __init__(self, gpus, values, *, device_id=0, kind="device", view=lambda array: array):
        self._gpus, self._device_id = gpus, device_id
        self._dlpack_type = 13 if kind == "managed" else 2
        memory = gpus.allocate(max(1, values.nbytes), device_id, kind)
        whole = np.ndarray(values.shape, values.dtype, memory)
        self.array, self.expected = view(whole), view(values)
        self.address = self.array.ctypes.data
        self.stream = gpus.new_stream(device_id)
        gpus.queue(self.stream, lambda: np.copyto(whole, values), device_id)


class DLPackProducer(Producer):
    def __dlpack_device__(self):
        return self._dlpack_type, self._device_id

    def __dlpack__(self, *, stream=None, max_version=None):
        assert self._gpus.current == self._device_id, "PyTorch insists on this"
        assert stream not in (0, 2), "and on this"
        self.consumer_stream = stream
        catch_up = functools.partial(self._gpus.finish, self.stream, self._device_id)
        self._gpus.queue(stream or DEFAULT_STREAM, catch_up, self._device_id)
        return self.capsule()

    def capsule(self):
        capsule = self.array.__dlpack__()
        (c_int * 2).from_address(_tensor_in(capsule) + 8)[:] = self.__dlpack_device__()
        return capsule


class UnsignedStrideProducer(DLPackProducer):
    """As CuPy 14.2, which makes a stride unsigned before dividing it by the item size."""

    def capsule(self):
        capsule = super().capsule()
        strides = POINTER(c_uint64).from_address(_tensor_in(capsule) + 32)
        for axis, step in enumerate(self.array.strides):
            strides[axis] = step % 2**64 // self.array.itemsize
        return capsule


def _tensor_in(capsule):
    get = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)
    return get(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")


class InterfaceProducer(Producer):
    @functools.cached_property
    def __cuda_array_interface__(self):
        return {**self.array.__array_interface__, "stream": self.stream}


def read_only_capsule(producer):
    memory = MemoryInfo(name="Cuda", vendor_id=0x10DE, dlpack_type=2)
    spec = TensorSpec(producer.array.shape, producer.array.dtype)
    return to_capsule(Buffer.from_address(producer.address, spec, producer, memory, "read"), True)
