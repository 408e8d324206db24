"""One captured graph, with the buffers that it reads and writes."""

from __future__ import annotations

from contextlib import suppress

from ortkit.errors import TensorError
from ortkit.memory.buffer import Buffer
from ortkit.memory.dtypes import Array
from ortkit.memory.spec import TensorSpec
from ortkit.session.bound_run import bind
from ortkit.session.feeds import Buffers
from ortkit.session.loaded import LoadedModel
from ortkit.session.replay.checks import Arrays, Checks


class _Slot:
    """A tensor's fixed place on the device, and the host memory through which it travels."""

    def __init__(self, model: LoadedModel, like: Array) -> None:
        spec = TensorSpec(like.shape, like.dtype)
        self.device = model.provider.allocate(model.device_id, spec)
        with suppress(TensorError):  # the provider has no pinned memory
            self.host = model.provider.allocate(model.device_id, spec, pinned=True)
            return
        self.host = Buffer.allocate(spec)


class CapturedGraph:
    """Captured from `feeds`, whose plain run gave `outputs`. Only one thread may use it."""

    def __init__(
        self, model: LoadedModel, feeds: Arrays, outputs: Arrays, state: Buffers, targets: Buffers
    ) -> None:
        """`state` and `targets` are more inputs and outputs, which stay on the device."""
        self._model = model
        self._inputs = {name: _Slot(model, array) for name, array in feeds.items()}
        self._outputs = {name: _Slot(model, array) for name, array in outputs.items()}
        for slot in (*self._inputs.values(), *self._outputs.values()):
            slot.host.shared = False
        self.checks = Checks(model.plain_runs, feeds)

        entries = model.provider.binding_config(model.device_id, model.options)
        self._control = model.native.new_control(entries)
        self._upload(feeds)
        inputs = {name: slot.device for name, slot in self._inputs.items()} | {**state}
        results = {name: slot.device for name, slot in self._outputs.items()}
        self._binding = bind(model, inputs, {**results, **targets})
        with model.exclusive(), model.capturing():
            self._binding.run(self._control)

    def replay(self, feeds: Arrays) -> dict[str, Array]:
        model, outputs = self._model, {}
        self._upload(feeds)
        self._binding.run(self._control)
        for name, slot in self._outputs.items():
            model.provider.copy(slot.device, slot.host, model.stream)
            outputs[name] = slot.host.read().copy()
        return outputs

    def _upload(self, feeds: Arrays) -> None:
        model = self._model
        for name, slot in self._inputs.items():
            assert slot.host.storage is not None
            slot.host.storage[...] = feeds[name]
            model.provider.copy(slot.host, slot.device, model.stream)
