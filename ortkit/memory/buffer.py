"""Buffer: a block of tensor memory, with whatever keeps it alive."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, TypeAlias

import numpy as np

from ortkit._util.text import format_shape
from ortkit.errors import TensorError
from ortkit.memory import host
from ortkit.memory.dtypes import BY_CODE, STRING, Array, DType, Element, element_of, pack, unpack
from ortkit.memory.spec import HOST_MEMORY, MemoryInfo, Shape, TensorSpec, checked_shape
from ortkit.runtime import NativeValue, explain, values

Access: TypeAlias = Literal["write", "read", "unknown"]
"""Whether memory may be written. Producers of legacy DLPack capsules do not say."""

_BYTES = np.dtype(np.uint8)
_NEVER_READ = 256


class Buffer:
    """A dense, C-ordered block in the runtime's layout. Make one with a named constructor.

    It has no `close`: the memory goes when the last buffer, view and export over it do.
    """

    __slots__ = (
        "__weakref__", "_address", "_value", "access", "check_owner", "element", "memory", "shape",
        "shared", "storage",
    )  # fmt: skip

    def __init__(
        self,
        shape: Shape,
        element: Element,
        memory: MemoryInfo,
        *,
        storage: Array | None = None,
        value: NativeValue = None,
        access: Access = "write",
    ) -> None:
        self.shape: Shape = shape
        """The size of each axis."""
        self.element = element
        self.memory: MemoryInfo = memory
        """Where it lies."""
        self.storage: Array | None = storage
        """The memory as the host sees it, if it can: flat bytes for packed element types."""
        self.access: Access = access
        """Whether it may be written."""
        self.shared: bool = False
        """Whether code outside ortkit has its address, and so may have queued work on it."""
        self.check_owner: Callable[[str], None] | None = None
        """If set, it raises TensorError once the memory's owner has freed it. It takes a label."""
        self._value = value
        self._address: int | None = None

    @classmethod
    def from_array(cls, array: Array, memory: MemoryInfo = HOST_MEMORY) -> Buffer:
        """Borrow a host array, or copy it if the runtime cannot read it as it is laid out."""
        array = host.normalized(array)
        element = element_of(array.dtype)
        # A view of our own, so that a caller who reshapes theirs in place changes nothing here.
        storage = pack(array, element.bits) if element.packed else array.view()
        access: Access = "write" if storage.flags.writeable else "read"
        return cls(array.shape, element, memory, storage=storage, access=access)

    @classmethod
    def from_address(
        cls,
        address: int,
        spec: TensorSpec,
        owner: object,
        memory: MemoryInfo = HOST_MEMORY,
        access: Access = "write",
    ) -> Buffer:
        """Borrow what a pointer, or the runtime's handle, leads to, keeping `owner` alive."""
        element = element_of(spec.dtype)
        shape = checked_shape(spec.shape, element)
        if not memory.host_readable:
            # The runtime refuses NULL, which is all that an empty tensor may have.
            value = values.over_pointer(address or _NEVER_READ, shape, element.code, memory.place)
            values.keep_alive(value, owner)
            buffer = cls(shape, element, memory, value=value, access=access)
        else:
            layout = _storage_layout(shape, element)
            storage = host.alias(address, *layout, owner, readonly=access == "read")
            buffer = cls(shape, element, memory, storage=storage, access=access)
        buffer.shared = True
        return buffer

    @classmethod
    def from_value(cls, value: NativeValue, memory: MemoryInfo, owner: object = None) -> Buffer:
        """Take over an onnxruntime.OrtValue that lies in `memory`, keeping `owner` alive too."""
        shape, element = tuple(value.shape()), BY_CODE[value.element_type()]
        if owner is not None:
            values.keep_alive(value, owner)
        storage = None
        if memory.host_readable:
            layout = _storage_layout(shape, element)
            storage = host.alias(value.data_ptr(), *layout, value)
        return cls(shape, element, memory, storage=storage, value=value)

    @classmethod
    def allocate(cls, spec: TensorSpec, memory: MemoryInfo = HOST_MEMORY) -> Buffer:
        """New, uninitialised memory: from numpy on the host, and from the runtime elsewhere."""
        element = element_of(spec.dtype)
        shape = checked_shape(spec.shape, element)
        if memory.host_readable:
            return cls(shape, element, memory, storage=host.empty(*_storage_layout(shape, element)))
        try:
            value = values.allocate(shape, element.code, memory.place, memory.allocator)
        except RuntimeError as error:
            raise TensorError(
                f"Cannot allocate {spec} in {memory.name} memory: {explain(error)}."
            ) from error
        return cls.from_value(value, memory)

    @property
    def dtype(self) -> DType:
        """That of its elements."""
        return self.element.dtype

    @property
    def spec(self) -> TensorSpec:
        """Its shape and dtype together."""
        return TensorSpec(self.shape, self.dtype)

    @property
    def nbytes(self) -> int:
        """The size in the runtime's layout, which packs int4 and its kin."""
        return self.element.nbytes(self.shape)

    @property
    def address(self) -> int:
        """A pointer or, on devices that have none, the runtime's handle."""
        if self._address is None:
            storage = self.storage
            self._address = self._value.data_ptr() if storage is None else host.address_of(storage)
        return self._address

    @property
    def value(self) -> NativeValue:
        """An onnxruntime.OrtValue over this memory."""
        if self._value is None:
            self._value = self._host_value()
        return self._value

    def read(self) -> Array:
        """The elements of host-readable memory: a view, or a copy if they are packed."""
        assert self.storage is not None
        if self.element.packed:
            return unpack(self.storage, self.element, self.shape)
        return self.storage.view()

    def overlaps(self, other: Buffer) -> bool:
        """Whether the two share any memory."""
        if self.storage is not None and other.storage is not None:
            return bool(np.may_share_memory(self.storage, other.storage))
        if self.memory != other.memory or not (self.nbytes and other.nbytes):
            return False
        if self.memory.dlpack_type is None:  # handles, which are equal or unrelated
            return self.address == other.address
        return -self.nbytes < self.address - other.address < other.nbytes

    def _host_value(self) -> NativeValue:
        assert self.storage is not None
        if self.element is STRING:
            raise TensorError("The runtime has no OrtValue for Python strings. Use to_numpy().")
        array = self.storage
        if self.element.packed:
            # The runtime takes only the shape and the address from it.
            array = host.alias(self.address, self.shape, _BYTES, array)
        return values.over_array(array, self.element.code)

    def __repr__(self) -> str:
        return f"<Buffer {self.dtype} {format_shape(self.shape)} in {self.memory.name}>"


def _storage_layout(shape: Shape, element: Element) -> tuple[Shape, DType]:
    return ((element.nbytes(shape),), _BYTES) if element.packed else (shape, element.dtype)
