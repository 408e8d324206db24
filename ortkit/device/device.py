"""Device and Tensor: getting memory on a device, and moving data in and out of it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ortkit._util.closing import Closeable
from ortkit._util.text import format_shape
from ortkit.errors import TensorError
from ortkit.memory import capsule, dlpack, host, pointer
from ortkit.memory.buffer import Buffer
from ortkit.memory.dtypes import STRING, Array, DType, Element, element_of
from ortkit.memory.pointer import watch
from ortkit.memory.spec import DLPACK_CPU, MemoryInfo, Shape, TensorSpec, checked_shape
from ortkit.plugin.provider import Provider
from ortkit.plugin.records import DeviceInfo
from ortkit.runtime import NativeValue

_DLPACK_CUDA, _DLPACK_UNKNOWN = 2, 12


class Device:
    """One device of one provider. Get it from `Engine.device` or `Session.device`.

    Each method that makes a Tensor raises TensorError if the device cannot hold the data.
    """

    def __init__(self, provider: Provider, info: DeviceInfo, name: str) -> None:
        self._provider = provider
        self._id = info.device_id
        self.name: str = name
        """What selects this device, such as "cpu", or "name:1" for a provider's second."""
        self.info: DeviceInfo = info
        """Its id and description, as its provider found them."""
        self.memory_info: MemoryInfo = provider.memory_info(info.device_id)
        """What kind of memory its tensors lie in, and whether the host can read that."""

    def from_host(self, array: ArrayLike, shape: Sequence[int] | None = None) -> Tensor:
        """Borrow a host array if the device can use it as it is, and otherwise copy it.

        Args:
            array: An array, a list, a Tensor or a DLPack producer on the host.
            shape: Another shape with as many elements.

        Example:
            >>> engine.device("cpu").from_host(np.zeros(6, np.float32), shape=(2, 3))
            <ortkit.Tensor float32 [2, 3] on cpu>
        """
        data = _host_data(array)
        element = self._holdable(element_of(data.dtype))
        if shape is not None:
            dims = checked_shape(shape, element)
            if math.prod(dims) != data.size:
                raise TensorError(
                    f"The shape {format_shape(dims)} has {math.prod(dims)} elements, and the "
                    f"array has {data.size}."
                )
            data = data.reshape(dims)
        return self._borrowing(self._provider.import_host(self._id, data), array)

    def from_dlpack(self, source: object, copy: bool | None = None) -> Tensor:
        """Import another library's tensor.

        Args:
            source: A DLPack producer or capsule.
            copy: None copies only where it must, True always, and False raises instead.
        """
        if not isinstance(source, Tensor):
            return self._borrowing(self._provider.import_dlpack(self._id, source, copy), source)
        if source._open_buffer().memory != self.memory_info:
            dlpack.refuse_copy(copy, f"it is on {source.device.name}")
        elif not copy:
            return source.to(self)
        duplicate = self.empty(source.shape, source.dtype)
        duplicate.copy_from(source)
        return duplicate

    def from_pointer(
        self,
        address: int,
        shape: Sequence[int],
        dtype: DTypeLike,
        owner: object = None,
        nbytes: int | None = None,
        *,
        kind: str | None = None,
    ) -> Tensor:
        """Borrow dense, C-ordered memory of this shape and dtype.

        Args:
            address: Where it starts on this device.
            owner: An object to keep alive for as long as any view or export.
            nbytes: How much memory lies at `address`, to check the shape against.
            kind: Which of the provider's sorts of handle `address` is.
        """
        element = element_of(dtype)
        dims = checked_shape(shape, element)
        checked = pointer.checked_address(address, dims, element, nbytes)
        if element.in_numpy and not np.dtype(dtype).isnative:
            raise TensorError("A pointer's data must be in native byte order. Use from_host.")
        spec = TensorSpec(dims, element.dtype)
        lender = owner._shared_buffer() if isinstance(owner, Tensor) else None
        if lender is not None:
            pointer.check_within(checked, spec, lender.address, lender.nbytes)
        # A Tensor's buffer is held, since closing the Tensor does not let go of that.
        buffer = self._provider.import_pointer(self._id, checked, spec, lender or owner, kind)
        if lender is not None and lender.access != "write":
            buffer.access = lender.access
        return self._borrowing(buffer, owner)

    def empty(self, shape: Sequence[int], dtype: DTypeLike, pinned: bool = False) -> Tensor:
        """Allocate without initialising: on the device, or in its page-locked host memory."""
        element = self._holdable(element_of(dtype))
        spec = TensorSpec(checked_shape(shape, element), element.dtype)
        return Tensor(self, self._provider.allocate(self._id, spec, pinned))

    def synchronize(self) -> None:
        """Wait for the work queued on the device."""
        self._provider.synchronize(self._id)

    def _borrowing(self, buffer: Buffer, source: object) -> Tensor:
        """`buffer` may lie in the memory of `source`, or be a copy of it."""
        if not isinstance(source, Tensor):
            watch(buffer, source)
        elif (lent := source._open_buffer()).check_owner and buffer.overlaps(lent):
            buffer.check_owner = lent.check_owner
        return Tensor(self, buffer)

    def _holdable(self, element: Element) -> Element:
        if element is STRING and not self.memory_info.host_readable:
            raise TensorError(f"Strings cannot live on {self.name}. Feed them as numpy arrays.")
        return element

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Device):
            return NotImplemented
        return (self.name, self.memory_info) == (other.name, other.memory_info)

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"<ortkit.Device {self.name}>"


def _host_data(source: object) -> Array:
    """An array that the runtime can read, which is writable only if its source is known to be."""
    if isinstance(source, Tensor):
        buffer = source._open_buffer()
        if buffer.storage is None:
            return source.to_numpy()
    elif isinstance(source, np.ndarray) or not dlpack.is_producer(source):
        return host.normalized(host.as_array(source))
    else:
        buffer = dlpack.import_host(source)
    data = buffer.read()
    if buffer.access != "write":
        data.flags.writeable = False
    return data


def provider_of(device: Device) -> Provider:
    """For ortkit's other packages. A property would become part of the public class."""
    return device._provider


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
        if not isinstance(device, Device):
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
