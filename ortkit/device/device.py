"""Device: making Tensors in one device's memory."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ortkit._util.text import format_shape
from ortkit.device.tensor import Tensor
from ortkit.errors import TensorError
from ortkit.memory import dlpack, host, pointer
from ortkit.memory.buffer import Buffer
from ortkit.memory.dtypes import STRING, Array, Element, element_of
from ortkit.memory.pointer import watch
from ortkit.memory.spec import MemoryInfo, TensorSpec, checked_shape
from ortkit.plugin.provider import Provider
from ortkit.plugin.records import DeviceInfo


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
