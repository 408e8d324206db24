"""The runtime's two IO bindings behind one set of calls."""

from __future__ import annotations

from typing import Any

from ortkit.runtime import values
from ortkit.runtime.loader import load, session_class
from ortkit.runtime.values import NativeValue, Place


def new_binding(session: Any) -> PrivateBinding | PublicBinding:
    public = isinstance(session, session_class())
    return PublicBinding(session) if public else PrivateBinding(session)


class PrivateBinding:
    """The C class's, which is quicker and can name any device."""

    def __init__(self, session: Any) -> None:
        self.raw = load().capi._pybind_state.SessionIOBinding(session)

    def bind_array(self, name: str, array: Any) -> None:
        self.raw.bind_input(name, array)

    def bind_input(self, name: str, value: NativeValue) -> None:
        self.raw.bind_ortvalue_input(name, value._ortvalue)

    def bind_output(self, name: str, value: NativeValue) -> None:
        self.raw.bind_ortvalue_output(name, value._ortvalue)

    def bind_place(self, name: str, place: Place) -> None:
        self.raw.bind_output(name, values.native_device(place))

    def output(self, index: int) -> NativeValue:
        return values.bound_output(self.raw, index)


class PublicBinding:
    """The fallback, for a runtime that no longer has the C session where ortkit looks for it."""

    def __init__(self, session: Any) -> None:
        self.raw = session.io_binding()

    def bind_array(self, name: str, array: Any) -> None:
        self.raw.bind_cpu_input(name, array)

    def bind_input(self, name: str, value: NativeValue) -> None:
        self.raw.bind_ortvalue_input(name, value)

    def bind_output(self, name: str, value: NativeValue) -> None:
        self.raw.bind_ortvalue_output(name, value)

    def bind_place(self, name: str, place: Place) -> None:
        self.raw.bind_output(name, place.kind, place.device_id)

    def output(self, index: int) -> NativeValue:
        value = self.raw.get_outputs()[index]
        return value if value.has_value() else None
