"""A libcuda for machines with no GPU, which NVIDIA's real bindings load and call.

It checks signatures, contexts, lifetimes and the order of calls. It proves nothing about hardware.
Its "device" memory is the host's, and queued work happens only when someone waits for it. So a
missing wait shows as wrong data, and a needless one as unrelated work that got done.
"""

import ctypes
import functools
import importlib
import itertools
import shutil
import subprocess
import tempfile
import threading
from collections import defaultdict
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from ortkit.plugin import Buffer, MemoryInfo, TensorSpec, to_capsule

INVALID_VALUE, OUT_OF_MEMORY, NO_DEVICE, INVALID_CONTEXT, INVALID_HANDLE = 1, 2, 100, 201, 400
NOT_READY, CAPTURE_UNSUPPORTED = 600, 900
LEGACY_STREAM = 1
_FIRST_CONTEXT = 0xC000
_HOST, _DEVICE = 1, 2
_SOURCE = """
#include <string.h>
void *(*resolve)(const char *);
int cuGetProcAddress_v2(const char *name, void **found, int version, long flags, void *status) {
    *found = strcmp(name, "cuGetProcAddress") ? resolve(name) : (void *)cuGetProcAddress_v2;
    return 0;
}
"""


def build_library(path, source=""):
    if not shutil.which("cc"):
        pytest.skip("There is no C compiler to build a fake library with.")
    command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-o", path, "-x", "c", "-"]
    path.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(command, input=source, text=True, check=True)


def has_real_driver():
    try:
        return not hasattr(ctypes.CDLL("libcuda.so.1"), "resolve")
    except OSError:
        return False


@functools.cache
def install():
    """Load the fake, for the rest of the process. It has no devices until it is given some."""
    with tempfile.TemporaryDirectory() as folder:
        build_library(path := Path(folder, "libcuda.so.1"), _SOURCE)
        library = ctypes.CDLL(str(path))
    driver = Driver()
    c_void_p.in_dll(library, "resolve").value = ctypes.cast(driver.resolve, c_void_p).value
    return driver


class Allocation(NamedTuple):
    data: np.ndarray
    device_id: int
    kind: str  # "device", "managed" or "pinned"


def _api(*types, needs_context=True):
    def mark(method):
        method.prototype = ctypes.CFUNCTYPE(c_int, *types)
        method.needs_context = needs_context
        return method

    return mark


class Driver:
    def __init__(self):
        self.allocations = {}
        self._thread = threading.local()
        self._handles = itertools.count(0x5000, 16)
        self._functions = {
            name: getattr(self, name).prototype(functools.partial(self._call, name))
            for name in dir(self)
            if name.startswith("cu") and hasattr(getattr(Driver, name), "prototype")
        }
        self.resolve = ctypes.CFUNCTYPE(c_void_p, c_char_p)(
            lambda name: ctypes.cast(self._functions.get(name.decode()), c_void_p).value
        )
        self.reset()

    def reset(self, devices=0):
        self.devices = devices
        self.version = 13000
        self.capacity = 2**30
        self.failures = {}
        self.checks_copies = True
        self.calls = []
        self.capturing = None
        """The thread that is capturing a graph, during which others' calls fail."""
        self._events = {}
        self._own_streams = set()
        self._streams = {}
        self._queues = defaultdict(list)

    @property
    def contexts(self):
        """The devices whose contexts this thread has pushed."""
        return vars(self._thread).setdefault("stack", [])

    def new_stream(self, device_id=0):
        stream = next(self._handles)
        self._streams[stream] = device_id
        return stream

    def queue(self, stream, work, device_id=0):
        self._queues[device_id, stream].append(work)

    def finish(self, stream, device_id=0):
        for work in self._queues.pop((device_id, stream), ()):
            work()

    def allocate(self, nbytes, device_id=0, kind="device"):
        data = np.zeros(nbytes, np.uint8)
        self.allocations[data.ctypes.data] = Allocation(data, device_id, kind)
        return data

    def _find(self, address):
        for start, allocation in list(self.allocations.items()):
            if start <= address < start + allocation.data.size:
                return start, allocation
        return 0, None

    def _call(self, name, *arguments):
        method = getattr(self, name)
        self.calls.append(name)
        if self.capturing not in (None, threading.get_ident()):
            return CAPTURE_UNSUPPORTED
        if method.needs_context and not self.contexts:
            return INVALID_CONTEXT
        return self.failures.get(name) or method(*arguments) or 0

    def _allocate(self, out, nbytes, kind):
        used = sum(allocation.data.size for allocation in list(self.allocations.values()))
        if not nbytes or used + nbytes > self.capacity:
            return OUT_OF_MEMORY if nbytes else INVALID_VALUE
        out[0] = self.allocate(nbytes, self.contexts[-1], kind).ctypes.data
        return 0

    def _free(self, address, kind):
        if address not in self.allocations or self.allocations[address].kind != kind:
            return INVALID_VALUE
        self.cuCtxSynchronize()
        del self.allocations[address]
        return 0

    def _copy(self, target, source, nbytes, stream, *, on_device):
        for address, expected in zip((target, source), on_device, strict=True):
            start, allocation = self._find(address)
            found = allocation is not None and allocation.kind != "pinned"
            if self.checks_copies and found != expected:
                return INVALID_VALUE
            if allocation and address + nbytes > start + allocation.data.size:
                return INVALID_VALUE
        if stream not in self._own_streams:  # such a copy would queue behind others' work
            return INVALID_HANDLE
        self.queue(stream, lambda: ctypes.memmove(target, source, nbytes), self.contexts[-1])
        return 0

    @_api(c_uint, needs_context=False)
    def cuInit(self, flags):
        return 0 if self.devices else NO_DEVICE

    @_api(POINTER(c_int), needs_context=False)
    def cuDriverGetVersion(self, out):
        out[0] = self.version

    @_api(POINTER(c_int), needs_context=False)
    def cuDeviceGetCount(self, out):
        out[0] = self.devices

    @_api(POINTER(c_int), c_int, needs_context=False)
    def cuDeviceGet(self, out, index):
        out[0] = index
        return 0 if 0 <= index < self.devices else INVALID_VALUE

    @_api(c_void_p, c_int, c_int, needs_context=False)
    def cuDeviceGetName(self, out, length, device):
        name = f"Fake GPU {device}\0".encode()
        ctypes.memmove(out, name, len(name))

    @_api(POINTER(c_void_p), c_int, needs_context=False)
    def cuDevicePrimaryCtxRetain(self, out, device):
        out[0] = _FIRST_CONTEXT + device

    @_api(c_void_p, needs_context=False)
    def cuCtxPushCurrent(self, context):
        self.contexts.append(context - _FIRST_CONTEXT)

    @_api(POINTER(c_void_p))
    def cuCtxPopCurrent(self, out):
        out[0] = _FIRST_CONTEXT + self.contexts.pop()

    @_api()
    def cuCtxSynchronize(self):
        for device_id, stream in list(self._queues):
            # Copies are left to their threads, which must wait for them.
            if device_id == self.contexts[-1] and stream not in self._own_streams:
                self.finish(stream, device_id)

    @_api(c_void_p)
    def cuStreamSynchronize(self, stream):
        self.finish(stream, self.contexts[-1])

    @_api(POINTER(c_void_p), c_uint)
    def cuStreamCreate(self, out, flags):
        out[0] = self.new_stream(self.contexts[-1])
        self._own_streams.add(out[0])
        return 0 if flags == 1 else INVALID_VALUE  # any other waits for the default stream

    @_api(POINTER(c_void_p), c_uint)
    def cuEventCreate(self, out, flags):
        out[0] = next(self._handles)
        self._events[out[0]] = []

    @_api(c_void_p, c_void_p)
    def cuCtxRecordEvent(self, context, event):
        self._events[event] = [
            (key, work)
            for key, work in list(self._queues.items())
            if key[0] == context - _FIRST_CONTEXT and key[1] not in self._own_streams
        ]

    @_api(c_void_p)
    def cuEventQuery(self, event):
        pending = any(self._queues.get(key) is work for key, work in self._events[event])
        return NOT_READY if pending else 0

    @_api(c_void_p)
    def cuEventSynchronize(self, event):
        for (device_id, stream), _ in self._events[event]:
            self.finish(stream, device_id)

    @_api(c_void_p)
    def cuEventDestroy(self, event):
        del self._events[event]

    @_api(c_void_p, POINTER(c_void_p))
    def cuStreamGetCtx(self, stream, out):
        out[0] = _FIRST_CONTEXT + self._streams.get(stream, 0)
        return 0 if stream in self._streams else INVALID_HANDLE

    @_api(POINTER(c_uint64), c_size_t)
    def cuMemAlloc(self, out, nbytes):
        return self._allocate(out, nbytes, "device")

    @_api(POINTER(c_uint64), c_size_t, c_uint)
    def cuMemHostAlloc(self, out, nbytes, flags):
        return self._allocate(out, nbytes, "pinned")

    @_api(c_uint64)
    def cuMemFree(self, address):
        return self._free(address, "device")

    @_api(c_uint64)
    def cuMemFreeHost(self, address):
        return self._free(address, "pinned")

    @_api(c_uint64, c_uint64, c_size_t, c_void_p)
    def cuMemcpyHtoDAsync(self, *arguments):
        return self._copy(*arguments, on_device=(True, False))

    @_api(c_uint64, c_uint64, c_size_t, c_void_p)
    def cuMemcpyDtoHAsync(self, *arguments):
        return self._copy(*arguments, on_device=(False, True))

    @_api(c_uint64, c_uint64, c_size_t, c_void_p)
    def cuMemcpyDtoDAsync(self, *arguments):
        return self._copy(*arguments, on_device=(True, True))

    @_api(c_uint, POINTER(c_int), POINTER(c_void_p), c_uint64)
    def cuPointerGetAttributes(self, count, attributes, out, address):
        start, found = self._find(address)
        kind = found and found.kind
        answers = {  # by their numbers and types in cuda.h
            2: c_uint({None: 0, "pinned": _HOST}.get(kind, _DEVICE)),
            8: c_uint(kind == "managed"),
            9: c_int(found.device_id if found else -2),
            11: c_uint64(start),
            12: c_size_t(found.data.size if found else 0),
        }
        for index in range(count):
            answer = answers[attributes[index]]
            ctypes.memmove(out[index], ctypes.byref(answer), ctypes.sizeof(answer))


class Producer:
    """Another library's GPU array, whose values are still queued on a stream of its own."""

    def __init__(self, driver, values, *, device_id=0, kind="device", view=lambda array: array):
        self._driver, self._device_id = driver, device_id
        self._dlpack_type = 13 if kind == "managed" else 2
        memory = driver.allocate(max(1, values.nbytes), device_id, kind)
        whole = np.ndarray(values.shape, values.dtype, memory)
        self.array, self.expected = view(whole), view(values)
        self.address = self.array.ctypes.data
        self.stream = driver.new_stream(device_id)
        driver.queue(self.stream, lambda: np.copyto(whole, values), device_id)


class DLPackProducer(Producer):
    def __dlpack_device__(self):
        return self._dlpack_type, self._device_id

    def __dlpack__(self, *, stream=None, max_version=None):
        assert self._driver.contexts[-1:] == [self._device_id], "PyTorch insists on this"
        assert stream not in (0, 2), "and on this"
        self.consumer_stream = stream
        catch_up = functools.partial(self._driver.finish, self.stream, self._device_id)
        self._driver.queue(stream or LEGACY_STREAM, catch_up, self._device_id)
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


@pytest.fixture
def driver(monkeypatch):
    """Two fake GPUs, which `engine.device("cuda")` finds whichever runtime is installed."""
    pytest.importorskip("cuda.bindings")
    if has_real_driver():
        pytest.skip("A fake driver cannot be loaded beside the real one.")
    fake = install()
    fake.reset(devices=2)
    monkeypatch.setattr("ortkit_cuda._gpus", {})
    importlib.import_module("ortkit_cuda.driver").context.cache_clear()
    monkeypatch.setattr("onnxruntime.cuda_version", "", raising=False)
    monkeypatch.setattr(
        "onnxruntime.get_available_providers",
        lambda: ["CUDAExecutionProvider", "CPUExecutionProvider"],
    )
    yield fake
    fake.reset()
    fake.allocations.clear()
    assert fake.contexts == [], "a context was left current"
