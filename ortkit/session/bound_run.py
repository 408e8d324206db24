"""One IO binding, run into given buffers where it can be and into the runtime's where not."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from ortkit.device import Tensor
from ortkit.errors import OrtkitError
from ortkit.memory.buffer import Buffer
from ortkit.memory.dtypes import Array
from ortkit.memory.spec import MemoryInfo
from ortkit.runtime import NativeBinding, RunControl
from ortkit.session.hints import ShapeHints
from ortkit.session.inferred import ShapesKey
from ortkit.session.loaded import LoadedModel

if TYPE_CHECKING:
    from ortkit.session.replay.bound import BoundReplay


def shapes_of(inputs: Mapping[str, Buffer | Array]) -> ShapesKey:
    return tuple([(name, buffer.shape) for name, buffer in inputs.items()])


def bound_run(
    model: LoadedModel, names: Sequence[str], memory: MemoryInfo, *, fixed: bool = False
) -> BoundRun:
    return (BoundRun if model.binds else _UnboundRun)(model, names, memory, fixed=fixed)


class BoundRun:
    """What Binding and Scratchpad share. It serves one caller at a time."""

    def __init__(
        self,
        model: LoadedModel,
        names: Sequence[str],
        memory: MemoryInfo,
        *,
        fixed: bool = False,
    ) -> None:
        """`names` are the outputs to compute, and `memory` is where they go.

        `fixed` promises that the inputs stay at their addresses, so that runs may be replayed.
        """
        self.hints = ShapeHints(model.signature, names, model.inferred)
        self.native: NativeBinding | None = None
        self._model = model
        self._names = names
        self._memory = memory
        self._fixed = fixed
        self._replayed: list[Buffer] = []
        self._replay: BoundReplay | None = None
        self.replay_control: RunControl = None

    def run(
        self,
        inputs: Mapping[str, Buffer],
        targets: Mapping[str, Buffer],
        control: RunControl = None,
    ) -> dict[str, Buffer]:
        """Fill the targets that fit. Returns, in the runtime's memory, every other output."""
        shapes = shapes_of(inputs)
        targets = {
            name: buffer
            for name, buffer in targets.items()
            if self.hints.can_bind(shapes, name, buffer.shape)
        }
        try:
            others = self._attempt_with_retry(inputs, targets, control)
        except Exception as error:
            self._model.fail(error, inputs)
        if others:
            self.hints.learn(shapes, dict(shapes_of(others)))
        return others

    def release_inputs(self) -> None:
        if self.native is not None:
            self.native.clear_inputs()

    def _attempt_with_retry(
        self, inputs: Mapping[str, Buffer], targets: Mapping[str, Buffer], control: RunControl
    ) -> dict[str, Buffer]:
        try:
            return self._attempt(inputs, targets, control)
        except Exception as error:
            # The runtime does not say reliably whether a target's shape was the trouble.
            if not targets or isinstance(error, OrtkitError):
                raise
        others = self._attempt(inputs, {}, control)
        if all(others[name].shape == buffer.shape for name, buffer in targets.items()):
            self.hints.give_up(targets)
        return others

    def _attempt(
        self, inputs: Mapping[str, Buffer], targets: Mapping[str, Buffer], control: RunControl
    ) -> dict[str, Buffer]:
        # A binding that has failed can abort the process, so it is put back only on success.
        native, self.native = self.native, None
        native = native or NativeBinding(self._model.native)
        for name, buffer in inputs.items():
            native.bind_input(name, buffer.value)
        for name in self._names:
            native.bind_output(name, targets[name].value if name in targets else self._memory.place)
        complete = len(targets) == len(self._names)
        if complete and self._fixed:
            self._run_fixed(native, inputs, targets)
        else:
            if self._fixed:
                self._model.plain_runs.count(shapes_of(inputs))
            native.run(control)
        others = {}
        if not complete:
            for name, value in native.outputs().items():
                others[name] = Buffer.from_value(value, self._memory)
        self.native = native
        return others

    def _run_fixed(
        self, native: NativeBinding, inputs: Mapping[str, Buffer], targets: Mapping[str, Buffer]
    ) -> None:
        """Under the provider's run options. A graph holds addresses, so new ones ask again."""
        model, buffers = self._model, [targets[name] for name in self._names]
        if buffers != self._replayed:
            entries = model.provider.binding_config(model.device_id, model.options)
            self.replay_control = model.native.new_control(entries) if entries else None
            self._replayed, self._replay = buffers, None
            if entries and model.options.capture_graph:
                from ortkit.session.replay.bound import BoundReplay  # its package imports onnx

                self._replay = BoundReplay(model, self.replay_control)
        if self._replay is None:
            native.run(self.replay_control)
        else:
            self._replay.run(native, inputs, targets)


class _UnboundRun(BoundRun):
    """For a model that fills no target, and leaves every output for the caller to copy."""

    def _attempt(
        self, inputs: Mapping[str, Buffer], targets: Mapping[str, Buffer], control: RunControl
    ) -> dict[str, Buffer]:
        feeds = {name: Tensor(self._model.device, buffer) for name, buffer in inputs.items()}
        results = self._model.run(feeds, self._names, control)
        return {name: Buffer.from_array(array) for name, array in results.items()}
