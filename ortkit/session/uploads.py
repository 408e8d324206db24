"""Host inputs of an IO binding, on a device whose runs may overlap.

The runtime queues its own copy of such an input on any idle stream, and does not wait for it. Once
two threads have used the session, the run can get another stream, and read the input too early.
"""

from __future__ import annotations

from collections.abc import Collection

from ortkit.memory.buffer import Buffer
from ortkit.memory.spec import HOST_MEMORY
from ortkit.plugin.provider import Provider
from ortkit.runtime import NativeValue


class Uploader:
    """Copies one binding's inputs to the device, and returns when each is there."""

    def __init__(self, provider: Provider, device_id: int, names: Collection[str]) -> None:
        """`names` are the numeric inputs that the runtime reads on the device."""
        self._provider, self._device_id, self._names = provider, device_id, names
        self._targets: dict[str, Buffer] = {}

    def __call__(self, name: str, value: NativeValue) -> NativeValue:
        if name not in self._names or value.device_name() != "cpu":
            return value
        on_host = Buffer.from_value(value, HOST_MEMORY)
        target = self._targets.get(name)
        if target is None or target.shape != on_host.shape:
            target = self._targets[name] = self._provider.allocate(self._device_id, on_host.spec)
        self._provider.copy(on_host, target)
        return target.value
