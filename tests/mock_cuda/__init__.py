"""A stand-in for two NVIDIA GPUs, on which the runtime's real CUDA provider starts.

    python tests/mock_cuda/build.py FOLDER
    LD_LIBRARY_PATH=FOLDER pytest -m cuda

Placement, options, arenas, copies and captures are then the runtime's own. The mock proves nothing
about hardware or speed.

- Its device memory is the host's.
- Queued work happens only when someone waits for it. So a missing wait shows as wrong data, and a
  needless one as unrelated work that got done.
- Only the kernels in kernels.cc compute. The others leave their outputs as they were.
- What CUDA forbids, such as allocating during a capture, is a violation, and fails the test.
"""

import ctypes
import functools
import gc
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint8, c_void_p

import numpy as np
import pytest

from ortkit import runtime
from ortkit_cuda import settings

DEFAULT_STREAM = 1
_KINDS = ("pageable", "pinned", "device", "managed")
_NON_BLOCKING = 1
_MOST_ALLOCATIONS = 2**16


class _Settings(ctypes.Structure):
    _fields_ = [("driver_version", c_int), ("capacity", c_size_t), ("capture_ms", c_int)]


class Allocation(ctypes.Structure):
    _fields_ = [("start", c_void_p), ("size", c_size_t), ("_kind", c_int), ("device_id", c_int)]

    @property
    def kind(self):
        return _KINDS[self._kind]

    @property
    def data(self):
        return np.frombuffer((c_uint8 * self.size).from_address(self.start), np.uint8)


@functools.cache
def _library():
    """None unless the mock is the driver that this process finds."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
        library.mock_take_log.restype = c_char_p
    except (OSError, AttributeError):
        return None
    library.mock_allocations.restype = library.mock_used_bytes.restype = c_size_t
    return library


def is_loaded():
    return _library() is not None


def take_log(name):
    """The lines of "calls" or "violations" since the last call."""
    return _library().mock_take_log(name.encode()).decode().splitlines()


def needs_runtime(*release):
    is_older = settings.release(runtime.load().__version__) < release
    return pytest.mark.skipif(is_older, reason=f"needs a runtime from {release[0]}.{release[1]} on")


needs_capture = needs_runtime(1, 30)
needs_a_gpu = pytest.mark.skipif(is_loaded(), reason="needs a GPU: the mock lacks its kernels")


class Gpus:
    """What a test can do to the mock, as another library in the process would."""

    def __init__(self):
        self._library = _library()
        self.settings = _Settings.in_dll(self._library, "mock_settings")
        self._defaults = _Settings.from_buffer_copy(self.settings)
        self._earlier = set(self._all_allocations())
        self._callbacks, self._failing = [], []

    @property
    def allocations(self):
        """Those made during the test, by address."""
        return {k: each for k, each in self._all_allocations().items() if k not in self._earlier}

    @property
    def current(self):
        """The device whose context is current on this thread, or None."""
        device_id = c_int()
        return None if self._library.cuCtxGetDevice(byref(device_id)) else device_id.value

    @contextmanager
    def context(self, device_id):
        context = c_void_p()
        self._call("cuDevicePrimaryCtxRetain", byref(context), device_id)
        self._call("cuCtxPushCurrent_v2", context)
        yield
        self._call("cuCtxPopCurrent_v2", None)

    def allocate(self, nbytes, device_id=0, kind="device"):
        name = {"device": "cuMemAlloc", "managed": "cuMemAllocManaged", "pinned": "cuMemHostAlloc"}
        address = c_void_p()
        with self.context(device_id):
            self._call(name[kind], byref(address), c_size_t(nbytes), 0)
        return Allocation(address, nbytes).data

    def leave_room_for(self, nbytes):
        self.settings.capacity = self._library.mock_used_bytes() + nbytes

    def new_stream(self, device_id=0):
        stream = c_void_p()
        with self.context(device_id):
            self._call("cuStreamCreate", byref(stream), _NON_BLOCKING)
        return stream.value

    def queue(self, stream, work, device_id=0):
        pending = [work]  # so that it lets go of its arrays once it is done
        self._callbacks.append(ctypes.CFUNCTYPE(None)(lambda: pending.pop()()))
        with self.context(device_id):
            self._library.mock_submit(c_void_p(stream), self._callbacks[-1])

    def finish(self, stream, device_id=0):
        with self.context(device_id):
            self._call("cuStreamSynchronize", c_void_p(stream))

    def fail(self, function, status):
        self._failing.append(function)
        self._library.mock_fail(function.encode(), status)

    def close(self):
        for function in self._failing:
            self._library.mock_fail(function.encode(), 0)
        ctypes.pointer(self.settings)[0] = self._defaults
        for device_id in (0, 1):
            with self.context(device_id):
                self._call("cuCtxSynchronize")

    def _all_allocations(self):
        listed = (Allocation * _MOST_ALLOCATIONS)()
        count = self._library.mock_allocations(listed, c_size_t(len(listed)))
        return {each.start: each for each in listed[:count]}

    def _call(self, name, *arguments):
        assert getattr(self._library, name)(*arguments) == 0, name


@pytest.fixture
def gpus(monkeypatch):
    """The mock, with none of the memory that ortkit keeps for reuse."""
    if not is_loaded():
        pytest.skip("needs the mock in tests/mock_cuda")
    gc.collect()
    monkeypatch.setattr("ortkit_cuda._gpus", {})
    gpus = Gpus()
    yield gpus
    gpus.close()
