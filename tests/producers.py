"""DLPack producers of kinds that no installed library provides."""

import ctypes

import numpy as np

from ortkit.memory import capsule

_new_capsule = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)(("PyCapsule_New", ctypes.pythonapi))
_kept = []


class Legacy:
    """A producer from before DLPack 1.0."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, stream=None):
        return self._array.__dlpack__()

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


class Modern(Legacy):
    def __dlpack__(self, **keywords):
        return self._array.__dlpack__(**keywords)


def handmade(array, shape, *, name=b"dltensor", major=1, flags=0, deleter=None, **fields):
    """A capsule of float32 over `array`, with no deleter unless one is given."""
    managed = capsule._Versioned() if name == b"dltensor_versioned" else capsule._Legacy()
    managed.major, managed.flags = major, flags
    dims = (ctypes.c_int64 * len(shape))(*shape)
    defaults = {"data": array.ctypes.data, "device_type": 1, "code": 2, "bits": 32, "lanes": 1}
    for field, value in {**defaults, "ndim": len(shape), "shape": dims, **fields}.items():
        setattr(managed.tensor, field, value)
    if deleter is not None:
        deleter = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(deleter)
        managed.deleter = ctypes.cast(deleter, ctypes.c_void_p)
    _kept.append((array, managed, dims, name, deleter))
    return _new_capsule(ctypes.addressof(managed), name, None)


def unaligned(array):
    moved = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


def read_only(array):
    view = array.view()
    view.flags.writeable = False
    return view
