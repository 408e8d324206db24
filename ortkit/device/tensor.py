"""Tensor: memory on a device, and the ways to read it, fill it and export it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np
from numpy.typing import DTypeLike

from ortkit._util.closing import Closeable
from ortkit.errors import TensorError
from ortkit.memory import capsule, dlpack, host
from ortkit.memory.buffer import Buffer
from ortkit.memory.dtypes import STRING, Array, DType, element_of
from ortkit.memory.spec import DLPACK_CPU, Shape, TensorSpec
from ortkit.runtime import NativeValue

if TYPE_CHECKING:
    from ortkit.device.device import Device

_DLPACK_CUDA, _DLPACK_UNKNOWN = 2, 12


class Tensor(Closeable):
    """Dense, C-ordered memory on a device. Closing it never frees what a view or export uses."""

    __slots__ = ("_buffer", "_device", "_lent")

    def __init__(self, device: Device, buffer: Buffer) -> None:
        self._device = device
        self._buffer: Buffer | None = buffer

    @property
    def device(self) -> Device:
        """Where the memory lies."""
        return self._device

    @property
    def shape(self) -> Shape:
        """The size of each axis."""
        return self._open_buffer().shape

    @property
    def dtype(self) -> DType:
        """numpy's, or ml_dtypes' for the types that numpy lacks."""
        return self._open_buffer().dtype

    @property
    def nbytes(self) -> int:
        """The size in the runtime's layout, which packs int4 and its kin."""
        return self._open_buffer().nbytes

    @property
    def data_ptr(self) -> int:
        """The address or, on devices that have none, the runtime's handle."""
        return self._shared_buffer().address

    @property
    def ort_value(self) -> NativeValue:
        """An onnxruntime.OrtValue over this memory, which it keeps alive."""
        return self._shared_buffer().value

    def to_numpy(self, out: Array | None = None) -> Array:
        """Copy the data to the host, and return the array.

        Args:
            out: A writable array of this shape and dtype, to fill instead of a new one.
        """
        buffer = self._open_buffer()
        if out is not None:
            _check_out(out, buffer)
        if out is not None and _is_plain(out) and not buffer.element.packed:
            self._device._provider.export_host(buffer, out)
            return out
        result = self._download(buffer)
        if out is None:
            return result
        np.copyto(out, result)
        return out

    def view(self) -> Array:
        """A read-only array over this memory. TensorError if the host cannot read it in place."""
        buffer = self._open_buffer()
        if reason := self._why_no_view(buffer):
            raise TensorError(f"This tensor has no view: {reason}. Use to_numpy().")
        view = buffer.read()
        view.flags.writeable = False
        return view

    def to(self, device: Device) -> Tensor:
        """This tensor on `device`: the same memory if that is where it lies, or else a copy."""
        if not isinstance(device, type(self._device)):
            raise TensorError(f"{device!r} is not a Device. Get one from engine.device(name).")
        buffer = self._open_buffer()
        if buffer.memory == device.memory_info:
            return Tensor(device, buffer)
        return device.from_host(self)

    def copy_from(self, source: object) -> None:
        """Overwrite this tensor with an array, Tensor or DLPack producer of its shape and dtype."""
        target, provider = self._open_buffer(), self._device._provider
        if target.access != "write":
            raise TensorError("This tensor is read-only. Make a writable one with device.empty.")
        if isinstance(source, Tensor):
            buffer = source._open_buffer()
            if buffer.memory != target.memory and buffer.storage is None:
                buffer = Buffer.from_array(source.to_numpy())
        elif dlpack.is_producer(source) and not dlpack.is_on_host(source):
            buffer = provider.import_dlpack(self._device._id, source, None)
        else:
            buffer = dlpack.host_buffer(source)
        if (buffer.shape, buffer.element) != (target.shape, target.element):
            raise TensorError(f"This tensor is {target.spec}, and the source is {buffer.spec}.")
        if buffer.storage is None and buffer.overlaps(target):
            buffer = provider.duplicate(self._device._id, buffer)
        provider.copy(buffer, target)

    def close(self) -> None:
        self._buffer = None

    @property
    def closed(self) -> bool:
        return self._buffer is None

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        """For `np.asarray`: the view if there is one, and otherwise a copy."""
        buffer = self._open_buffer()
        reason = self._why_no_view(buffer)
        converts = dtype is not None and np.dtype(dtype) != buffer.dtype
        dlpack.refuse_copy(copy, reason or ("another dtype was asked for" if converts else None))
        array = self.to_numpy() if reason or copy else self.view()
        return array.astype(dtype) if converts else array

    def __dlpack_device__(self) -> tuple[int, int]:
        """The DLPack device type and id."""
        memory = self._open_buffer().memory
        if memory.host_readable:
            return DLPACK_CPU, 0
        return memory.dlpack_type or _DLPACK_UNKNOWN, memory.device_id

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Export by DLPack, for `torch.from_dlpack` and its kin."""
        original = buffer = self._open_buffer()
        provider = self._device._provider
        versioned = capsule.CAN_MAKE_VERSIONED and max_version is not None and max_version[0] >= 1
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            if tuple(dl_device) != (DLPACK_CPU, 0):
                raise TensorError(f"Cannot export to DLPack device {dl_device}. Use tensor.to().")
            dlpack.refuse_copy(copy, f"it is on {self._device.name}")
            buffer = Buffer.from_array(self._download(buffer))
        elif copy or (buffer.access == "read" and not versioned):
            dlpack.refuse_copy(copy, "it is read-only, which this consumer cannot be told")
            buffer = self._duplicate(buffer)
        if buffer.storage is None:
            exported = provider.export_dlpack(buffer, stream, versioned)
            buffer.shared = True
        elif stream in (None, -1):
            exported = capsule.to_capsule(buffer, versioned)
        else:
            raise TensorError(f"Host memory has no streams. Pass stream=None, not {stream}.")
        if buffer is not original:
            capsule.mark_copied(exported)
        return exported

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """For CuPy and Numba. Only tensors in CUDA memory have it."""
        buffer = self._buffer and self._open_buffer()
        if (
            buffer is None
            or buffer.memory.dlpack_type != _DLPACK_CUDA
            or buffer.storage is not None
        ):
            raise AttributeError("__cuda_array_interface__")
        if not buffer.element.in_numpy:
            raise AttributeError(f"__cuda_array_interface__ cannot describe {buffer.dtype}")
        # Consumers hold only this object, so it holds an export that closing leaves alone. Making
        # one waits for its contents, which is what allows a stream of None.
        self._lent = self._device._provider.export_dlpack(buffer, None, False)
        buffer.shared = True
        return {
            "version": 3,
            "shape": buffer.shape,
            "typestr": buffer.dtype.str,
            "data": (buffer.address if buffer.nbytes else 0, buffer.access == "read"),
            "strides": None,
            "stream": None,
        }

    def __repr__(self) -> str:
        what = "closed" if self._buffer is None else self._buffer.spec
        return f"<ortkit.Tensor {what} on {self._device.name}>"

    def _open_buffer(self) -> Buffer:
        buffer = self._buffer
        if buffer is None:
            raise self._closed_error()
        if buffer.check_owner is not None:
            buffer.check_owner("This tensor")
        return buffer

    def _shared_buffer(self) -> Buffer:
        buffer = self._open_buffer()
        buffer.shared = True
        return buffer

    def _why_no_view(self, buffer: Buffer) -> str | None:
        if buffer.storage is None:
            return f"the host cannot read {self._device.name} memory"
        if buffer.element.packed:
            return f"numpy cannot show packed {buffer.dtype}"
        return None

    def _download(self, buffer: Buffer) -> Array:
        provider = self._device._provider
        if buffer.element.packed:
            packed = Buffer.allocate(buffer.spec)
            provider.copy(buffer, packed)
            return packed.read()
        result = host.empty(buffer.shape, buffer.dtype)
        provider.export_host(buffer, result)
        return result

    def _duplicate(self, buffer: Buffer) -> Buffer:
        if buffer.storage is not None:
            return Buffer.from_array(self._download(buffer))
        return self._device._provider.duplicate(self._device._id, buffer)


def buffer_of(tensor: Tensor) -> Buffer:
    """For ortkit's other packages. Raises ClosedError."""
    return tensor._open_buffer()


def is_on_device(value: object) -> TypeGuard[Tensor]:
    """Whether this is an open Tensor in memory that the host cannot read."""
    buffer = value._buffer if isinstance(value, Tensor) else None
    return buffer is not None and buffer.storage is None


def _is_plain(out: Array) -> bool:
    return out.dtype.kind != "O" and host.why_not_borrowable(out) is None


def _check_out(out: Array, buffer: Buffer) -> None:
    if not isinstance(out, np.ndarray):
        raise TensorError(f"out must be a numpy array, not {type(out).__name__}.")
    truncates = buffer.element is STRING and out.dtype.kind != "O"
    if truncates or (out.shape, element_of(out.dtype)) != (buffer.shape, buffer.element):
        raise TensorError(f"out must be {buffer.spec}, not {TensorSpec(out.shape, out.dtype)}.")
    if not out.flags.writeable:
        raise TensorError("out is read-only. Pass a writable array.")
    if out.size and any(
        size > 1 and not step for size, step in zip(out.shape, out.strides, strict=True)
    ):
        raise TensorError("out is a broadcast view, whose elements share memory. Pass a copy.")
