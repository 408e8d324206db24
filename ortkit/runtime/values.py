"""Making and copying the runtime's own tensors."""

import functools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from ortkit.errors import TensorError
from ortkit.runtime.loader import (
    CPU_RUNTIME_NAME,
    explain,
    load,
    one_thread_settings,
    session_class,
)

NativeValue: TypeAlias = Any
"""An onnxruntime.OrtValue."""

EMPTY_MODEL = bytes.fromhex(
    "08093a191201675a090a017812040a02080162090a017812040a02080142040a001011"
)
"""A graph with no nodes, whose input "x" is its output."""


class Place(NamedTuple):
    """A device as the runtime tells devices apart."""

    kind: Literal["cpu", "gpu", "npu"] = "cpu"
    vendor_id: int = 0
    device_id: int = 0


def over_array(array: np.ndarray[Any, Any], element_code: int) -> NativeValue:
    """A value over the array's memory, which it keeps alive. The array must be C-contiguous."""
    try:
        return load().OrtValue.ortvalue_from_numpy_with_onnx_type(array, element_code)
    except RuntimeError as error:
        raise _unsupported(error) from error


def over_pointer(
    address: int, shape: Sequence[int], element_code: int, place: Place
) -> NativeValue:
    """A value over a device's memory or handle, which the caller must keep alive.

    Binding an output is the one route that takes every device and dtype on every version.
    """
    binding = _idle_session().io_binding()
    try:
        binding._iobinding.bind_output("x", native_device(place), element_code, shape, address)
    except RuntimeError as error:
        raise _unsupported(error) from error
    return bound_output(binding._iobinding, 0)


def allocate(
    shape: Sequence[int], element_code: int, place: Place, allocator: Any = None
) -> NativeValue:
    """A value in new memory, from an OrtMemoryInfo's `allocator` if there is one."""
    runtime = load()
    if allocator is not None:
        return runtime.OrtValue.ortvalue_from_shape_and_type(
            shape, element_code, memory_info=allocator
        )
    # The public call knows devices only by a few built-in names.
    make = runtime.capi._pybind_state.OrtValue.ortvalue_from_shape_and_onnx_type
    return runtime.OrtValue(make(shape, element_code, native_device(place)))


def keep_alive(value: NativeValue, owner: object) -> None:
    value.__dict__.setdefault("ortkit_owners", []).append(owner)


def is_value(candidate: object) -> bool:
    return isinstance(candidate, load().OrtValue)


def copy(source: NativeValue, target: NativeValue) -> None:
    load().copy_tensors([source], [target])


@functools.cache
def native_device(place: Place) -> Any:
    device = load().capi._pybind_state.OrtDevice
    kind = getattr(device, place.kind)()
    return device(kind, device.default_memory(), place.vendor_id, place.device_id)


def bound_output(binding: Any, index: int) -> NativeValue:
    """An output of a native binding, which stays as it is whatever happens to the binding."""
    runtime = load()
    value = binding.get_outputs()[index]
    if not value.has_value():
        return None
    kept = runtime.capi._pybind_state.OrtValueVector()
    try:
        # On 1.24 `value` only points into the binding, so put it in a vector of its own.
        kept.push_back(value)
    except (RuntimeError, ValueError):
        # The versions that refuse some devices here are those that hand out copies anyway.
        return runtime.OrtValue(value)
    return runtime.OrtValue(kept[0], kept)  # the second argument is only held


def _unsupported(error: RuntimeError) -> TensorError:
    return TensorError(f"This ONNX Runtime lacks that dtype ({explain(error)}). Upgrade it.")


@functools.cache
def _idle_session() -> Any:
    return open_empty_model([CPU_RUNTIME_NAME])


def open_empty_model(providers: list[Any]) -> Any:
    return session_class()(EMPTY_MODEL, one_thread_settings(), providers, enable_fallback=0)
