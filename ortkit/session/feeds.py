"""From whatever a caller feeds to checked values that the runtime reads correctly."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Set
from numbers import Integral, Real
from typing import Any, TypeAlias

import numpy as np

from ortkit._util.text import format_shape
from ortkit.device import Device, Tensor, buffer_of, is_on_device
from ortkit.errors import ClosedError, InputError, TensorError
from ortkit.memory import dlpack, host
from ortkit.memory.buffer import Buffer
from ortkit.memory.dtypes import STRING, Array, element_of
from ortkit.memory.spec import HOST_MEMORY, Shape, TensorSpec
from ortkit.plugin.provider import Provider
from ortkit.runtime import NativeValue, values
from ortkit.session.signature import Signature

Feeds: TypeAlias = Mapping[str, Any]
"""Values by input name: arrays, Tensors or DLPack producers."""
Checked: TypeAlias = Buffer | list[Any] | dict[Any, Any]
Buffers: TypeAlias = Mapping[str, Buffer]
ShapesKey: TypeAlias = tuple[tuple[str, Shape], ...]


class FeedReader:
    def __init__(
        self, signature: Signature, device: Device, provider: Provider, stream: int | None
    ) -> None:
        self._signature = signature
        self._device = device
        self._provider = provider
        self._stream = stream

    def read(
        self, feeds: Feeds, required: Set[str] | None = None, hidden: Collection[str] = ()
    ) -> dict[str, Checked]:
        """Every feed, checked as `check_names` does and more. Empty optionals are left out."""
        self._signature.check_names(feeds, required, hidden)
        checked = {}
        for name, value in feeds.items():
            spec = self._signature.feedable[name]
            if value is not None or not spec.optional:
                checked[name] = self._read(f"Input {name!r}", spec, value)
        if any(map(is_on_device, feeds.values())):
            # Whoever it was exported to may still be writing it.
            buffers = [buffer_of(value) for value in feeds.values() if is_on_device(value)]
            self._provider.wait_for(self._device.info.device_id, buffers, self._stream)
        return checked

    def buffer(self, what: str, value: object, copy: bool | None = None) -> Buffer:
        """A tensor on the host or on the session's device. Errors start with `what`."""
        try:
            return self._buffer(value, copy)
        except (TensorError, ClosedError) as error:
            raise type(error)(f"{what}: {error}") from error

    def _buffer(self, value: Any, copy: bool | None) -> Buffer:
        if type(value) is np.ndarray and copy is None:
            return Buffer.from_array(value)
        if isinstance(value, Tensor):
            buffer = buffer_of(value)
            if buffer.storage is None and buffer.memory != self._device.memory_info:
                raise TensorError(
                    f"It is on {value.device.name}, and the session on {self._device.name}. "
                    "Move it with tensor.to(session.device)."
                )
            return buffer
        if values.is_value(value):
            return _host_value(value)
        if dlpack.is_producer(value):
            if dlpack.is_on_host(value):
                return dlpack.import_host(value, copy)
        elif not hasattr(value, "__cuda_array_interface__"):
            return dlpack.import_host(host.as_array(value), copy)
        return self._provider.import_dlpack(self._device.info.device_id, value, copy, self._stream)

    def _read(self, what: str, spec: TensorSpec, value: Any) -> Checked:
        if value is None or (spec.kind == "sequence" and not isinstance(value, list | tuple)):
            raise InputError(f"{what} must be {spec}, not {type(value).__name__}.")
        if spec.kind == "map":
            return _checked_map(what, spec, value)
        if spec.kind == "sequence":
            return [
                self._item(f"{what}, item {index},", spec, item) for index, item in enumerate(value)
            ]
        if spec.dtype.kind == "O" and isinstance(value, list | tuple) and not value:
            value = np.empty(0, object)  # numpy would take an empty list for floats
        buffer = self.buffer(what, value)
        check_tensor(what, spec, buffer)
        return buffer

    def _item(self, what: str, spec: TensorSpec, item: object) -> Array | dict[Any, Any]:
        if spec.key_dtype is not None:
            return _checked_map(what, spec, item)
        buffer = self.buffer(what, item)
        check_tensor(what, TensorSpec(None, spec.dtype), buffer)
        if not buffer.element.in_numpy:
            raise InputError(f"{what} is {buffer.dtype}, which the runtime takes in no sequence.")
        return np.asarray(Tensor(self._device, buffer))


def shapes_of(tensors: Mapping[str, Buffer | Array]) -> ShapesKey:
    return tuple([(name, tensor.shape) for name, tensor in tensors.items()])


def tensor_shapes(feeds: Mapping[str, Any], but: Collection[str] = ()) -> dict[str, Shape]:
    """The shapes of those feeds that are tensors, as arrays or as a FeedReader has checked them."""
    return {
        name: value.shape
        for name, value in feeds.items()
        if isinstance(value, (np.ndarray, Buffer)) and name not in but
    }


def _host_value(value: NativeValue) -> Buffer:
    numeric = value.has_value() and value.is_tensor() and value.data_type() != "tensor(string)"
    if not (numeric and value.device_name() == "cpu"):
        raise TensorError(
            "Only an OrtValue of numbers on the host can be fed. Feed its Tensor, or wrap it with "
            "device.from_pointer."
        )
    buffer = Buffer.from_value(value, HOST_MEMORY)
    buffer.access = "unknown"  # an OrtValue may lie over read-only memory, and does not say
    return buffer


def check_tensor(what: str, spec: TensorSpec, buffer: Buffer) -> None:
    check_dtype(what, spec, buffer)
    if spec.admits(buffer.shape):
        return
    assert spec.shape is not None
    if len(spec.shape) != len(buffer.shape):
        detail = f"rank {len(buffer.shape)} where {len(spec.shape)} is expected"
    else:
        dims = zip(spec.shape, buffer.shape, strict=True)
        axis = next(i for i, (dim, size) in enumerate(dims) if isinstance(dim, int) and dim != size)
        detail = f"dim {axis} is {buffer.shape[axis]} where {spec.shape[axis]} is expected"
    raise InputError(
        f"{what} must have shape {format_shape(spec.shape)}, not {format_shape(buffer.shape)}: "
        f"{detail}."
    )


def check_dtype(what: str, spec: TensorSpec, buffer: Buffer) -> None:
    expected = element_of(spec.dtype)
    if buffer.element is not expected:
        wanted, given = (
            "string" if e is STRING else e.numpy_name for e in (expected, buffer.element)
        )
        raise InputError(
            f"{what} must be {wanted}, not {given}. Nothing is cast for you: convert it, "
            f"as with np.asarray(value, {'str' if expected is STRING else repr(wanted)})."
        )


def _checked_map(what: str, spec: TensorSpec, value: object) -> dict[Any, Any]:
    """The runtime guesses a map's types from its first entry, so make them all exact."""
    assert spec.key_dtype is not None
    if not isinstance(value, Mapping) or not value:
        raise InputError(f"{what} must be a dict with at least one entry, not {value!r:.40}.")
    kinds: dict[str, tuple[Any, Any]] = {"O": (str, str), "i": (Integral, int), "f": (Real, float)}
    (key_type, as_key), (item_type, as_item) = kinds[spec.key_dtype.kind], kinds[spec.dtype.kind]
    for key, item in value.items():
        if not (isinstance(key, key_type) and isinstance(item, item_type)):
            raise InputError(f"{what} must be {spec}, and has the entry {key!r}: {item!r}.")
    return {as_key(key): as_item(item) for key, item in value.items()}
